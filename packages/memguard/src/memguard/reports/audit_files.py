"""report.json, report.html and actions.csv."""

import csv
import json
from pathlib import Path

from memguard._common.files import replacing, write_text
from memguard.auditing.report import Report
from memguard.auditing.rows import row_to_json
from memguard.reports.audit_page import audit_page
from memguard.reports.findings import findings_of
from memguard.reports.stored_report import FILE, ROWS_BEGIN, ROWS_END, head_json


def save_report(report: Report, folder: Path) -> None:
    private = any(report.about["settings"][name] for name in ("show_text", "show_ids"))
    write_text(folder / "report.html", audit_page(report), private=private)
    _save_actions(report, folder / "actions.csv", private=private)
    opening = head_json(report)
    # A row a line, so that neither writing nor reading needs them all in memory.
    with (
        replacing(folder / FILE, private=private) as temporary,
        temporary.open("w", newline="") as file,
    ):
        file.write(opening.removesuffix("\n}") + ",\n" + ROWS_BEGIN)
        for index, row in enumerate(report.rows):
            file.write((",\n  " if index else "  ") + json.dumps(row_to_json(row)))
        file.write(f"\n{ROWS_END}}}\n")


def _save_actions(report: Report, path: Path, *, private: bool) -> None:
    summary = report.summary
    names = {group.number: group.name for group in report.groups or ()}
    with (
        replacing(path, private=private) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["action", "file", "line", "position", "group", "why"])
        for row in report.rows if summary.to_drop or summary.to_redact else ():
            if row.action:
                group = _as_text(names.get(row.group or 0)) or row.group
                why = "; ".join(findings_of(row))
                table.writerow([row.action, _as_text(row.file), row.line, row.position, group, why])


def _as_text(cell: str | None) -> str | None:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell and cell[0] in "=+-@\t\r" else cell
