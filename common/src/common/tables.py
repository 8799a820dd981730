"""The records of a table: CSV, TSV, JSON, JSON Lines, Parquet or xlsx. See docs/tables.md."""

import csv
import datetime
import functools
import io
import itertools
import re
import warnings
import zipfile
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .columns import MAX_TITLE_ROWS, Cells, Wanted, filled, find_header, loose
from .errors import InputError, at_line, note, require
from .json_tables import JsonReader, Outside, Shape
from .text import (
    COMPRESSIONS,
    MAX_RECORD_CHARS,
    Note,
    TooLongError,
    read_blocks,
    read_bytes,
    read_lines,
    suffix_of,
)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
# A workbook's strings, and a Parquet file inside an archive, are unpacked into memory.
MAX_UNPACKED_BYTES = 500_000_000
_SAMPLE_LINES, _SAMPLE_CHARS = 2000, 1_000_000
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')


class Row(NamedTuple):
    record: Any
    line: int | None  # where it starts, if the format has lines or rows
    place: str  # for messages


class Table:
    """Can be read any number of times. No error or note quotes a record.

    Args:
        wanted: For each column that is needed, its possible names. They find the header.
        known: Further names that a record's fields may have, and ids or wrappers do not.
        name: What messages call the file.
        suffix: The format, where the file's name does not tell it.
        note: Is told once of each thing that was guessed or left out.
    """

    def __init__(
        self,
        path: Path,
        wanted: Wanted,
        *,
        known: Collection[str] = (),
        name: str | None = None,
        suffix: str | None = None,
        note: Note = note,
    ) -> None:
        self.path, self.name, self.suffix = path, name or str(path), suffix or suffix_of(path)
        self._wanted, self._note = wanted, functools.cache(note)
        self._known = {field.lower() for field in itertools.chain(known, *wanted)}
        # What reading has found of the file's form, so that a copy can be written like it.
        self.delimiter, self.is_quoted, self.shape = ",", True, Shape("lines")
        self.sheet: str | None = None
        self.date_columns: set[str] = set()

    def __iter__(self) -> Iterator[Row]:
        return self.read(self._note_repeats)

    def read(self, outside: Outside) -> Iterator[Row]:
        """`outside` is given all that the file holds beside its records."""
        if self.suffix in (".csv", ".tsv"):
            return self._delimited(outside)
        if self.suffix == ".xlsx":
            return self._workbook(outside)
        return self._parquet() if self.suffix == ".parquet" else self._json(outside)

    def seekable(self) -> Path | io.BytesIO:
        """The file, for a library that does not read it from start to end."""
        if self.path.suffix.lower() not in COMPRESSIONS:
            read_bytes(self.path, 1)  # so that a missing file is not called a damaged one
            return self.path
        data = read_bytes(self.path, MAX_UNPACKED_BYTES + 1)
        self._check_size(len(data))
        return io.BytesIO(data)

    def _check_size(self, unpacked: int) -> None:
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self.name} unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. "
                "Save it as CSV, JSON Lines or plain Parquet, which are read in pieces."
            )

    def _note_repeats(self, line: int, fields: dict[str, Any]) -> None:
        if fields.get("_repeated"):
            self._note(f"{self.name}: a JSON key is repeated, and only its last value was read.")

    def _json(self, outside: Outside) -> Iterator[Row]:
        reader = JsonReader(read_blocks(self.path, self._note), self.name, self._known, outside)
        for number, (line, record, shape) in enumerate(reader.read(lines=self.suffix != ".json")):
            self.shape = self.shape if number else shape
            place = self.name + f", line {line}" * bool(line)
            yield Row(record, line, place + f", record {number + 1}" * (shape.orient != "lines"))

    def _parquet(self) -> Iterator[Row]:
        arrow = require("pyarrow", f"Reading {self.name}")
        parquet = require("pyarrow.parquet", f"Reading {self.name}")
        source, places = self.seekable(), (f"{self.name}, record {n}" for n in itertools.count(1))
        try:
            with parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
                if len(set(names := file.schema_arrow.names)) < len(names):
                    raise InputError(f"{self.name}: two columns have the same name. Rename one.")
                for batch in file.iter_batches(batch_size=256):
                    step = 1 if batch.nbytes > MAX_RECORD_CHARS else 256
                    for part in (batch.slice(at, step) for at in range(0, len(batch), step)):
                        if part.nbytes > MAX_RECORD_CHARS:
                            raise TooLongError(next(places))
                        yield from (Row(record, None, next(places)) for record in part.to_pylist())
        except InputError:
            raise
        except (arrow.ArrowException, OSError, ValueError, OverflowError):
            raise InputError(f"{self.name}: not a whole Parquet file. Export it again.") from None

    def _records(self, rows: Iterable[Cells], header_line: int, outside: Outside) -> Iterator[Row]:
        """The rows of a sheet or a delimited file, under their header."""
        rows = (row for row in rows if filled(row[1]))
        title = []
        for line, header in rows:
            if line >= header_line:
                break
            title.append(header)
        else:
            return
        if title:
            self._note(
                f"{self.name}: lines above the header that were taken for a title: {len(title)}."
            )
            outside(1, {"_title": title})
        names = [str(cell).strip() for cell in header]
        named = {name: at for at, name in enumerate(names) if name}
        if len(named) < sum(map(bool, names)):
            raise at_line(self.name, line, "two columns have the same name. Rename one.")
        needed = max(named.values(), default=0) + 1
        spelt = [loose(name) for name in names]
        heads = {name.casefold() for name in named} if needed > 1 else set()
        for line, cells in rows:
            # Joined files repeat their header. Few rows get past the cheap test of one cell.
            if heads and str(cells[:needed][-1]).strip().casefold() in heads:
                if (again := [loose(cell) for cell in cells]) == spelt:
                    continue
                if sorted(again) == sorted(spelt):
                    problem = "the header is repeated, with its columns in another order."
                    raise at_line(self.name, line, f"{problem} Put them in one order.")
            if self.suffix == ".xlsx":  # a row ends at its last cell, and any cell may be used
                cells = cells + [""] * (needed - len(cells))
            elif len(cells) < needed or filled(cells[len(names) :]):
                problem = (
                    f"{len(cells)} fields where the header has {needed}. Fill in the row, or put "
                    f"quotes around text that holds {self.delimiter!r}."
                )
                raise at_line(self.name, line, problem)
            if len(cells) > len(named):
                pairs = itertools.zip_longest(names, cells, fillvalue="")
                outside(line, {"_unnamed": [cell for name, cell in pairs if not name]})
            record = {name: cells[at] for name, at in named.items()}
            yield Row(record, line, f"{self.name}, line {line}")

    def _delimited(self, outside: Outside) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARS + _SAMPLE_CHARS))
        lines, head, size = read_lines(self.path, self._note), [], 0
        for line in itertools.islice(lines, _SAMPLE_LINES):
            head.append(line)
            if (size := size + len(line)) > _SAMPLE_CHARS:
                break
        delimiters = "\t,;|" if self.suffix == ".tsv" else ",;\t|"
        if head and (declared := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t\r\n]*', head[0])):
            delimiters, head[0] = declared[1], "\n"
        sample = [line[:_SAMPLE_CHARS] for line in head]
        headers = {
            each: find_header(self._cells(sample, 1, delimiter=each), self._wanted)
            for each in delimiters
        }
        self.delimiter = max(headers, key=lambda each: headers[each][:3])
        start = headers[self.delimiter].line
        self.is_quoted = self.delimiter != "\t" or self._quotes_fields(start)
        bare_names = _emptied_quotes(head[start - 1 : start]).split(self.delimiter)
        title = self._cells(head[: start - 1], 1, delimiter=self.delimiter)
        body = self._cells(
            itertools.chain(head[start - 1 :], lines),
            start,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self._spaces_fields(sample[start - 1 :]),
            quotes_strings=self.is_quoted and {name.strip() for name in bare_names} == {'""'},
            strict=True,
        )
        yield from self._records(itertools.chain(title, body), start, outside)

    def _spaces_fields(self, lines: list[str]) -> bool:
        """Whether a space after a separator is the file's style, and no part of the field."""
        later_names = "".join(lines[:1]).split(self.delimiter)[1:]
        if later_names and all(name[:1] == " " for name in later_names):
            return True
        if self.delimiter == "\t":
            return False
        mark = re.escape(self.delimiter)
        return bool(re.search(rf'{mark} +""({mark}|\r|$)', _emptied_quotes(lines), re.MULTILINE))

    def _cells(
        self, lines: Iterable[str], start: int, *, quotes_strings: bool = False, **dialect: Any
    ) -> Iterator[Cells]:
        """Where all strings are quoted, as R writes them, a bare NA is a missing value."""
        line, size, raw = start, 0, []

        def measured() -> Iterator[str]:
            nonlocal size
            for text in lines:
                if (size := size + len(text)) > MAX_RECORD_CHARS + len("\r\n"):
                    raise TooLongError(f"{self.name}, line {line}")
                raw.append(text)
                yield text

        reader = csv.reader(measured(), **dialect)
        try:
            for cells in reader:
                is_joined = dialect.get("strict") and start + reader.line_num > line + 1
                if is_joined and self.delimiter == "\t" and _may_be_rows(cells):
                    self._note(
                        f"{self.name}: quotes join several lines into one record. "
                        "Check that they are meant to."
                    )
                if quotes_strings and "NA" in cells:
                    bare = _emptied_quotes(raw).split(self.delimiter)
                    if len(bare) == len(cells):
                        pairs = zip(cells, bare, strict=True)
                        cells = ["" if own.strip() == "NA" else cell for cell, own in pairs]
                yield line, cells
                line, size = start + reader.line_num, 0
                raw.clear()
        except csv.Error as error:
            problem = (
                f"the row that starts here cannot be read ({error}). "
                'Close its quotes, and write a quote inside a field as "".'
            )
            raise at_line(self.name, line, problem) from None

    def _quotes_fields(self, start: int) -> bool:
        """Tab-separated files often use no quoting, so that a field may start with a quote.

        That is so if every line has the header's fields, and some field is not properly quoted.
        """
        tabs, is_bare = None, False
        for line in itertools.islice(read_lines(self.path, self._note), start - 1, None):
            if line.strip():
                tabs = line.count("\t") if tabs is None else tabs
                if line.count("\t") != tabs:
                    return True
                cells = line.rstrip("\r\n").split("\t") if '"' in line and not is_bare else []
                is_bare |= any(cell[:1] == '"' and not _QUOTED.fullmatch(cell) for cell in cells)
        if not is_bare:
            return True
        try:
            deque(csv.reader(read_lines(self.path, self._note), delimiter="\t", strict=True), 0)
        except csv.Error:
            return False
        if tabs:
            self._note(f"{self.name}: each line was read as a row, and its quotes as text.")
        return not tabs  # with one column, any line has the header's fields

    def _workbook(self, outside: Outside) -> Iterator[Row]:
        require("openpyxl", f"Reading {self.name}")
        source = self.seekable()
        with closing(self._opened(source, results=False)) as book:
            samples = {
                sheet: list(itertools.islice(self._sheet(source, sheet), 2 * MAX_TITLE_ROWS))
                for sheet in book.worksheets
            }
            headers = {s: find_header(rows, self._wanted) for s, rows in samples.items() if rows}
            if not headers:
                return
            most = max(header.wanted_columns for header in headers.values())
            chosen, *rivals = (s for s, header in headers.items() if header.wanted_columns == most)
            # By number, since a sheet may be named for a person.
            numbers = [str(book.index(sheet) + 1) for sheet in (chosen, *rivals)]
            if rivals:
                raise InputError(
                    f"{self.name}: the table may be on any of the sheets {', '.join(numbers)}. "
                    "Save each as a file of its own."
                )
            for other in (sheet for sheet in headers if sheet is not chosen):
                self._note(f"{self.name}: of its sheets, only number {numbers[0]} was read.")
                for _, cells in self._sheet(source, other):
                    outside(1, {"_sheets": filled(cells)})
            self.sheet = chosen.title
            for row in self._records(self._sheet(source, chosen), headers[chosen].line, outside):
                for name, cell in row.record.items():
                    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
                        row.record[name] = str(cell).removesuffix(" 00:00:00")
                        self.date_columns.add(name)
                yield row

    def _opened(self, source: Path | io.BytesIO, *, results: bool) -> Any:
        """With `results`, a formula's cell holds the value that was saved with it."""
        import openpyxl

        with self._in_openpyxl():
            with zipfile.ZipFile(source) as archive:
                parts = [part for part in archive.infolist() if "media/" not in part.filename]
            self._check_size(sum(part.file_size for part in parts))
            return openpyxl.load_workbook(source, read_only=True, data_only=results)

    @contextmanager
    def _in_openpyxl(self) -> Iterator[None]:
        """Its errors share no base class. They and its warnings may quote a cell."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except InputError:
            raise
        except Exception:
            raise InputError(
                f"{self.name}: not a whole xlsx workbook, or one with a password. Save it again."
            ) from None

    def _sheet(self, source: Path | io.BytesIO, sheet: Any) -> Iterator[Cells]:
        """Its rows that are not empty. As in a CSV file, an empty cell is an empty string."""
        from openpyxl.utils.escape import unescape

        def numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
            sheet.reset_dimensions()  # many programs save wrong ones, which would cut the table
            rows = enumerate(sheet.iter_rows(), 1)
            while True:
                with self._in_openpyxl():
                    row = next(rows, None)
                if row is None:
                    return
                yield row

        def results() -> Iterator[tuple[int, Any]]:
            with closing(self._opened(source, results=True)) as book:
                yield from numbered(book[sheet.title])

        # Among the results, a formula that was never calculated looks like an empty cell.
        calculated = results()
        for line, row in numbered(sheet):
            if formulas := [at for at, cell in enumerate(row) if cell.data_type == "f"]:
                row = next(cells for number, cells in calculated if number == line)
                if any(row[at].value is None and row[at].data_type != "str" for at in formulas):
                    problem = "a formula has no saved result. Open the workbook, and save it."
                    raise at_line(self.name, line, problem)
            cells = ["" if c.value is None or c.data_type == "e" else c.value for c in row]
            if sum(len(cell) for cell in cells if isinstance(cell, str)) > MAX_RECORD_CHARS:
                raise TooLongError(f"{self.name}, line {line}")
            if filled(cells):
                yield line, [unescape(cell) if isinstance(cell, str) else cell for cell in cells]


def _emptied_quotes(lines: list[str]) -> str:
    """With each quoted field as "", so that every separator that is left is a real one."""
    return _QUOTED.sub('""', "".join(lines))


def _may_be_rows(cells: list[str]) -> bool:
    return len(cells) == 1 or any("\t" in cell and "\n" in cell for cell in cells)
