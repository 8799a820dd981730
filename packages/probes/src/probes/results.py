"""What a study returns, and how it is stored."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from probes._common.errors import InputError, first_line
from probes._common.files import PathLike, write_bytes, write_text
from probes._common.stored import read_json, stamped, to_json

MODEL = "model"  # the condition of the thing studied; every other is a baseline or a control
MACRO_F1 = "macro F1"
RESULT_FILES = {"result.json", "scores.csv", "arrays.safetensors", "index.html", "figures"}


@dataclass(frozen=True)
class Score:
    """One row of scores.csv: a figure on the test split."""

    target: str
    metric: str
    condition: str
    value: float
    layer: int | None = None
    variant: str = ""  # a rank, or a head and its direction
    low: float | None = None  # a 95% interval, from resampling test sentences
    high: float | None = None
    spread: float | None = None  # the standard deviation over seeds
    dev: float | None = None
    steps: int | None = None
    selected: bool = True  # the row that stands for its target, metric and condition

    @property
    def key(self) -> str:
        return f"{self.target}|{self.metric}|{self.condition}|{self.layer}|{self.variant}"


@dataclass(frozen=True)
class Result:
    command: str
    model: str
    settings: dict[str, Any]
    data: dict[str, dict[str, Any]]  # by split: its path, size and digest
    scores: list[Score]
    notes: list[str]
    minutes: float
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    # Under a score's key, its credit earned and possible in each test sentence. For macro F1, each
    # test row's sentence, label and predictions instead. Also probes and pictures.
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def keeps_overlap(self) -> bool:
        """Whether it scored what an earlier split has too, as every run of 0.1.0 did."""
        return bool(self.settings.get("keep_overlap", True))

    def rows(self, **fields: Any) -> list[Score]:
        """The scores with these values, such as `rows(target="root", condition="model")`."""
        return [s for s in self.scores if all(getattr(s, k) == v for k, v in fields.items())]

    def best(self, target: str, metric: str | None = None, condition: str = MODEL) -> Score:
        """The selected row. The metric defaults to the target's main one."""
        for score in self.rows(target=target, condition=condition, selected=True):
            if metric in (None, score.metric):
                return score
        raise KeyError(f"There is no {metric or 'score'} for {target!r} under {condition!r}.")


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, to_json(stamped(value, "torch", "transformers"), allow_nan=False))


def write_result(result: Result, folder: Path) -> None:
    """result.json comes last, so a folder that has it is whole."""
    arrays = {name: np.ascontiguousarray(array) for name, array in result.arrays.items()}
    write_bytes(folder / "arrays.safetensors", safetensors.numpy.save(arrays))
    rows = [{"model": result.model, **vars(score)} for score in result.scores]
    write_csv(folder / "scores.csv", rows)
    stored = {name: value for name, value in vars(result).items() if name != "arrays"}
    write_json(folder / "result.json", stored | {"scores": [vars(s) for s in result.scores]})


def load_result(folder: PathLike) -> Result:
    """Read back what a command wrote to its --out."""
    path = Path(folder).expanduser()
    if not (path / "result.json").is_file():
        raise InputError(f"{path} has no result.json. Give the --out folder of a finished run.")
    names = [own.name for own in dataclasses.fields(Result) if own.name != "arrays"]
    stored = read_json(path / "result.json", *names)
    try:
        stored["scores"] = [Score(**row) for row in stored["scores"]]
        arrays = safetensors.numpy.load_file(path / "arrays.safetensors")
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Run it again.") from error
    return Result(**{name: stored[name] for name in names}, arrays=arrays)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0] if rows else ())
    writer.writerows([_cell(value) for value in row.values()] for row in rows)
    write_bytes(path, text.getvalue().encode())


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, float):
        return f"{value:.6g}"
    is_formula = isinstance(value, str) and re.match(r"(?![-+]?[\d.]+$)[=+\-@\t\r]", value)
    return f"'{value}" if is_formula else value


def distinct(values: Iterable[Any]) -> list[Any]:
    """In order of first appearance."""
    return list(dict.fromkeys(values))
