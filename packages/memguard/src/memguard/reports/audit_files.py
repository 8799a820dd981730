"""report.json and report.html."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from memguard.auditing.report import Report
from memguard.auditing.rows import Row
from memguard.files import FORMAT_VERSION, replacing, write_text
from memguard.reports.audit_page import audit_page

RESULTS = ("report.json", "report.html")
_ROWS_BEGIN = ' "records": [\n'


def save_report(report: Report, folder: Path) -> None:
    """report.json comes last, so its presence means that the audit finished."""
    write_text(folder / "report.html", audit_page(report))
    head = {
        "format_version": FORMAT_VERSION,
        "summary": asdict(report.summary),
        "by_k": {k: asdict(rates) for k, rates in report.by_k.items()},
        "answers": asdict(report.answers),
        "short_targets": asdict(report.short_targets),
        "coverage": asdict(report.coverage),
        "notes": report.notes,
        **report.about,
    }
    # A row a line, so that neither writing nor reading needs them all in memory.
    with replacing(folder / "report.json") as temporary, temporary.open("w") as file:
        file.write(json.dumps(head, indent=1).removesuffix("\n}") + ",\n" + _ROWS_BEGIN)
        for index, row in enumerate(report.rows):
            file.write((",\n  " if index else "  ") + json.dumps(row.to_json()))
        file.write("\n ]\n}\n")


class StoredRows:
    """The rows of a saved report, read from it each time that they are iterated."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.absolute() / "report.json"

    def __iter__(self) -> Iterator[Row]:
        with self._path.open() as file:
            for line in file:
                if line == _ROWS_BEGIN:
                    break
            for line in file:
                if line.startswith("  {"):
                    yield Row.from_json(json.loads(line.rstrip(",\n")))
