"""The interventions' effects, as a page and as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from psvit._common.pages import AMBER, BLUE, GREEN, GREY, new_chart
from psvit.reports.page import Section, as_text, rendered, with_legend
from psvit.reports.tables import Table, cell, column

_DIRECTIONS = {
    "weights": ("The probe's weights", BLUE),
    "pattern": ("The probe's pattern", GREEN),
    "random": ("A random direction", AMBER),
}
_PRINTED_PARTS = 10


def page(metrics: Mapping[str, Any]) -> str:
    sections = [_steering(metrics["steering"])]
    if metrics["switched_off"]:
        text = (
            f"The change in the mean {_score(metrics)} when one part is off, against the same "
            "clips' intact rollouts. A head that is off adds nothing; registers that are off are "
            "never written to. A change within two standard errors may be chance."
        )
        text += "" if metrics["model"]["registers"] else " This model has no registers."
        sections.append(Section("Switching parts off", text, [_parts_table(metrics)]))
    scope = f"{metrics['clips']:,} rollouts of {metrics['steps']} steps"
    verdict = None, _headline(metrics)
    return rendered(
        "analysis.html", metrics=metrics, verdict=verdict, scope=scope, sections=sections
    )


def text(metrics: Mapping[str, Any]) -> Iterator[str]:
    tables = [_parts_table(metrics)[: 1 + _PRINTED_PARTS]] if metrics["switched_off"] else []
    tables += [_steering_table(metrics["steering"])] if metrics["steering"] else []
    return as_text(metrics, _headline(metrics), tables)


def _score(metrics: Mapping[str, Any]) -> str:
    return "divergence" if metrics["score"] == "divergence" else str(metrics["score"]).upper()


def _headline(metrics: Mapping[str, Any]) -> str:
    intact, rows = metrics["intact"], metrics["switched_off"]
    worst = f", {intact + rows[0]['change']:.3g} without {rows[0]['part']}," if rows else ""
    return (
        f"The mean {_score(metrics)} is {intact:.3g} intact{worst} and "
        f"{metrics['copy_last']:.3g} for copying the last frame"
    )


def _parts_table(metrics: Mapping[str, Any]) -> Table:
    parts = metrics["switched_off"]
    rows = zip(
        [part["part"] for part in parts],
        column([part["change"] for part in parts], 3, "+"),
        column([part["standard_error"] for part in parts], 2),
        [cell(part["lost"], ".0%") for part in parts],
        strict=True,
    )
    return [["Off", "Change", "Std. error", "Lost"], *map(list, rows)]


def _steering_table(steering: Mapping[str, Any]) -> Table:
    rows = [
        [_DIRECTIONS[name][0], cell(x["slope"]), cell(x["standard_error"]), cell(x["lost"], ".0%")]
        for name, x in steering["directions"].items()
    ]
    return [["Pushed along", "Slope", "Std. error", "Lost"], *rows]


def _steering(steering: Mapping[str, Any] | None) -> Section:
    if steering is None:
        return Section("Steering", "Left out: it needs clips with parameters and true positions.")
    name, asked, errors = steering["parameter"], steering["asked"], steering["fit_mae"]
    axes = new_chart(f"Steering {name}", xlabel="asked", ylabel="obtained")
    axes.plot(asked, asked, "--", color=GREY, label="Full control")
    for direction, curve in steering["directions"].items():
        if curve["obtained"]:
            label, colour = _DIRECTIONS[direction]
            axes.plot(asked, curve["obtained"], "o-", color=colour, label=label)
    text = (
        f"The patches that leave {steering['layer']} are pushed until a linear probe's reading has "
        f"moved from the clip's own {name} to the one asked. Then {name} is fitted to the object's "
        f"path over {steering['steps']} steps. A slope of 1 is full control, and 0 is none. The "
        "weights are the shortest such push, and the pattern is how activations really vary with "
        f"{name}. Without a push, the fit is off by {cell(errors['true_frames'])} standard "
        f"deviations on true frames, and {cell(errors['rollouts'])} on rollouts."
    )
    return Section(
        "Steering", text, [_steering_table(steering)], {"Asked and obtained": with_legend(axes)}
    )
