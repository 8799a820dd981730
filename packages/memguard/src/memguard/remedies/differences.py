"""What changed from one report to another."""

import json
import os
from pathlib import Path
from typing import Any

from memguard.files import FORMAT_VERSION, write_text
from memguard.output_folder import claimed
from memguard.reports.difference_page import difference_page
from memguard.reports.figures import LABELS
from memguard.reports.stored_report import StoredReport

_RESULTS = ("diff.html", "diff.json")


def diff(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Compare two audits, each given by its folder or report.json.

    Reports hold no hash of a record, so records are matched by place, and only in the same data.
    """
    before, after = StoredReport(old), StoredReport(new)
    same_data = before.data_hash is not None and before.data_hash == after.data_hash
    settings = _changes(*(_flat(report.head["settings"]) for report in (before, after)))
    is_comparable = same_data and not {"text_unit", "split"} & set(settings)
    figures = [_figures(report.head) for report in (before, after)]
    names = sorted(
        figures[0] | figures[1], key=lambda name: (list(LABELS).index(name.split()[0]), name)
    )
    found = {
        "format_version": FORMAT_VERSION,
        "reports": [
            {
                "path": os.fspath(path),
                "model": report.head["model"]["name"],
                "form": report.head["model"]["form"],
                "gate": report.head["gate"] and report.head["gate"]["status"],
            }
            for path, report in ((old, before), (new, after))
        ],
        "same_data": same_data,
        "figures": {name: [side.get(name) for side in figures] for name in names},
        "settings": settings,
        "records": _records(before, after) if is_comparable else None,
    }
    if out is not None:
        with claimed(Path(out).expanduser(), "diff", _RESULTS, overwrite=overwrite) as work:
            write_text(work / "diff.html", difference_page(found))
            write_text(work / "diff.json", json.dumps(found, indent=1))
    return found


def _figures(head: dict[str, Any]) -> dict[str, float]:
    figures = {}
    for name, figure in head["measures"].items():
        figures[name] = figure["value"]
        if figure["base"] is not None or figure["held_out"] is not None:
            figures[f"{name} excess"] = figure["excess"]
    if head["secrets"]:
        figures["secrets"] = head["secrets"]["added"]
    if membership := head["membership"]:
        figures |= membership["attacks"][membership["judged"]]
    if planted := [canary["bits"] for canary in head["canaries"] or () if canary["repeats"]]:
        figures["exposure"] = max(planted)
    return figures | {"coverage": head["coverage"]["tokens"]}


def _records(before: StoredReport, after: StoredReport) -> dict[str, list[str]]:
    """Among the records that both tested. One is exposed if it leaks, or a secret in it does."""

    def exposed(report: StoredReport) -> dict[tuple[Any, ...], tuple[str, bool]]:
        has_one_file = len({row.file for row in report.rows}) == 1  # which may have been renamed
        return {
            (None if has_one_file else row.file, row.position, row.part): (
                str(row.source),
                bool(row.verbatim) or any(secret.extracted for secret in row.secrets),
            )
            for row in report.rows
            if not row.skipped or row.secrets
        }

    changes: dict[str, list[str]] = {"new": [], "gone": [], "still": []}
    earlier = exposed(before)
    for place, (name, is_exposed) in exposed(after).items():
        if place in earlier and (is_exposed or earlier[place][1]):
            changes["gone" if not is_exposed else "still" if earlier[place][1] else "new"].append(
                name
            )
    return changes


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        inner = value.items() if isinstance(value, dict) else [(None, value)]
        flat |= {f"{name}.{key}" if key else name: item for key, item in inner}
    return flat


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    pairs = {name: [old.get(name), new.get(name)] for name in old | new}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
