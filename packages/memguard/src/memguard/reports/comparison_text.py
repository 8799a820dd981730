"""The results of `compare` and the demo as plain text."""

from typing import Any

from memguard.reports.terminal import aligned
from memguard.tuning.tradeoffs import measures

OUTSIDE_PRIVACY = (
    "The comparison itself lies outside that guarantee, since it reads the data and trains on it "
    "without noise. So does any choice that you make by its results."
)


def comparison_text(results: dict[str, Any]) -> str:
    lines = []
    for name, model in results["models"].items():
        table, untuned, best = model["table"], model["untuned"], model["recommended"]
        counted = columns(untuned)
        headings = [f"{heading} of {untuned[key][1]:,}" for key, heading in counted.items()]
        rows = {
            setting: [*(by_seed(row[key]) for key in counted), f"{row['loss']:.3f}", kept(row)]
            for setting, row in table.items()
        }
        lines.append(f"{name} (untuned loss {untuned['loss']:.3f}). What comes back, by seed:")
        lines += _table([*headings, "Loss", "Gain kept"], rows)
        if private := [(s, row["privacy"]) for s, row in table.items() if "privacy" in row]:
            lines += [f"{setting}: {guarantee(privacy)}." for setting, privacy in private]
            lines.append(OUTSIDE_PRIVACY)
        lines += model["notes"]
        advice = f"Recommended: {best['name']}. {best['why']}\n{best.get('how')}"
        lines.append(advice if best["name"] else best["why"])
    return "\n".join(lines)


def columns(look: dict[str, Any]) -> dict[str, str]:
    """The keys of what was counted, and their headings."""
    return {key: f"{noun.capitalize()}s" for key, noun in measures(look).items()}


def by_seed(counts: dict[str, Any] | None) -> str:
    return ", ".join(map(str, counts["by_seed"])) if counts else "-"


def kept(row: dict[str, Any]) -> str:
    return "n/a" if row["gain_kept"] is None else f"{row['gain_kept']:.1f}%"


def guarantee(privacy: dict[str, Any]) -> str:
    """In ASCII, for any terminal."""
    return f"epsilon {privacy['epsilon']:g}, delta {privacy['delta']:g}, for {privacy['unit']}"


def demo_text(results: dict[str, Any]) -> str:
    runs = results["runs"].values()
    rows = {
        run["name"]: [
            *(str(run[count]) for count in ("secrets", "facts", "passages")),
            *(f"{run[loss]:.2f}" for loss in ("held_out_loss", "loss_without_secrets")),
            run["verdict"],
        ]
        for run in runs
    }
    headings = ["Secrets", "Rare facts", "Passages", "Loss", "Outside secrets", "Verdict"]
    notes = results["settings"]["records"]
    heading = f"What comes back of {notes} made-up clinic notes, and the held-out loss:"
    return "\n".join([heading, *_table(headings, rows)])


def _table(headings: list[str], rows: dict[str, list[str]]) -> list[str]:
    every = {"": headings} | rows
    widths = [max(map(len, column)) for column in zip(*every.values(), strict=True)]
    return aligned({name: "  ".join(map(str.rjust, row, widths)) for name, row in every.items()})
