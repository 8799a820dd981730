"""Matplotlib figures to SVG, in one style, with none of its global state changed."""

import functools
import io
import re
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probes.reports.parts import Picture

P = ParamSpec("P")
INK, QUIET, RIGHT, WRONG = "#1c2833", "#8a97a0", "#0072b2", "#d55e00"
# Okabe and Ito's, which readers with any colour vision tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a word is a dollar
    "text.usetex": False,
    "svg.fonttype": "none",  # text stays text, in any script
    "svg.hashsalt": "probes",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def picture(draw: Callable[P, Figure]) -> Callable[Concatenate[str, P], Picture]:
    """Turn a function that draws a figure into one that takes a name first and gives SVG."""

    @functools.wraps(draw)
    def drawn(name: str, /, *args: P.args, **kwargs: P.kwargs) -> Picture:
        text = io.StringIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the viewer has fonts
            figure = draw(*args, **kwargs)
            figure.savefig(text, format="svg", metadata={"Date": None})
        return Picture(
            name, _NOT_XML.sub("\ufffd", text.getvalue()).encode(), figure.get_figwidth()
        )

    return drawn


def new_axes(width: float, height: float, title: str = "") -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", wrap=True)
    return figure, axes


def short(text: str, most: int = 28) -> str:
    """The end of a model's path says the most."""
    return text if len(text) <= most else "…" + text[1 - most :]
