"""Writing records back in the kind of file that they came from."""

import csv
import datetime
import io
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, TextIO

from xopen import xopen

from memguard._common.chats import to_python
from memguard._common.errors import InputError, require
from memguard._common.files import OWNER_ONLY, mode_like, writing
from memguard._common.json_tables import KEY, VALUE, Shape
from memguard._common.progress import progress_bar
from memguard._common.tables import Table
from memguard._common.text import COMPRESSIONS, suffix_of
from memguard.data.layouts import first_few
from memguard.data.options import DataOptions
from memguard.data.sources import RecordSource
from memguard.data.tokens import Source

FROM_MEMORY = "data.jsonl"
_MAX_CELL_CHARS = 32_767


def write_records(
    records: Iterable[tuple[Source, Any]],
    source: RecordSource,
    options: DataOptions,
    folder: Path,
    *,
    total: int,
) -> None:
    """Each to a file with the name and the form of its own."""
    with writing(folder), progress_bar("Writing", total) as advance:

        def counted(placed: Iterable[tuple[Source, Any]]) -> Iterator[Any]:
            for _, record in placed:
                yield record
                advance(1)

        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
        modes = {name: mode_like(path) for name, path in source.files.items()}
        is_open = bool(modes) and OWNER_ONLY not in modes.values()
        folder.mkdir(0o777 if is_open else 0o700, parents=True)
        for name, placed in itertools.groupby(records, key=lambda item: item[0].file):
            path = folder / PurePosixPath(name or FROM_MEMORY)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(modes.get(str(name), OWNER_ONLY))
            end = "\n" if options.text_unit == "line" else "\n\n"
            _write_like(source.tables.get(str(name)), counted(placed), path, text_end=end)


class Outside:
    """The files that hold more than records, as `RecordSource.read` tells of them."""

    def __init__(self) -> None:
        self._files: set[str] = set()

    def add(self, place: Source, fields: dict[str, Any]) -> None:
        self._files.update([str(place.file)] if any(fields.values()) else ())

    @property
    def notes(self) -> list[str]:
        note = (
            f"Not copied: what {first_few(sorted(self._files), 1)} holds outside its records, such "
            "as a title, a column with no name or an object around them."
        )
        return [note] * bool(self._files)


def check_apart(source: RecordSource, out: Path) -> None:
    """So that the original is neither moved aside nor read together with its copy."""
    target, original = out.resolve(), Path(source.name).expanduser().resolve()
    if source.descriptions:
        raise InputError(f"{source.name} only describes data. Give the data's own file.")
    if original.exists() and (
        target.is_relative_to(original) or original.is_relative_to(target / "data")
    ):
        raise InputError(f"{out} and {source.name} lie one inside the other. Choose another --out.")


def _write_like(table: Table | None, records: Iterator[Any], path: Path, *, text_end: str) -> None:
    """`table` is the original, once it has been read. Plain text and data in memory have none."""
    suffix = suffix_of(path)
    with _packed(path, table) as file:
        if table and suffix == ".parquet":
            _write_parquet(records, file, table)
        elif table and suffix == ".xlsx":
            _write_workbook(records, file, table)
        else:
            # JSON may hold half of a surrogate pair, in a field that no one reads.
            with io.TextIOWrapper(file, "utf-8", "backslashreplace", "") as text:
                if suffix == ".txt":
                    text.writelines(record + text_end for record in records)
                elif table and suffix in (".csv", ".tsv"):
                    _write_delimited(records, text, table)
                else:
                    text.writelines(_json(records, table.shape if table else Shape("lines")))


def _packed(path: Path, table: Table | None) -> IO[bytes]:
    if table and table.suffix == ".parquet":
        with table.path.open("rb") as original:
            if original.read(4) == b"PAR1":  # pandas compresses a.parquet.gz on the inside
                return path.open("wb")
    packing = path.suffix.lower()
    return xopen(path, "wb", threads=0, format=packing[1:] if packing in COMPRESSIONS else None)


def _grid(records: Iterator[dict[str, Any]]) -> Iterator[list[Any]]:
    """The header, and then the rows."""
    yield list(first := next(records))
    yield from ([each.get(name) for name in first] for each in itertools.chain([first], records))


def _write_delimited(records: Iterator[dict[str, str]], file: TextIO, table: Table) -> None:
    if table.is_quoted:
        csv.writer(file, delimiter=table.delimiter).writerows(_grid(records))
    else:
        file.writelines("\t".join(cell or "" for cell in row) + "\n" for row in _grid(records))


