"""CSV, TSV, JSONL and JSON, as rows with their places."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from framecast._common.errors import InputError
from framecast.readers import published
from framecast.readers.columns import matched
from framecast.readers.options import Options
from framecast.text_files import parse_json, read_text

_JSON, _DELIMITED = {".jsonl", ".ndjson", ".json"}, {".csv", ".tsv"}
_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES = 20
Rows = Iterator[tuple[str, Mapping[Any, Any]]]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return suffix_of(path) in _JSON | _DELIMITED


def rows_of(path: Path, wanted: Sequence[str], options: Options) -> Rows:
    text = read_text(path)
    if suffix_of(path) in _JSON:
        return _json_rows(text, path)
    return _delimited_rows(text, path, wanted, options)


def names_any(path: Path, wanted: Sequence[str], options: Options) -> bool:
    """Whether its first record has any of the wanted columns."""
    _, row = next(rows_of(path, wanted, options), ("", {}))
    return isinstance(row, Mapping) and bool(matched(wanted, row, options))


def _json_rows(text: str, path: Path) -> Rows:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    ends = [line.strip()[0] + line.strip()[-1] for _, line in lines[:1]]
    if not lines or (ends == ["{}"] and (len(lines) > 1 or suffix_of(path) != ".json")):
        return ((f"{path}, line {n}", parse_json(line, path, n)) for n, line in lines)
    return published.json_rows(parse_json(text, path), path)


def _delimited_rows(text: str, path: Path, wanted: Sequence[str], options: Options) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    start, delimiter = _header(lines[:_MOST_TITLE_LINES], wanted, options)
    lines = lines[start:]
    is_quoted = delimiter != "\t" or _quotes_fields(lines)
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    header, line = None, start + 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", start + 1 + reader.line_num
            if not "".join(cells).strip() or cells == header:
                continue
            if header is None:
                header = _checked_header(cells, place)
                needed = max(i + 1 for i, name in enumerate(header) if name.strip())
            elif len(cells) < needed or "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{place}: {len(cells)} fields where the header has {needed}. Fill in the "
                    f"row, or put quotes around text that holds {delimiter!r}."
                )
            else:
                yield place, dict(zip(header[:needed], cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: the row that starts here cannot be read ({error}). "
            'Close its quotes, and write a quote inside a field as "".'
        ) from error


def _header(lines: Sequence[str], wanted: Sequence[str], options: Options) -> tuple[int, str]:
    """The line and separator that name most of the wanted columns. Lines above are a title."""
    best, found = (0, False), (0, ",")
    for number, line in enumerate(lines):
        if re.fullmatch(r'"?sep=."?\s*', line):
            continue
        for delimiter in _DELIMITERS:
            cells = line.split(delimiter)
            if (score := (len(matched(wanted, cells, options)), len(cells) > 1)) > best:
                best, found = score, (number, delimiter)
    return found


def _checked_header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip().lower() for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        raise InputError(f"{place}: two columns have the same name. Rename one.")
    return cells


def _quotes_fields(lines: Sequence[str]) -> bool:
    """Tab-separated files often use no quoting, so a field may simply start with a quote."""
    is_even = len({line.count("\t") for line in lines if line.strip()}) == 1
    try:
        rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return not is_even
    return not is_even or len(rows) == len(lines)
