"""Hugging Face `datasets`: an object, a saved folder, Parquet files or a name on the hub."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from framecast.errors import InputError
from framecast.example import Example
from framecast.readers.columns import examples_of, matched
from framecast.readers.options import Options
from framecast.readers.places import split_within

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")
_SAVED = ("dataset_dict.json", "dataset_info.json")


def is_dataset(data: Any) -> bool:
    if isinstance(data, str | Path):
        path = Path(data)
        if not path.exists():
            return bool(_HUB_NAME.fullmatch(str(data))) and not (
                path.parent.exists() or path.suffix
            )
        return path.suffix == ".parquet" or any((path / name).exists() for name in _SAVED)
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(data, datasets.Dataset | datasets.DatasetDict)


def dataset_examples(data: Any, wanted: Sequence[str], options: Options) -> Iterator[Example]:
    name = data if isinstance(data, str | Path) else "the data set"
    loaded = _loaded(Path(data)) if isinstance(data, str | Path) else data
    for part, table in (loaded if isinstance(loaded, Mapping) else {"": loaded}).items():
        place = f"{name}, {part} row" if part else f"{name}, row"
        rows = enumerate(_rows(table, matched(wanted, table.column_names, options)))
        yield from examples_of(
            ((f"{place} {index}", row) for index, row in rows), wanted, options, split_within(part)
        )


def _loaded(path: Path) -> Any:
    try:
        import datasets
    except ImportError as error:
        what = "needs" if path.exists() else "is no file or folder, and as a hub name it needs"
        raise InputError(f"{path} {what} the datasets package: pip install datasets") from error
    try:
        if path.is_file():
            return datasets.Dataset.from_parquet(str(path))
        if path.is_dir():
            return datasets.load_from_disk(str(path))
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
            row = {n: _medium(cell) if n in media else cell.as_py() for n, cell in cells.items()}
            yield row | {n: _named(row[n], names) for n, names in classes.items() if names}


def _medium(cell: Any) -> Any:
    """A view of the table's own memory, which is mapped from disk."""
    if not cell.is_valid:
        return ""
    return memoryview(cell["bytes"].as_buffer()) if cell["bytes"].is_valid else cell["path"].as_py()


def _named(code: Any, names: Sequence[str]) -> Any:
    if isinstance(code, list):
        return [_named(one, names) for one in code]
    return None if code is None or code < 0 else names[code]
