"""The page that the demo ends on."""

from typing import Any

from memguard._common.pages import AMBER, BLUE, GREEN, GREY, RED, new_chart
from memguard.reports.pages import data_url, render


def demo_page(results: dict[str, Any]) -> str:
    unguarded, guarded = results["runs"]["unguarded"], results["runs"]["guarded"]
    warning = next((check for check in guarded["history"] if check["at_risk"]), None)
    first_leak = next((check for check in unguarded["history"] if check["leaking"]), None)
    events = [
        (warning and warning["step"], "first warning", AMBER),
        (guarded["stopped_at"], "stop", "black"),
    ]
    charts = {
        title: _chart(results["runs"], events, title, measure, unit)
        for title, measure, unit in (
            ("The warning: n-gram score", "ngram", "mean score (%)"),
            ("The leak: notes given back verbatim", "verbatim", "notes (%)"),
        )
    }
    return render(
        "demo.html",
        settings=results["settings"],
        runs=results["runs"],
        warning=warning,
        first_leak=first_leak,
        charts=charts,
    )


def _chart(
    runs: dict[str, Any],
    events: list[tuple[Any, str, str]],
    title: str,
    measure: str,
    unit: str,
) -> str:
    axes = new_chart(title, xlabel="training step", ylabel=unit)
    history, guarded = runs["unguarded"]["history"], runs["guarded"]
    steps = [check["step"] for check in history]
    for prefix, label, colour in (
        ("repeated_", "repeated notes", RED),
        ("", "sampled notes", BLUE),
        ("held_out_", "held-out notes", GREY),
    ):
        values = [check["metrics"][prefix + measure] for check in history]
        axes.plot(steps, values, ".-", color=colour, label=label)
    values = [check["metrics"]["repeated_" + measure] for check in runs["regularised"]["history"]]
    axes.plot(steps, values, ".-", color=GREEN, label="repeated, regularised")
    for step, label, colour in events:
        if step:
            axes.axvline(step, color=colour, linestyle="--", linewidth=1.2, label=label)
    if guarded["stopped_at"]:
        axes.axvspan(guarded["stopped_at"], steps[-1], color=GREY, alpha=0.1, linewidth=0)
    axes.set(xlim=(0, steps[-1]), ylim=(-3, 103))
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return data_url(axes)
