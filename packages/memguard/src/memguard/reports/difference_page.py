"""The page of a diff."""

from typing import Any

from memguard.reports.figures import TONES
from memguard.reports.pages import render


def difference_headline(found: dict[str, Any]) -> str:
    if (records := found["records"]) is None:
        return "The two audits read different records, so only their totals compare"
    counts = {name: f"{len(sources):,}" for name, sources in records.items()}
    return (
        f"Records that leak, or whose secrets do: {counts['new']} new, {counts['gone']} no longer, "
        f"{counts['still']} as before"
    )


def difference_page(found: dict[str, Any]) -> str:
    records = found["records"]
    tone = "unsure" if not records else "bad" if records["new"] or records["still"] else "good"
    tone = TONES.get(found["reports"][1]["gate"], tone)
    return render("diff.html", found=found, headline=difference_headline(found), tone=tone)
