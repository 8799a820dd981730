"""The results of `compare` and the demo as plain text."""

from typing import Any

from memguard.auditing.report import percent
from memguard.reports.terminal import aligned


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
        lines += [heading, *aligned(facts), *model["notes"], advice]
    return "\n".join(lines)


def demo_text(results: dict[str, Any]) -> str:
    facts = {
        run["name"]: f"{run['leaking']} of {run['probed']} records leak, "
        f"and {run['secrets']} secrets; "
        f"held-out loss {run['held_out_loss']:.2f}, weights of step {run['step']}"
        for run in results["runs"].values()
    }
    return "\n".join(aligned(facts))
