"""Heat maps and curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from probes.method.scoring import Floats
from probes.reports.canvas import COLOURS, INK, QUIET, WRONG, new_axes, picture, short

_DASHES = (":", "--", "-.")


@dataclass(frozen=True)
class Curve:
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()


@picture
def heat_map(
    title: str,
    values: Floats,
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    axis_names: tuple[str, str],
    marked: Sequence[tuple[int, int]] = (),
    colouring: str = "whole",
    digits: int = 1,
) -> Figure:
    """`colouring` is whole, by row (each on its own scale), or signed (about zero)."""
    cell = 0.3 if digits == 0 else 0.5
    margin = 0.6 + 0.075 * max(len(short(row)) for row in rows)
    size = max(4.4, margin + cell * len(columns)), 1.0 + min(cell, 0.36) * len(rows)
    figure, axes = new_axes(*size, title)
    known = np.ma.masked_invalid(values)
    if colouring == "signed":
        shades = 0.5 + known / (2 * max(abs(known).max(), 1e-9))
        darkness = abs(2 * shades - 1)
    else:
        axis = 1 if colouring == "by row" else None
        low, high = known.min(axis, keepdims=True), known.max(axis, keepdims=True)
        span = np.maximum(high - low, 0.02 * abs(high) + 1e-9)  # so that noise gets little colour
        darkness = shades = 0.9 - 0.85 * (high - known) / span
    axes.pcolormesh(shades, cmap="RdBu" if colouring == "signed" else "Blues", vmin=0, vmax=1)
    sign = "+" if colouring == "signed" else ""
    for (row, column), value in np.ndenumerate(values):
        if np.isnan(value):
            continue
        colour = "white" if darkness[row, column] > 0.6 else INK
        text = f"{value:{sign}.{digits}f}"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=8)
    for row, column in marked:
        axes.add_patch(Rectangle((column, row), 1, 1, fill=False, ec=WRONG, lw=2, clip_on=False))
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [short(row) for row in rows])
    axes.set(xlabel=axis_names[0], ylabel=axis_names[1], ylim=(len(rows), 0))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return figure


@picture
def curves(
    title: str,
    lines: Mapping[str, Curve],
    *,
    axis_names: tuple[str, str],
    levels: Mapping[str, float] | None = None,
    ticks: Mapping[float, str] | None = None,
) -> Figure:
    """`levels` are baselines, drawn flat. A curve's interval is shaded."""
    levels = levels or {}
    entries = len(lines) + len(levels)
    per_row = 3 if max(map(len, [*lines, *levels])) < 13 else 2
    figure, axes = new_axes(4.4, 2.7 + 0.2 * -(-entries // per_row), title)
    handles = []
    for index, curve in enumerate(lines.values()):
        colour, marker = COLOURS[index % len(COLOURS)], "o" if len(curve.x) < 50 else ""
        handles += axes.plot(curve.x, curve.y, color=colour, marker=marker, markersize=3.5)
        if len(curve.low) == 1:
            axes.vlines(curve.x, curve.low, curve.high, color=colour, alpha=0.4, lw=3)
        elif curve.low:
            axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.15, lw=0)
    for index, level in enumerate(levels.values()):
        handles.append(axes.axhline(level, color=QUIET, linestyle=_DASHES[index % len(_DASHES)]))
    if ticks:
        axes.set_xticks(list(ticks), list(ticks.values()))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.set(xlabel=axis_names[0], ylabel=axis_names[1])
    axes.grid(axis="y", color="#e5e8e8")
    # A legend drops a label that begins with an underscore.
    labels = [" " * name.startswith("_") + short(name, 24) for name in (*lines, *levels)]
    figure.legend(handles, labels, loc="outside lower center", ncols=per_row)
    return figure


@picture
def paired_bars(
    title: str, names: Sequence[str], series: Mapping[str, Sequence[float]], *, axis_name: str
) -> Figure:
    figure, axes = new_axes(5.0, 1.3 + 0.24 * len(names), title)
    places = np.arange(len(names))
    for (label, values), shift, colour in zip(
        series.items(), (-0.2, 0.2), (COLOURS[0], QUIET), strict=True
    ):
        axes.barh(places + shift, values, 0.4, color=colour, label=label)
    axes.set_yticks(places, [short(name) for name in names])
    axes.set(xlabel=axis_name, xlim=(0, 100), ylim=(len(names) - 0.4, -0.6), axisbelow=True)
    axes.grid(axis="x", color="#e5e8e8")
    figure.legend(loc="outside lower center", ncols=2)
    return figure
