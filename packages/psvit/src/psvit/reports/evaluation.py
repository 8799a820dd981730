"""An evaluation as a page and as text. The page's prose is in its template."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from psvit import media
from psvit._common.pages import AMBER, BLUE, GREEN, GREY, RED, new_chart
from psvit._common.pictures import png
from psvit.evaluation import HORIZON_PIXELS, Example
from psvit.reports.layout import Metrics, Table, aligned, caveats, cell, chart, column, page

_METHODS: dict[str, dict[str, Any]] = {
    "model": {"label": "Model", "color": BLUE, "linewidth": 2.4, "zorder": 3},
    "copy_last": {"label": "Copy last frame", "color": GREY, "linestyle": "--"},
    "constant_velocity": {"label": "Constant velocity", "color": AMBER, "linestyle": "--"},
    "tracker_floor": {"label": "Tracker on true frames", "color": GREEN, "linestyle": ":"},
    "blank": {"label": "Blank frame", "color": RED, "linestyle": ":"},
}
_IMAGE_SCORES = {"vrmse": "VRMSE", "ssim": "SSIM", "psnr": "PSNR, dB", "l1": "L1"}
_FPS = 12.5


def evaluate_page(metrics: Metrics, examples: Iterable[Example]) -> str:
    is_fields, shown = metrics["model"]["output"] == "linear", []
    for one in examples:
        strips = media.film_strips(one.truth[None], one.predicted[None], is_fields)
        film = media.Film(one.truth[: metrics["context"]], one.predicted, is_fields, one.truth)
        shown.append((one, png(strips), media.gif(film, _FPS)))
    splits = [(title, x, _remarks(x), _tables(x), _charts(x)) for title, x in _splits(metrics)]
    steps = media.shown_steps(metrics["steps"])
    return page("evaluate", metrics, *_verdict(metrics), splits=splits, examples=shown, steps=steps)


def evaluate_text(metrics: Metrics) -> Iterator[str]:
    for title, scores in _splits(metrics):
        yield f"{title}: {scores['clips']:,} rollouts after {scores['context']} frames of context"
        for table in _tables(scores):
            yield from (*aligned(table), "")
        yield f"  {_verdict(scores)[0]}.\n  {_remarks(scores)}"
    yield from caveats(metrics)


def _splits(metrics: Metrics) -> list[tuple[str, Metrics]]:
    if "ood" in metrics:
        return [("In range", metrics), ("Out of range", metrics["ood"])]
    split = metrics["settings"]["split"]
    return [("All clips" if split == "all" else f"The {split} split", metrics)]


def _verdict(scores: Metrics) -> tuple[str, bool]:
    """The model beside its baselines, and whether it beats them all."""
    over = f"Over {scores['steps']} steps the"
    if "divergence" in scores:
        names = "model", "copy_last", "constant_velocity"
        ours, copied, coasting = (scores["divergence"][name][-1] for name in names)
        return (
            f"{over} median divergence is {ours:.1f} px, against {copied:.1f} for copying the last "
            f"frame and {coasting:.1f} for constant velocity"
        ), ours < min(copied, coasting)
    name = "vrmse" if "vrmse" in scores else "mse"
    found = scores, scores["baselines"]["copy_last"], scores["baselines"]["blank"]
    ours, copied, blank = (sum(x[name]) / scores["steps"] for x in found)
    return (
        f"{over} {name.upper()} is {ours:.3g}, against {copied:.3g} for copying the last frame and "
        f"{blank:.3g} for a blank one"
    ), ours < min(copied, blank)


def _remarks(scores: Metrics) -> str:
    remarks = ["The data has no true positions, so divergence is left out."]
    if "divergence" in scores:
        remarks = [f"{scores['lost']:.1%} of objects are lost by step {scores['steps']}."]
        if scores["tracker_lost"]:
            remarks.append(f"The tracker loses {scores['tracker_lost']:.1%} in the true frames.")
        when = f"first at step {scores['horizon']}" if scores["horizon"] else "at no step"
        remarks.append(f"The median passes {HORIZON_PIXELS} px {when}.")
        remarks.append("Distances are scaled to a frame of 128 px.")
    if scores.get("fvd") is not None:
        remarks.append(f"FVD: {scores['fvd']:.1f}.")
    return " ".join(remarks)


def _tables(scores: Metrics) -> list[Table]:
    group = "openstl" if "openstl" in scores else "first_five"
    title = "OpenSTL protocol" if group == "openstl" else f"First {min(5, scores['steps'])} steps"
    methods, names = {"model": scores, **scores["baselines"]}, list(scores[group])
    columns = [_scores([found[group][name] for found in methods.values()]) for name in names]
    rows = zip((_METHODS[method]["label"] for method in methods), *columns, strict=True)
    images = [[title, *map(str.upper, names)], *map(list, rows)]
    if "divergence" not in scores:
        return [images]
    steps = sorted({min(step, scores["steps"]) for step in (1, 10, 20, 50, scores["steps"])})
    divergence = [["Median divergence, px", *(f"step {step}" for step in steps)]]
    for method, curve in _divergence(scores).items():
        divergence.append([_METHODS[method]["label"], *(f"{curve[t - 1]:.2f}" for t in steps)])
    return [divergence, images]


def _scores(values: Sequence[float | None]) -> list[str]:
    """On fields, a blank frame's error can be so large that the model's would round to zero."""
    sizes = [abs(value) for value in values if value]
    if sizes and max(sizes) > 100 * min(sizes):
        return [cell(value, ".4g") for value in values]
    return column(values, 4)


def _divergence(scores: Metrics) -> dict[str, Sequence[float]]:
    return {method: curve for method, curve in scores["divergence"].items() if method != "blank"}


def _charts(scores: Metrics) -> dict[str, bytes]:
    curves = {"Median divergence, px": _divergence(scores)} if "divergence" in scores else {}
    methods = {"model": scores, **scores["baselines"]}
    for name in (name for name in _IMAGE_SCORES if name in scores):
        curves[_IMAGE_SCORES[name]] = {method: found[name] for method, found in methods.items()}
    return {f"{title} by step": _chart(title, lines) for title, lines in curves.items()}


def _chart(title: str, lines: Mapping[str, Sequence[float]]) -> bytes:
    axes = new_chart(title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for method, curve in lines.items():
        marker = "o" if len(curve) == 1 else None
        axes.plot(range(1, len(curve) + 1), curve, marker=marker, **_METHODS[method])
    return chart(axes)
