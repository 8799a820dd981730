"""Results as plain text. No markup is interpreted, so users' names and paths stay as they are."""

from typing import TYPE_CHECKING, Any

from memguard.reports.figures import percent, score

if TYPE_CHECKING:
    from memguard.auditing.report import Report


def audit_text(report: "Report") -> str:
    from memguard.reports.audit_page import verdict, worst_rows

    summary, coverage = report.summary, report.coverage
    facts = {
        "Verbatim": f"{percent(summary.verbatim)} of probed records",
        "Coverage": f"{percent(coverage.records)} of {summary.records:,} records, "
        f"{percent(coverage.tokens)} of supervised tokens",
        "Rendering": "; ".join(report.about["data"]["templates"]),
        "Time": f"{report.about['run']['seconds']:.0f} s of probing",
    }
    if summary.ngram is not None:
        copying = f"copying the prompt scores {score(summary.copy_ngram)}"
        facts = {"n-gram score": f"{score(summary.ngram)} ({copying})"} | facts
    lines = [verdict(report) + ".", *_aligned(facts), *report.notes]
    if worst := [row for row in worst_rows(report.rows, 5) if row.verbatim]:
        lines.append("Worst records:")
        lines += [f"  {row.source}: {row.verbatim_tokens} tokens given back" for row in worst]
    return "\n".join(lines)


def inspection_text(found: dict[str, Any]) -> str:
    facts = {
        "Records": f"{found['records']:,} ({found['empty']:,} empty)",
        "Layout": ", ".join(found["layouts"]),
        "Fields read": ", ".join(found["fields"]),
        "Other fields": ", ".join(found["other_fields"]) or "none",
    }
    for unit, spread in found["lengths"].items():
        facts[unit.capitalize()] = ", ".join(f"{name} {value:,}" for name, value in spread.items())
    return "\n".join([*_aligned(facts), *found["notes"]])


def training_text(run: dict[str, Any]) -> str:
    lines = [f"Trained for {run['steps']:,} steps in {run['minutes']:.1f} minutes.", *run["notes"]]
    if (loss := run["held_out_loss"])["tuned"] is not None:
        lines.append(f"Held-out loss: {loss['tuned']:.3f} (untuned: {loss['untuned']:.3f}).")
    return "\n".join(filter(None, [*lines, run["monitor"]]))


def comparison_text(results: dict[str, Any]) -> str:
    lines = []
    for name, model in results["models"].items():
        facts = {
            setting: f"{percent(row['leaks']['percent']):>6} leak, loss {row['loss']:.3f}"
            for setting, row in model["table"].items()
        }
        best = model["recommended"]
        advice = (
            f"Recommended: {best['name']}. {best['why']}\n{best['how']}"
            if best["name"]
            else best["why"]
        )
        heading = f"{name} (untuned loss {model['untuned']['loss']:.3f})"
        lines += [heading, *_aligned(facts), *model["notes"], advice]
    return "\n".join(lines)


def demo_text(results: dict[str, Any]) -> str:
    facts = {
        run["name"]: f"{run['leaking']} of {run['probed']} records leak, "
        f"held-out loss {run['held_out_loss']:.2f}, weights of step {run['step']}"
        for run in results["runs"].values()
    }
    return "\n".join(_aligned(facts))


def _aligned(facts: dict[str, str]) -> list[str]:
    width = max(map(len, facts))
    return [f"  {name:<{width}}  {value}" for name, value in facts.items()]
