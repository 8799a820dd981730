"""The probes' scores, as a page and as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from psvit._common.pages import AMBER, BLUE, GREEN, GREY, RED, new_chart
from psvit.reports.page import Section, as_text, rendered, with_legend
from psvit.reports.tables import Table, cell

_KINDS = {"linear": "Linear", "mlp": "Non-linear"}
_RANGES = {"test": "in range", "ood": "out of range"}
_METHOD = (
    "MAE is in standard deviations of the parameter over the train split. Probes are fitted "
    "there, chosen on val, and scored on other clips. They never see a value out of range."
)


def page(metrics: Mapping[str, Any]) -> str:
    sections = [
        Section(
            f"{label} probes",
            _METHOD if kind == "linear" else "A network with two hidden layers.",
            [_table(metrics, kind)],
            {
                f"{label} probes' error by layer, {words}": _chart(metrics, kind, split)
                for split, words in _RANGES.items()
                if split in metrics["clips"]
            },
        )
        for kind, label in _KINDS.items()
    ]
    shares = [[name, f"{share:.0%}"] for name, share in metrics["mix_shares"].items()]
    text = "The weight of each layer, learned under a linear probe."
    sections.append(Section("The mix of layers", text, [[["Layer", "Share"], *shares]]))
    if metrics["registers"] is None:
        sections.append(Section("Registers", "This model has none."))
    counts = ", ".join(f"{count:,} {split}" for split, count in metrics["clips"].items())
    first = metrics["settings"]["start"]
    last = first + metrics["settings"]["contexts"] * metrics["model"]["context"] - 1
    return rendered(
        "analysis.html",
        metrics=metrics,
        verdict=_verdict(metrics),
        scope=f"{counts} clips, frames {first} to {last}",
        sections=sections,
    )


def text(metrics: Mapping[str, Any]) -> Iterator[str]:
    return as_text(metrics, _verdict(metrics)[1], (_table(metrics, kind) for kind in _KINDS))


def _best(found: Mapping[str, Any], kind: str) -> tuple[str, Any]:
    name = found["best_layer"][kind]
    return name, found["layers"][name][kind]


def _best_place(found: Mapping[str, Any]) -> tuple[str, Any]:
    """For a linear probe: the best layer, or the registers where they do better on val."""
    places = [_best(found, "linear")]
    if found["registers"]:
        places.append(("the registers", found["registers"]["linear"]))
    return min(places, key=lambda place: place[1]["val"]["mae"])


def _verdict(metrics: Mapping[str, Any]) -> tuple[bool, str]:
    controls, (layer, scores) = metrics["controls"], _best_place(metrics)
    others = _best_place(controls["random_weights"])[1], controls["pixels"]["linear"]
    ours, random, pixels, mean = (x["test"]["mae"] for x in (scores, *others, controls["mean"]))
    return ours < min(random, pixels, mean), (
        f"A linear probe reads {metrics['settings']['parameter']} from {layer} with an error of "
        f"{ours:.2f}, against {random:.2f} from random weights, {pixels:.2f} from raw pixels and "
        f"{mean:.2f} for guessing the mean"
    )


def _table(metrics: Mapping[str, Any], kind: str) -> Table:
    controls, best = metrics["controls"], metrics["best_layer"][kind]
    layers = metrics["layers"].items()
    rows = {name + " (best on val)" * (name == best): x[kind] for name, x in layers}
    rows["Mix of layers"] = metrics["mix"][kind]
    if metrics["registers"]:
        rows["Registers"] = metrics["registers"][kind]
        rows["Random registers"] = controls["random_weights"]["registers"][kind]
    rows["Best random layer"] = _best(controls["random_weights"], kind)[1]
    rows |= {"Raw pixels": controls["pixels"][kind], "Guessing the mean": controls["mean"]}
    columns = {"MAE": ("test", "mae"), "R²": ("test", "r2")}
    if "ood" in metrics["clips"]:
        columns |= {"MAE, ood": ("ood", "mae"), "R², ood": ("ood", "r2")}
    return [
        [f"{_KINDS[kind]} probe of", *columns],
        *([name, *(cell(x[s].get(n)) for s, n in columns.values())] for name, x in rows.items()),
    ]


def _chart(metrics: Mapping[str, Any], kind: str, split: str) -> bytes:
    axes, controls = new_chart(f"MAE, {_RANGES[split]}"), metrics["controls"]
    for label, found, colour in (
        ("Trained", metrics, BLUE),
        ("Random weights", controls["random_weights"], AMBER),
    ):
        errors = [scores[kind][split]["mae"] for scores in found["layers"].values()]
        axes.plot(list(found["layers"]), errors, "o-", color=colour, label=label)
    levels = [("Raw pixels", controls["pixels"][kind], RED), ("The mean", controls["mean"], GREY)]
    if metrics["registers"]:
        levels.append(("Registers", metrics["registers"][kind], GREEN))
    for label, scores, colour in levels:
        axes.axhline(scores[split]["mae"], color=colour, linestyle="--", label=label)
    axes.set_ylim(bottom=0)
    axes.tick_params("x", labelrotation=90 * (len(metrics["layers"]) > 5))
    return with_legend(axes)
