"""Every figure, as SVG in one style. None of matplotlib's global state is changed."""

import functools
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from probes.corpus import NONE, Sentence
from probes.methods.labels import height_of
from probes.metrics import Floats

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
_DASHES = (":", "--", "-.", "-")
_CENTRED: Any = {"ha": "center", "va": "center"}
_SENTIMENT = {
    "very negative": ("\u2212\u2212", "#ef8a62"),
    "negative": ("\u2212", "#fddbc7"),
    "neutral": ("0", "#f2f3f4"),
    "positive": ("+", "#d1e5f0"),
    "very positive": ("++", "#67a9cf"),
}


@dataclass(frozen=True)
class Picture:
    name: str  # of its file, and its alternative text
    svg: bytes
    inches: float  # wide


@dataclass(frozen=True)
class Curve:
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()


class Cells(NamedTuple):
    values: Floats
    rows: Sequence[str]
    columns: Sequence[str]
    marked: Sequence[tuple[int, int]]


def _picture(draw: Callable[P, Figure]) -> Callable[Concatenate[str, P], Picture]:
    """Turn a function that draws a figure into one that takes a name first and gives SVG."""

    @functools.wraps(draw)
    def drawn(name: str, /, *args: P.args, **kwargs: P.kwargs) -> Picture:
        text = io.StringIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the viewer has fonts
            figure = draw(*args, **kwargs)
            figure.savefig(text, format="svg", metadata={"Date": None})
        svg = _NOT_XML.sub("\ufffd", text.getvalue())
        return Picture(name, svg.encode(), figure.get_figwidth())

    return drawn


def _new_axes(width: float, height: float, title: str = "") -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", wrap=True)
    return figure, axes


def short(text: str, most: int = 28) -> str:
    """For a word in a drawing. A name is never cut, but `wrapped`."""
    return text if len(text) <= most else "…" + text[1 - most :]


def wrapped(name: str, width: int) -> list[str]:
    """In lines, which end at a slash, a hyphen or a space where they can."""
    lines = [""]
    for piece in re.findall(rf"[^-/ ]{{0,{width - 1}}}.", name, re.DOTALL):
        lines += [""] * (len(lines[-1]) + len(piece) > width)
        lines[-1] += piece
    return lines


