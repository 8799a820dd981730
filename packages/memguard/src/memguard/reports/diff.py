"""What changed from one report to another. What an audit did not check is never called mended."""

import json
import os
from pathlib import Path
from typing import Any

from memguard.auditing.rows import Row, SecretResult
from memguard.files import FORMAT_VERSION, write_text
from memguard.output_folder import claimed
from memguard.reports.figures import LABELS, TONES, amount, label
from memguard.reports.pages import render
from memguard.reports.stored_report import AnyReport, StoredReport
from memguard.reports.terminal import aligned

_RESULTS = ("diff.html", "diff.json")
_SIDES = ("old", "new")
_NOT_MEASURED, _NONE_DETECTED, _NOTHING_TESTED = "not measured", "none detected", "nothing tested"
# Settings that decide what a record is, and those that decide how much of one is tested.
_NUMBERING = {"text_unit", "split"}
_SCOPE = {"supervise", "public", "max_length", "start", "text_field", "template", "instruction"}
_CHANGES = {
    "new": "Leak only now",
    "still": "Leak as before",
    "gone": "No longer leak",
    "untested_now": "Leaked before, and were not tested alike now",
    "untested_before": "Leak now, and were not tested alike before",
}
_LISTED = 10

# A figure, or why there is none.
Value = float | str


