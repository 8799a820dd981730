"""Hugging Face `datasets`: an object, a saved folder, Parquet files or a name on the hub."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from framecast._common.errors import InputError, note, require, unknown
from framecast.readers.files import list_folder, split_within
from framecast.readers.tables import ReadOptions, is_table, match_columns, row_examples
from framecast.tasks import Example

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")


def is_dataset(data: Any) -> bool:
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        if not path.exists():
            is_local = path.parent.exists() or path.suffix
            return not is_local and bool(_HUB_NAME.fullmatch(str(data)))
        if path.suffix == ".parquet" and path.is_file():
            return _has_features(path)
        return _is_saved(path) or bool(_parquet_parts(path))
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(data, datasets.Dataset | datasets.DatasetDict)


def dataset_examples(data: Any, wanted: Sequence[str], options: ReadOptions) -> Iterator[Example]:
    name = data if isinstance(data, str | Path) else "the data set"
    loaded = _load(Path(data).expanduser()) if isinstance(data, str | Path) else data
    parts = loaded if isinstance(loaded, Mapping) else {"": loaded}
    for part, table in parts.items():
        # Such as IMDB's unsupervised part, or a held-out one: neither may pass for training data.
        if len(parts) > 1 and not split_within(part) and not options.inputs_only:
            if "train" not in map(split_within, parts):
                raise unknown("split", part, ("train", "val", "test"))
            note(f"{len(table):,} rows are left out, as {part} is not train, val or test.")
            continue
        place = f"{name}, {part} row" if part else f"{name}, row"
        columns = match_columns(wanted, table.column_names, options, str(name))
        rows = ((f"{place} {index}", row) for index, row in enumerate(_rows(table, columns)))
        yield from row_examples(rows, wanted, options, split_within(part))


def _has_features(path: Path) -> bool:
    """`datasets` keeps class names and kinds of media in a Parquet file. Others are tables."""
    parquet = require("pyarrow.parquet", f"Reading {path}")
    with suppress(OSError, ValueError):  # the table reader names the fault
        return b"huggingface" in (parquet.read_schema(path).metadata or {})
    return False


def _is_saved(path: Path) -> bool:
    return any((path / name).exists() for name in ("dataset_dict.json", "dataset_info.json"))


def _parquet_parts(path: Path) -> dict[str, list[str]]:
    """As the hub lays them out: train-00000-of-00002.parquet, here or in data/."""
    entries = [x for home in (path, path / "data") if home.is_dir() for x in list_folder(home)]
    parts: dict[str, list[str]] = {}
    for file in (entry for entry in entries if entry.suffix == ".parquet"):
        parts.setdefault(re.sub(r"-\d.*", "", file.stem), []).append(str(file))
    others = (entry for entry in entries if entry.suffix != ".parquet")
    has_tables = any(is_table(entry) and split_within(entry.name) for entry in others)
    return parts if any(map(split_within, parts)) and not has_tables else {}


def _load(path: Path) -> Any:
    try:
        import datasets
    except ImportError as error:
        what = "needs" if path.exists() else "is no file or folder, and as a hub name it needs"
        raise InputError(f"{path} {what} the datasets package: pip install datasets") from error
    try:
        if path.is_file():
            return datasets.Dataset.from_parquet(str(path))
        if _is_saved(path):
            return datasets.load_from_disk(str(path))
        if parts := _parquet_parts(path):
            return {part: datasets.Dataset.from_parquet(files) for part, files in parts.items()}
        return datasets.load_dataset(*str(path).split(":"))
    except Exception as error:  # the hub's errors share no base class
        what = "cannot be read" if path.exists() else "is no file or folder, and the hub said"
        raise InputError(f"{path} {what}: {str(error).partition(chr(10))[0]}") from error


def _rows(table: Any, columns: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Media stay in the table until they are needed, and class numbers become names."""
    features = {name: table.features[name] for name in columns.values()}
    media = [name for name, kind in features.items() if getattr(kind, "decode", None) is not None]
    classes = {n: getattr(getattr(k, "feature", k), "names", None) for n, k in features.items()}
    for batch in table.with_format("arrow").iter(1000):
        for index in range(len(batch)):
            cells = {name: batch.column(name)[index] for name in batch.column_names}
            row = {n: _media_cell(x) if n in media else x.as_py() for n, x in cells.items()}
            yield row | {n: _class_name(row[n], names) for n, names in classes.items() if names}


def _media_cell(cell: Any) -> Any:
    """A view of the table's own memory, which is mapped from disk."""
    if not cell.is_valid:
        return ""
    return memoryview(cell["bytes"].as_buffer()) if cell["bytes"].is_valid else cell["path"].as_py()


def _class_name(code: Any, names: Sequence[str]) -> Any:
    if isinstance(code, list):
        return [_class_name(one, names) for one in code]
    return None if code is None or code < 0 else names[code]