def _write_parquet(records: Iterator[Any], file: IO[bytes], table: Table) -> None:
    arrow, parquet = (require(name, "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    stored = parquet.read_schema(table.seekable())
    # A canary leaves the other columns empty.
    schema = arrow.schema([field.with_nullable(True) for field in stored], stored.metadata)
    with parquet.ParquetWriter(file, schema) as writer:
        while batch := list(itertools.islice(records, 1024)):
            try:
                rows = arrow.Table.from_pylist(batch, schema)
            except (arrow.ArrowInvalid, OverflowError):
                raise InputError(
                    f"{table.name}: a new value does not fit its column's type. Store phone and "
                    "ID numbers as text, or save the data as JSONL."
                ) from None
            writer.write_table(rows)


def _write_workbook(records: Iterator[Any], file: IO[bytes], table: Table) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    def cell(name: str, value: Any) -> Any:
        if not isinstance(value, str) or not value:
            return None if value == "" else value
        if name in table.date_columns and value[4:5] == "-":
            with suppress(ValueError):
                return datetime.datetime.fromisoformat(value)
        value = ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        if len(value := value.replace("\r", "_x000D_")) > _MAX_CELL_CHARS:
            raise InputError(
                f"{table.name}: a cell of the copy would have over {_MAX_CELL_CHARS:,} characters, "
                "which xlsx cannot hold. Save the data as CSV, and start from that."
            )
        made = WriteOnlyCell(sheet, value)
        made.data_type = "s"  # or text that starts with = would become a formula
        return made

    book, rows = Workbook(write_only=True), _grid(records)
    sheet, names = book.create_sheet(table.sheet), next(rows)
    for row in itertools.chain([names], rows):
        sheet.append(list(map(cell, names, row)))
    saved = io.BytesIO()  # zipfile seeks, which a compressed file cannot
    book.save(saved)
    file.write(saved.getbuffer())


def _json(records: Iterator[Any], shape: Shape) -> Iterable[str]:
    """In pieces. The shapes that go by column were read whole, and are written whole."""
    match shape.orient:
        case "lines":
            yield from (_dumps(record) + "\n" for record in records)
            return
        case "records":
            yield from _joined("[", map(_dumps, records), "]")
        case "values":
            yield from _joined("[", (_dumps(list(record.values())) for record in records), "]")
        case "wrapped":
            yield from _joined(f"{{{_dumps(shape.key)}: [", map(_dumps, records), "]}")
        case "index":
            pairs = ((key, fields.get(VALUE, fields)) for key, fields in _keyed(records))
            yield from _joined("{", (f"{_dumps(k)}: {_dumps(v)}" for k, v in pairs), "}")
        case "columns":
            rows = dict(_keyed(records))
            names = next(iter(rows.values()))
            yield _dumps({name: {k: row.get(name) for k, row in rows.items()} for name in names})
        case "lists":
            yield _dumps({name: cells for name, *cells in zip(*_grid(records), strict=True)})
        case "split":
            header, *data = _grid(records)
            yield _dumps({"columns": header, "data": data})
        case "table":
            listed = list(records)
            yield _dumps({"schema": _schema(shape.schema, listed), "data": listed})
    yield "\n"


def _dumps(value: Any) -> str:
    def encoded(value: Any) -> Any:
        return to_python(value) if hasattr(value, "tolist") else str(value)

    return json.dumps(value, ensure_ascii=False, default=encoded)


def _joined(opening: str, items: Iterable[str], closing: str) -> Iterator[str]:
    yield opening
    yield from ((",\n" if index else "\n") + item for index, item in enumerate(items))
    yield "\n" + closing


def _keyed(records: Iterator[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    seen: Counter[str] = Counter()
    for number, record in enumerate(records):
        key = str(record.get(KEY, number))
        seen[key] += 1  # redacted keys, and those of canaries, may be alike
        yield key + f"-{seen[key]}" * (seen[key] > 1), {k: record[k] for k in record if k != KEY}


def _schema(stored: dict[str, Any], records: list[dict[str, Any]]) -> dict[str, Any]:
    """Without the lists of categories, which hold the values that were to be removed."""
    fields = []
    for field in stored.get("fields", ()):
        kept = {key: field[key] for key in ("name", "type", "tz", "extDtype") if key in field}
        # A canary leaves the other columns empty, and pandas' integers cannot be.
        if kept.get("type") == "integer" and any(r.get(kept["name"]) is None for r in records):
            kept["extDtype"] = "Int64"
        fields.append(kept)
    others = {key: stored[key] for key in ("primaryKey", "pandas_version") if key in stored}
    return others | {"fields": fields}
