"""A table's rows, with their places."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from framecast._common.errors import note
from framecast._common.tables import SUFFIXES, Table
from framecast._common.text import Note, suffix_of
from framecast.readers import published
from framecast.readers.columns import matched, names_for
from framecast.readers.options import Options


def is_table(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES and not path.name.startswith("~$")  # Excel's lock file


def rows_of(
    path: Path, wanted: Sequence[str], options: Options, note: Note = note
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    suffix = suffix_of(path) if is_table(path) else ".csv"
    names = [names_for(column, options) for column in wanted]
    return published.flat_rows(Table(path, names, suffix=suffix, note=note), path)


def names_any(path: Path, wanted: Sequence[str], options: Options) -> bool:
    """Whether its first record has any of the wanted columns."""
    place, row = next(rows_of(path, wanted, options, note=lambda _: None), ("", {}))
    return isinstance(row, Mapping) and bool(matched(wanted, row, options, place))
