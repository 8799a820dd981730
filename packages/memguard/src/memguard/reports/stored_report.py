"""Reading report.json back, a row at a time."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard._common.stored import FORMAT_VERSION, check_format, reading, stored_path
from memguard.auditing.report import Report
from memguard.auditing.rows import Row, row_from_json

FILE = "report.json"
ROWS_BEGIN, ROWS_END = ' "records": [\n', " ]\n"
_WHAT = "a report.json from `memguard audit`"
_FINDINGS = ("gate", "summary", "measures", "secrets", "membership", "canaries", "groups")
_SECTIONS = (*_FINDINGS, "coverage", "model", "base", "data", "settings")

AnyReport = Report | str | os.PathLike[str]


def head_json(report: Report) -> str:
    """All but the rows."""
    sections = [field.name for field in fields(report) if field.name not in ("about", "rows")]
    head = {name: getattr(report, name) for name in ("gate", *sections)} | report.about
    return json.dumps({"format_version": FORMAT_VERSION} | head, indent=1, default=asdict)


class StoredRows:
    """The rows of a saved report, read from it each time that they are iterated."""

    def __init__(self, folder: Path) -> None:
        self._path = stored_path(folder, FILE).absolute()

    def __iter__(self) -> Iterator[Row]:
        with reading(self._path, _WHAT), self._path.open("rb") as file:
            if _head_lines(file) is None:
                yield from map(row_from_json, json.loads(self._path.read_bytes())["records"])
                return
            while (line := next(file, b"")) != ROWS_END.encode():
                yield row_from_json(json.loads(line.rstrip(b",\n")))


class StoredReport:
    """A saved report, or one in memory as it would be saved."""

    head: dict[str, Any]
    rows: Iterable[Row]

    def __init__(self, place: AnyReport) -> None:
        if isinstance(place, Report):
            self.head, self.rows = json.loads(head_json(place)), place.rows
            self.data_hash: str | None = self.head["data"]["sha256"]
            return
        if not isinstance(place, str | os.PathLike):
            raise InputError("Give what `memguard.audit` returned, or the folder of a saved audit.")
        path = stored_path(place, FILE)
        with reading(path, _WHAT), path.open("rb") as file:
            lines = _head_lines(file)
            self.head = json.loads(lines + b"]}" if lines else path.read_bytes())
            check_format(self.head, path)
            if not all(section in self.head for section in _SECTIONS):
                raise ValueError
            self.data_hash = self.head["data"]["sha256"]
        self.rows = StoredRows(path)


def _head_lines(file: Any) -> bytes | None:
    """All before the first row, which comes next; None if an editor has laid the file out anew."""
    lines = []
    for line in file:
        lines.append(line)
        if line == ROWS_BEGIN.encode():
            start, is_ours = file.tell(), file.read(4) == b'  {"'
            file.seek(start)
            return b"".join(lines) if is_ours else None
    return None
