"""An evaluation as one self-contained page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.ticker import MaxNLocator
from torch import Tensor

from psvit._common.pages import AMBER, BLUE, GREEN, GREY, RED, new_chart
from psvit.reports import films, pictures, tables
from psvit.reports.page import rendered, with_legend

_STYLES: dict[str, dict[str, Any]] = {
    "model": {"color": BLUE, "linewidth": 2.4, "zorder": 3},
    "copy_last": {"color": GREY, "linestyle": "--"},
    "constant_velocity": {"color": AMBER, "linestyle": "--"},
    "tracker_floor": {"color": GREEN, "linestyle": ":"},
    "blank": {"color": RED, "linestyle": ":"},
}
_IMAGE_SCORES = {"vrmse": "VRMSE", "ssim": "SSIM", "psnr": "PSNR, dB", "l1": "L1"}
_FPS = 12.5


@dataclass(frozen=True)
class Example:
    rank: str
    name: str
    error: float
    truth: Tensor  # with the context
    predicted: Tensor


def page(metrics: Mapping[str, Any], examples: Sequence[Example]) -> str:
    is_fields = metrics["model"]["output"] == "linear"
    sections = [
        {
            "title": title,
            "clips": scores["clips"],
            "tables": tables.tables(scores),
            "remarks": list(tables.remarks(scores)),
            "charts": _charts(scores),
        }
        for title, scores in tables.splits(metrics).items()
    ]
    shown = []
    for example in examples:
        strips = pictures.film_strips(example.truth[None], example.predicted[None], is_fields)
        film = films.side_by_side(example.truth, example.predicted, is_fields)
        shown.append((example, pictures.png(strips), films.gif(film, _FPS)))
    return rendered(
        "evaluation.html",
        metrics=metrics,
        verdict=_verdict(metrics),
        sections=sections,
        examples=shown,
        steps=pictures.shown_steps(metrics["steps"]),
        error_name="divergence" if "divergence" in metrics else "VRMSE" if is_fields else "MSE",
    )


def _verdict(metrics: Mapping[str, Any]) -> tuple[bool, str]:
    """Whether the model beats its baselines, and by how much."""
    if "divergence" in metrics:
        ours, copied, coasting = (
            metrics["divergence"][name][-1] for name in ("model", "copy_last", "constant_velocity")
        )
        return ours < min(copied, coasting), (
            f"Over {metrics['steps']} steps objects stray {ours:.1f} px, against {copied:.1f} for "
            f"copying the last frame and {coasting:.1f} for constant velocity"
        )
    name = "vrmse" if "vrmse" in metrics else "mse"
    curves = metrics[name], metrics["baselines"]["copy_last"][name]
    ours, copied = (sum(curve) / len(curve) for curve in curves)
    return ours < copied, (
        f"Over {metrics['steps']} steps the {name.upper()} is {ours:.3g}, "
        f"against {copied:.3g} for copying the last frame"
    )


def _charts(scores: Mapping[str, Any]) -> dict[str, bytes]:
    curves = {}
    if "divergence" in scores:
        found = scores["divergence"].items()
        curves["Median divergence, px"] = {name: curve for name, curve in found if name != "blank"}
    guessers = {"model": scores, **scores["baselines"]}
    for name, title in _IMAGE_SCORES.items():
        if name in scores:
            curves[title] = {guesser: found[name] for guesser, found in guessers.items()}
    return {f"{title} by step": _chart(title, lines) for title, lines in curves.items()}


def _chart(title: str, lines: Mapping[str, Sequence[float]]) -> bytes:
    axes = new_chart(title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for name, curve in lines.items():
        style: dict[str, Any] = {"marker": "o" if len(curve) == 1 else None, **_STYLES[name]}
        axes.plot(range(1, len(curve) + 1), curve, label=tables.LABELS[name], **style)
    return with_legend(axes)
