"""`predict`'s answers as JSON, as CSV or as a GIF."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from framecast._common.columns import spreadsheet_text
from framecast._common.errors import InputError
from framecast._common.files import encoded
from framecast._common.stored import FORMAT_VERSION, to_json
from framecast.codecs import Frames
from framecast.codecs.video import Colours
from framecast.prediction import Answers, Query
from framecast.readers import Data
from framecast.readers.tables import ID


def check_outside(path: Path, data: Data) -> None:
    """A table that is left in a folder of data may later be read in place of that data."""
    folder = Path(data).expanduser().resolve() if isinstance(data, str | Path) else None
    if folder in path.expanduser().resolve().parents:
        raise InputError(f"{path} would become part of the data. Choose an --out outside {folder}.")


def check_suffix(path: Path, queries: Sequence[Query]) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".json", ".csv", ".gif"):
        raise InputError(f"{path} must end in .json or .csv, or in .gif for frames.")
    codecs = [query.task.answer for query in queries]
    if suffix != ".gif" and any(isinstance(codec, Colours) for codec in codecs):
        raise InputError(f"{path}: frames must go to a .gif.")


def contents(path: Path, queries: Sequence[Query], answers: Answers) -> bytes:
    is_gif = path.suffix.lower() == ".gif"
    if any((isinstance(x, np.ndarray) and x.ndim == 4) != is_gif for x in answers):
        raise InputError(f"{path}: frames must go to a .gif, and other answers to a .json or .csv.")
    if is_gif:
        return _gif(np.concatenate(answers))
    plain = list(map(_without_nan, answers))
    if path.suffix.lower() == ".csv":
        return _table(queries, plain, answers.confidence)
    stored = {"answers": plain, "confidence": answers.confidence, "records": answers.records}
    ids = [query.shown.get(ID) for query in queries]
    if any(x is not None for x in ids):
        stored["ids"] = ids
    return to_json({"format_version": FORMAT_VERSION, **stored}, indent=None).encode()


def _without_nan(answer: Any) -> Any:
    """JSON has no NaN, so an absent box is null."""
    if not isinstance(answer, np.ndarray):
        return answer
    return [row.tolist() if np.isfinite(row).all() else None for row in answer]


def _table(
    queries: Sequence[Query], answers: Sequence[Any], confidence: Sequence[float | None]
) -> bytes:
    """Several labels, and boxes, are JSON lists, as `train` reads them."""
    rows = []
    for query, answer, chance in zip(queries, answers, confidence, strict=True):
        given = {
            "id" if name == ID else name: cell
            for name, cell in query.shown.items()
            if isinstance(cell, str | int | float | Path)
        }
        said = answer if isinstance(answer, str | None) else to_json(answer, indent=None).strip()
        rows.append({"record": query.example.place, **given, "answer": said, "confidence": chance})
    names = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(
        file := io.StringIO(), sorted(names, key=("answer", "confidence").count)
    )
    writer.writeheader()
    for row in rows:
        writer.writerow({k: spreadsheet_text(str(x)) for k, x in row.items() if x is not None})
    return encoded(file.getvalue())


def _gif(frames: Frames) -> bytes:
    large = frames.repeat(4, axis=2).repeat(4, axis=3).transpose(0, 2, 3, 1)
    first, *rest = map(Image.fromarray, large)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=80, loop=0)
    return file.getvalue()