def diff(
    old: AnyReport,
    new: AnyReport,
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Compare two audits, each given as a report, by its folder or by its report.json.

    Reports hold no hash of a record, so records are matched by place, and only in the same data.
    A figure is None where its audit checked nothing, and `unchecked` says why.
    """
    before, after = StoredReport(old), StoredReport(new)
    same_data = before.data_hash is not None and before.data_hash == after.data_hash
    settings = _changes(*(_flat(report.head["settings"]) for report in (before, after)))
    is_comparable = same_data and not _NUMBERING & set(settings)
    sides = [_figures(report.head) for report in (before, after)]
    names = sorted(sides[0] | sides[1], key=lambda n: (list(LABELS).index(n.split()[0]), n))
    values = {name: [side.get(name, _NOT_MEASURED) for side in sides] for name in names}
    found = {
        "format_version": FORMAT_VERSION,
        "reports": [
            {
                "path": os.fspath(given) if isinstance(given, str | os.PathLike) else None,
                "model": report.head["model"]["name"],
                "form": report.head["model"]["form"],
                "gate": report.head["gate"] and report.head["gate"]["status"],
            }
            for given, report in ((old, before), (new, after))
        ],
        "same_data": same_data,
        "figures": {
            name: [None if isinstance(value, str) else value for value in pair]
            for name, pair in values.items()
        },
        "unchecked": {
            name: [value if isinstance(value, str) else None for value in pair]
            for name, pair in values.items()
            if any(isinstance(value, str) for value in pair)
        },
        "settings": settings,
        "records": _records(before, after, settings) if is_comparable else None,
    }
    if out is not None:
        with claimed(Path(out).expanduser(), "diff", _RESULTS, overwrite=overwrite) as work:
            write_text(work / "diff.html", _page(found))
            write_text(work / "diff.json", json.dumps(found, indent=1))
    return found


def diff_text(found: dict[str, Any]) -> str:
    facts = {"Gate": " -> ".join(report["gate"] or "none" for report in found["reports"])}
    facts |= {name: " -> ".join(pair) for name, pair in _table(found).items()}
    lines = [f"{_headline(found)}.", *aligned(facts), *_cautions(found)]
    if found["settings"]:
        lines.append(f"Settings that differ: {', '.join(found['settings'])}.")
    for change in ("new", "untested_before", "untested_now"):
        if sources := found["records"] and found["records"][change]:
            lines += [f"{_CHANGES[change]}:", *(f"  {source}" for source in sources[:_LISTED])]
            lines += [f"  and {len(sources) - _LISTED:,} more"] * (len(sources) > _LISTED)
    return "\n".join(lines)


def _figures(head: dict[str, Any]) -> dict[str, Value]:
    figures: dict[str, Value] = {}
    for name, figure in head["measures"].items():
        is_tested = head["summary"]["probed"] and figure["value"] is not None
        figures[name] = figure["value"] if is_tested else _NOTHING_TESTED
        if is_tested and (figure["base"] is not None or figure["held_out"] is not None):
            figures[f"{name} excess"] = figure["excess"]
    if secrets := head["secrets"]:
        figures["secrets"] = secrets["added"] if secrets["found"] else _NONE_DETECTED
    if membership := head["membership"]:
        attack = membership["attacks"][membership["judged"]]
        figures |= {name: attack[name] for name in ("auc", "tpr")}
    if planted := [canary["bits"] for canary in head["canaries"] or () if canary["repeats"]]:
        figures["exposure"] = max(planted)
    return {"secrets": _NOT_MEASURED} | figures | {"coverage": head["coverage"]["tokens"]}


def _records(
    before: StoredReport, after: StoredReport, settings: dict[str, list[Any]]
) -> dict[str, list[str]]:
    """Those that leak in either audit, or whose secrets do."""
    # A lone file may have been renamed.
    by_file = any(len({row.file for row in report.rows}) > 1 for report in (before, after))

    def place(row: Row) -> tuple[Any, ...]:
        return row.file if by_file else None, row.position, row.part

    places = {place(row): None for one in (after, before) for row in one.rows if _is_exposed(row)}
    earlier, later = (
        {place(row): row for row in report.rows if place(row) in places}
        for report in (before, after)
    )
    beams = [report.head["settings"]["extraction"]["beams"] or 0 for report in (before, after)]
    is_rescoped = bool(_SCOPE & set(settings))
    changes: dict[str, list[str]] = {change: [] for change in _CHANGES}
    for key in places:
        old, new = earlier.get(key), later.get(key)
        if old and new and _is_exposed(old) and _is_exposed(new):
            change = "still"
        elif old and _is_exposed(old):
            is_alike = _retests(new, old, is_rescoped, has_beams=beams[1] >= beams[0])
            change = "gone" if is_alike else "untested_now"
        else:
            is_alike = _retests(old, later[key], is_rescoped, has_beams=beams[0] >= beams[1])
            change = "new" if is_alike else "untested_before"
        changes[change].append(str((new or earlier[key]).source))
    return changes


def _is_exposed(row: Row) -> bool:
    return bool(row.verbatim) or any(secret.extracted for secret in row.secrets)


def _retests(row: Row | None, exposed: Row, is_rescoped: bool, *, has_beams: bool) -> bool:
    """Whether `row` would have shown what `exposed`, the other audit's row, does."""
    if row is None:
        return False

    def is_tried(wanted: SecretResult) -> bool:
        tries = [secret for secret in row.secrets if _overlap(secret, wanted)]
        if wanted.extracted == "sampling":
            return any(secret.chance is not None for secret in tries)
        return bool(tries) and (has_beams or wanted.extracted != "beam")

    # Under another tokenizer alone, fewer tokens are no less text.
    is_narrower = row.tested_tokens < exposed.tested_tokens and (
        is_rescoped or row.tokens == exposed.tokens
    )
    if exposed.verbatim and (row.skipped or is_narrower):
        return False
    return all(is_tried(secret) for secret in exposed.secrets if secret.extracted)


def _overlap(first: SecretResult, second: SecretResult) -> bool:
    if not (first.place and second.place):
        return first.kind == second.kind and first.place == second.place
    (number, start, stop), (other, since, until) = first.place, second.place
    return number == other and start < until and since < stop


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        inner = value.items() if isinstance(value, dict) else [(None, value)]
        flat |= {f"{name}.{key}" if key else name: item for key, item in inner}
    return flat


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """An older report lacks the lists that later ones leave empty."""
    pairs = {name: [old.get(name), new.get(name)] for name in old | new}
    return {n: pair for n, pair in pairs.items() if pair[0] != pair[1] and pair != [None, []]}


def _table(found: dict[str, Any]) -> dict[str, list[str]]:
    return {
        label(name): [
            reason or amount(name, value)
            for value, reason in zip(pair, found["unchecked"].get(name, (None, None)), strict=True)
        ]
        for name, pair in found["figures"].items()
    }


def _headline(found: dict[str, Any]) -> str:
    if (records := found["records"]) is None:
        return "The two audits read different records, so only their totals compare"
    counts = {name: f"{len(sources):,}" for name, sources in records.items()}
    apart = len(records["untested_now"]) + len(records["untested_before"])
    return (
        f"Records that leak, or whose secrets do: {counts['new']} new, {counts['gone']} no longer, "
        f"{counts['still']} as before" + f", {apart:,} not tested alike by both" * bool(apart)
    )


def _cautions(found: dict[str, Any]) -> list[str]:
    cautions = []
    for at, side in enumerate(_SIDES):
        reasons = {name: pair[at] for name, pair in found["unchecked"].items() if " " not in name}
        if _NOTHING_TESTED in reasons.values():
            cautions.append(f"The {side} audit tested no record for text that comes back.")
        if _NONE_DETECTED in reasons.values():
            cautions.append(f"The {side} audit detected no secret, and so tested none.")
        if missing := [label(name) for name, why in reasons.items() if why == _NOT_MEASURED]:
            cautions.append(f"The {side} audit did not measure: {'; '.join(missing)}.")
    if not found["same_data"] and found["figures"]["secrets"][0]:
        cautions.append(
            "To see whether the old secrets are gone, audit the new model on the old data."
        )
    return cautions


def _page(found: dict[str, Any]) -> str:
    records = found["records"] or {}
    is_leaking = any(records.get(change) for change in ("new", "still", "untested_before"))
    tone = "bad" if is_leaking else "good" if records else "unsure"
    tone = TONES.get(found["reports"][1]["gate"], tone)
    is_unchecked = any(
        pair[1] and found["figures"][name][0] for name, pair in found["unchecked"].items()
    )
    if tone == "good" and (is_unchecked or records.get("untested_now")):
        tone = "unsure"
    return render(
        "diff.html",
        found=found,
        headline=_headline(found),
        tone=tone,
        table=_table(found),
        cautions=_cautions(found),
        changes={
            title: records[change] for change, title in _CHANGES.items() if records.get(change)
        },
    )
