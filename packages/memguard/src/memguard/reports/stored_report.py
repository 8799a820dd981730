"""Reading report.json back, a row at a time."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memguard.auditing.rows import Row, row_from_json
from memguard.files import check_format, reading, stored_path

FILE = "report.json"
ROWS_BEGIN, ROWS_END = ' "records": [\n', " ]\n"
_WHAT = "a report.json from `memguard audit`"
_FINDINGS = ("gate", "summary", "measures", "secrets", "membership", "canaries", "groups")
_SECTIONS = (*_FINDINGS, "coverage", "model", "data", "settings")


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
    def __init__(self, place: str | os.PathLike[str]) -> None:
        path = stored_path(place, FILE)
        with reading(path, _WHAT), path.open("rb") as file:
            lines = _head_lines(file)
            self.head: dict[str, Any] = json.loads(lines + b"]}" if lines else path.read_bytes())
            check_format(self.head, path)
            if not all(section in self.head for section in _SECTIONS):
                raise ValueError
            self.data_hash: str | None = self.head["data"]["sha256"]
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
