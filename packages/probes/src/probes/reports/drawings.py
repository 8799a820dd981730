"""Sentences with their trees and attention, and images with their maps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Rectangle
from numpy.typing import NDArray

from probes.corpus import NONE, Sentence
from probes.method.scoring import Floats
from probes.method.targets import height_of
from probes.reports.canvas import INK, QUIET, RIGHT, WRONG, new_axes, picture, short

_CENTRED: Any = {"ha": "center", "va": "center"}
_SENTIMENT = {
    "very negative": ("\u2212\u2212", "#ef8a62"),
    "negative": ("\u2212", "#fddbc7"),
    "neutral": ("0", "#f2f3f4"),
    "positive": ("+", "#d1e5f0"),
    "very positive": ("++", "#67a9cf"),
}


def _places(texts: Sequence[str], least: float) -> tuple[Floats, Floats]:
    """The centre and width of each word's column, in inches."""
    widths = np.array([max(least, 0.14 + 0.078 * len(short(text))) for text in texts])
    return widths.cumsum() - widths / 2, widths


@picture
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
    figure, axes = new_axes(widths.sum() + 0.9, 0.45 * top + 0.45 - bottom)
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


@picture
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
    figure, axes = new_axes(widths.sum() + 0.8, above + below + 0.8)
    for own, base, turn in ((edges, 0.12, 0), (gold or (), -0.3, 180)):
        for edge in own:
            left, right = sorted(columns[list(edge)])
            is_wrong = gold is not None and frozenset(edge) not in truth
            look: Any = {"color": INK if turn else WRONG if is_wrong else RIGHT, "lw": 1.3}
            look["linestyle"] = "--" if is_wrong else "-"
            centre = (left + right) / 2, base
            axes.add_patch(
                Arc(centre, right - left, 2 * rise(edge), angle=turn, theta2=180, **look)
            )
    for column, word, depth in zip(columns, words, depths, strict=True):
        axes.text(column, 0, short(word), **_CENTRED)
        axes.text(column, -0.18, f"{depth:.1f}", size=7.5, color="#566573", **_CENTRED)
    for height, name in ((0.22, "probe"), (-0.18, "depth"), (-0.42, "gold"))[
        : 2 + (gold is not None)
    ]:
        axes.text(-0.1, height, name, size=7.5, color="#566573", ha="right", va="center")
    axes.set(xlim=(-0.6, widths.sum()), ylim=(-below - 0.38, above + 0.22))
    axes.set_axis_off()
    return figure


@picture
def attention_lines(title: str, example: Mapping[str, Any]) -> Figure:
    """From the words on the left to those on the right; the darker, the more attention."""
    words, sources = example["words"], {source for source, _ in example["arcs"]}
    figure, axes = new_axes(4.4, 0.7 + 0.22 * len(words), title)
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


@picture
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
