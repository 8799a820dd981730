"""CSV and TSV as spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from memguard._common.errors import InputError
from memguard.data.encoding import MAX_RECORD_CHARS, unmarked
from memguard.data.json_files import Outside
from memguard.data.layouts import KNOWN_FIELDS, looks_like_name

_SAMPLE_LINES = 2000
_MAX_TITLE_ROWS = 10

Row = tuple[int, list[str]]


class _Shape(NamedTuple):
    """One way to read the file. Better readings compare greater."""

    names_a_wanted_field: bool
    has_columns: bool
    agreement: float
    header_line: int
    delimiter: str


def read_delimited(
    file: TextIO,
    name: str,
    *,
    tabs: bool,
    wanted: frozenset[str],
    note: Callable[[str], None],
    outside: Outside,
) -> Iterator[tuple[int, dict[str, str]]]:
    """`wanted` holds the lower-case names of the fields that the user asked for."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = unmarked(file)
    head = list(itertools.islice(lines, _SAMPLE_LINES))
    delimiters = "\t,;|" if tabs else ",;\t|"
    if head and (declared := re.fullmatch(r'"?sep=([^"\r\n])"?[\r\n]*', head[0])):
        delimiters, head[0] = declared[1], "\n"
    shapes = [_shape(head, delimiter, wanted or KNOWN_FIELDS) for delimiter in delimiters]
    shape = max(shapes, key=lambda shape: shape[:3])
    if titles := sum(
        bool(line.strip(delimiters + " \r\n")) for line in head[: shape.header_line - 1]
    ):
        note(f"{name}: lines above the header that were taken for a title: {titles}.")
        above = csv.reader(head[: shape.header_line - 1], delimiter=shape.delimiter)
        outside(1, {"_title": list(above)})

    lines = itertools.islice(itertools.chain(head, lines), shape.header_line - 1, None)
    quoted = shape.delimiter != "\t" or _quotes_fields(head[shape.header_line - 1 :])
    # A space after every separator of the header is the file's style, not part of its fields.
    header_text = "".join(head[shape.header_line - 1 : shape.header_line])
    later_names = header_text.split(shape.delimiter)[1:]
    reader = csv.reader(
        lines,
        delimiter=shape.delimiter,
        quotechar='"' if quoted else None,
        skipinitialspace=bool(later_names) and all(cell[:1] == " " for cell in later_names),
        strict=True,
    )
    rows = _rows(reader, name, shape.header_line)
    _, header = next(rows, (0, []))
    fields = [cell.strip() for cell in header]
    if len(set(filter(None, fields))) < len(list(filter(None, fields))):
        raise InputError(
            f"{name}, line {shape.header_line}: two columns have the same name. Rename one."
        )
    needed = max((index + 1 for index, field in enumerate(fields) if field), default=0)
    for line, cells in rows:
        if shape.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            note(
                f"{name}: quotes join several lines into one record. Check that they are meant to."
            )
        if cells == header and needed > 1:  # joined files repeat their header
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[len(fields) :]):
            raise InputError(
                f"{name}, line {line}: {len(cells)} fields where the header has {needed}. "
                f"Fill in the row, or put quotes around text that holds {shape.delimiter!r}."
            )
        if "" in fields:
            unnamed = [cell for field, cell in zip(fields, cells, strict=False) if not field]
            outside(line, {"_unnamed": unnamed})
        yield line, {field: cell for field, cell in zip(fields, cells, strict=False) if field}


def _rows(reader: Any, name: str, first_line: int) -> Iterator[Row]:
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip(" \t\x1a") for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: the row that starts here cannot be read ({error}). "
            'Close its quotes, and write a quote inside a field as "".'
        ) from None


def _quotes_fields(head: list[str]) -> bool:
    """Tab-separated files often use no quoting, so a field may simply start with a quote."""
    try:
        list(csv.reader(head, delimiter="\t", strict=True))
    except csv.Error:
        return len({line.count("\t") for line in head if line.strip()}) > 1
    return True


def _shape(head: list[str], delimiter: str, wanted: frozenset[str]) -> _Shape:
    reader = csv.reader(head, delimiter=delimiter)
    rows: list[Row] = []
    line = 1
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append((line, cells))
        line = reader.line_num + 1
    if not rows:
        return _Shape(False, False, 0, 1, delimiter)

    def filled(cells: list[str]) -> list[str]:
        return [cell.strip() for cell in cells if cell.strip()]

    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    top = rows[: _MAX_TITLE_ROWS + 1]
    named = [row for row in top if wanted & {cell.lower() for cell in filled(row[1])}]
    # Title rows fill fewer cells than the header, even when a spreadsheet pads them out.
    plausible = [
        row for row in top if len(row[1]) == width and all(map(looks_like_name, filled(row[1])))
    ]
    fullest = max(plausible, key=lambda row: len(filled(row[1])), default=top[0])
    # A record is never dropped as a title: rows above a header must be sparser than it.
    header_line, header = next(
        (
            row
            for row in [*named, fullest]
            if all(len(filled(cells)) < len(filled(row[1])) for at, cells in top if at < row[0])
            or (width == 1 and filled(row[1])[0].lower() in (wanted - KNOWN_FIELDS) | {"text"})
        ),
        top[0],
    )
    body = [cells for at, cells in rows if at >= header_line]
    agreement = sum(len(cells) == len(header) for cells in body) / len(body)
    return _Shape(bool(named), len(header) > 1, agreement, header_line, delimiter)