@_picture
def heat_map(
    title: str, cells: Cells, axis_names: tuple[str, str], colouring: str = "whole", digits: int = 1
) -> Figure:
    """`colouring` is whole, by row (each on its own scale), or signed (about zero)."""
    values, rows, columns, marked = cells
    cell = 0.3 if digits == 0 else 0.5
    names = [wrapped(row, 44) for row in rows]
    margin = 0.6 + 0.075 * max(len(line) for name in names for line in name)
    height = max(min(cell, 0.36), 0.16 * max(map(len, names)))
    heads = [wrapped(column, 24) for column in columns]
    longest = max(len(line) for head in heads for line in head)
    is_slanted = 0.075 * longest > max(cell, (4.4 - margin) / len(columns))
    below = 1.0 + 0.06 * longest * is_slanted + 0.16 * (len(title) > 50)
    size = max(4.4, margin + cell * len(columns)), below + height * len(rows)
    figure, axes = _new_axes(*size, title)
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
    axes.set_xticks(np.arange(len(columns)) + 0.5, ["\n".join(head) for head in heads])
    if is_slanted:
        for label in axes.get_xticklabels():
            label.set(rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(np.arange(len(rows)) + 0.5, ["\n".join(name) for name in names])
    axes.set(xlabel=axis_names[0], ylabel=axis_names[1], ylim=(len(rows), 0))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return figure


@_picture
def curves(
    title: str,
    lines: Mapping[str, Curve],
    axis_names: tuple[str, str],
    levels: Mapping[str, float] | None = None,
    ticks: Mapping[float, str] | None = None,
) -> Figure:
    """`levels` are baselines, drawn flat. A curve's interval is shaded."""
    levels = levels or {}
    names = [wrapped(name, 50) for name in (*lines, *levels)]
    longest = max(len(line) for name in names for line in name)
    per_row = 3 if longest < 13 else 2 if longest < 25 else 1
    figure, axes = _new_axes(4.4, 2.7 + 0.2 * -(-sum(map(len, names)) // per_row), title)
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
    labels = [" " * name[0].startswith("_") + "\n".join(name) for name in names]
    figure.legend(handles, labels, loc="outside lower center", ncols=per_row)
    return figure


@_picture
def paired_bars(
    title: str, names: Sequence[str], series: Mapping[str, Sequence[float]], *, axis_name: str
) -> Figure:
    figure, axes = _new_axes(5.0, 1.3 + 0.24 * len(names), title)
    places = np.arange(len(names))
    for label, shift, colour in zip(series, (-0.2, 0.2), (COLOURS[0], QUIET), strict=True):
        axes.barh(places + shift, series[label], 0.4, color=colour, label=label)
    axes.set_yticks(places, [short(name) for name in names])
    axes.set(xlabel=axis_name, xlim=(0, 100), ylim=(len(names) - 0.4, -0.6), axisbelow=True)
    axes.grid(axis="x", color="#e5e8e8")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _places(texts: Sequence[str], least: float) -> tuple[Floats, Floats]:
    """The centre and width of each word's column, in inches."""
    widths = np.array([max(least, 0.14 + 0.078 * len(short(text))) for text in texts])
    return widths.cumsum() - widths / 2, widths


@_picture
def ancestor_tree(example: Mapping[str, Any], is_sentiment: bool) -> Figure:
    """The gold tree, with the share of right guesses at each node, above each word's guesses."""
    words, parents, levels = example["words"], example["parents"], list(example["gold"])
    looks = (_SENTIMENT if is_sentiment else {}) | {NONE: ("none", "white")}

    def look(label: str) -> tuple[str, str]:
        return looks.get(label, (short(label, 10), "#f2f3f4"))

    tree = Sentence(0, words, "", (), parents)
    chains = [tree.chain(word) for word in range(len(words))]
    longest = max(len(look(one)[0]) for own in example["predicted"].values() for one in own)
    columns, widths = _places(words, max(0.55, 0.15 + 0.075 * longest))
    top = max(map(len, chains))
    depth = {node: len(chain) - step for chain in chains for step, node in enumerate(chain)}
    x = dict(enumerate(columns))
    for node in sorted(range(len(words), len(parents)), key=lambda node: -depth[node]):
        x[node] = np.mean([x[child] for child, parent in enumerate(parents) if parent == node])
    y = {node: 0.45 * (top - depth[node] + 1) for node in depth}
    guesses: dict[int, Counter[bool]] = {node: Counter() for node in depth}
    bottom = -0.2 - 0.3 * len(levels)
    figure, axes = _new_axes(widths.sum() + 0.9, 0.45 * top + 0.45 - bottom)
    for row, level in enumerate(levels):
        middle = -0.35 - 0.3 * row
        axes.text(-0.08, middle, level, ha="right", va="center")
        pairs = zip(example["gold"][level], example["predicted"][level], strict=True)
        for word, (gold, guess) in enumerate(pairs):
            if gold is None:
                continue
            text, colour = look(guess)
            corner = columns[word] - widths[word] / 2 + 0.03, middle - 0.12
            edge: Any = {"ec": "#d5d8dc", "lw": 0.6} if guess == gold else {"ec": WRONG, "lw": 1.6}
            axes.add_patch(Rectangle(corner, widths[word] - 0.06, 0.24, fc=colour, **edge))
            axes.text(columns[word], middle, text, size=8, **_CENTRED)
            if height_of(level) < len(chains[word]):
                guesses[chains[word][height_of(level)]][guess == gold] += 1
    for node, parent in enumerate(parents):
        if parent >= 0:
            axes.plot([x[node], x[parent]], [y[node], y[parent]], color=QUIET, lw=1)
        text, colour = look(example["labels"][node])
        if total := guesses[node].total():
            text += f"\n{guesses[node][True]}/{total}"
        box = {"boxstyle": "round,pad=0.2", "fc": colour, "ec": QUIET, "lw": 0.6}
        axes.text(x[node], y[node], text, size=7.5, bbox=box, linespacing=1.0, **_CENTRED)
    for word, text in enumerate(words):
        axes.plot([x[word]] * 2, [0.12, y[word]], color=QUIET, lw=0.8, linestyle=":")
        axes.text(x[word], 0, short(text), **_CENTRED)
    axes.set(xlim=(-0.75, widths.sum()), ylim=(bottom, 0.45 * top + 0.22))
    axes.set_axis_off()
    return figure


@_picture
def arcs(
    words: Sequence[str],
    edges: Sequence[Sequence[int]],
    depths: Sequence[float],
    gold: Sequence[Sequence[int]] | None = None,
) -> Figure:
    """The probe's edges above the words, and the treebank's, if known, below."""
    columns, widths = _places(words, 0.45)
    truth = {frozenset(edge) for edge in gold or ()}

    def rise(edge: Sequence[int]) -> float:
        return float(0.36 * abs(columns[edge[0]] - columns[edge[1]]) ** 0.65)

    above, below = (max(map(rise, own or ()), default=0.1) for own in (edges, gold))
    figure, axes = _new_axes(widths.sum() + 0.8, above + below + 0.8)
    for own, base, turn in ((edges, 0.12, 0), (gold or (), -0.3, 180)):
        for edge in own:
            left, right = sorted(columns[list(edge)])
            is_wrong = gold is not None and frozenset(edge) not in truth
            look: Any = {"color": INK if turn else WRONG if is_wrong else RIGHT, "lw": 1.3}
            look["linestyle"] = "--" if is_wrong else "-"
            centre, size = ((left + right) / 2, base), (right - left, 2 * rise(edge))
            axes.add_patch(Arc(centre, *size, angle=turn, theta2=180, **look))
    for column, word, depth in zip(columns, words, depths, strict=True):
        axes.text(column, 0, short(word), **_CENTRED)
        axes.text(column, -0.18, f"{depth:.1f}", size=7.5, color="#566573", **_CENTRED)
    captions = {"probe": 0.22, "depth": -0.18} | ({} if gold is None else {"gold": -0.42})
    for name, height in captions.items():
        axes.text(-0.1, height, name, size=7.5, color="#566573", ha="right", va="center")
    axes.set(xlim=(-0.6, widths.sum()), ylim=(-below - 0.38, above + 0.22))
    axes.set_axis_off()
    return figure


@_picture
def attention_lines(title: str, example: Mapping[str, Any]) -> Figure:
    """From the words on the left to those on the right; the darker, the more attention."""
    words, sources = example["words"], {source for source, _ in example["arcs"]}
    figure, axes = _new_axes(4.4, 0.7 + 0.22 * len(words), title)
    weights = np.array(example["attention"])
    weights /= weights.sum(1, keepdims=True).clip(min=1e-3)  # without special tokens' share
    for (source, target), weight in np.ndenumerate(weights):
        if weight > 0.05:
            colour, order = (WRONG, 3) if source in sources else (RIGHT, 2)
            opacity = min(1, weight) * (1 if source in sources else 0.5)
            axes.plot([0, 1], [source, target], color=colour, alpha=opacity, zorder=order, lw=1.6)
    targets = {target for _, target in example["arcs"]}
    for place, word in enumerate(words):
        for side, marked, align in ((-0.04, sources, "right"), (1.04, targets, "left")):
            look: Any = {"color": WRONG, "weight": "bold"} if place in marked else {"color": INK}
            axes.text(side, place, short(word, 16), ha=align, va="center", **look)
    axes.set(xlim=(-0.8, 1.8), ylim=(len(words) - 0.5, -0.7))
    axes.set_axis_off()
    return figure


@_picture
def head_maps(
    title: str, image: NDArray[np.uint8], maps: Floats, masks: NDArray[np.bool_]
) -> Figure:
    """Six heads to a band: their maps, and below those the image where each mask keeps it."""
    per_band = min(6, len(maps))
    bands = -(-len(maps) // per_band)
    figure = Figure((1.15 * (per_band + 1), 2.45 * bands + 0.2), layout="constrained")
    cells = figure.subplots(2 * bands, per_band + 1, squeeze=False)
    figure.suptitle(short(title, 70), x=0.01, ha="left", size=10)
    for axes in cells.flat:
        axes.set_axis_off()
    cells[0, 0].imshow(image)
    cells[0, 0].set_title("image", size=8)
    cells[1, 0].imshow(maps.mean(0), cmap="magma", interpolation="none")
    cells[1, 0].set_title("mean of heads", size=8)
    for head, (weights, mask) in enumerate(zip(maps, masks, strict=True)):
        row, column = 2 * (head // per_band), 1 + head % per_band
        cells[row, column].imshow(weights, cmap="magma", interpolation="none")
        cells[row, column].set_title(f"head {head + 1}", size=8)
        kept = np.kron(mask, np.ones((len(image) // len(mask),) * 2))[..., None]
        cells[row + 1, column].imshow((image * (0.2 + 0.8 * kept)).astype(np.uint8))
    return figure
