"""The heads' rankings and their attention, as a page and as text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit._common.pages import new_chart
from psvit.model.config import PSViTConfig
from psvit.reports import pictures
from psvit.reports.page import Section, Strip, as_text, rendered, with_legend
from psvit.reports.tables import Table, cell

_STATES = ("objects", "speed", "collisions")
_RANKED = 5
_DISTANCES = {"space": "In space (1 is the farthest patch)", "time": "In time (frames back)"}


@dataclass(frozen=True)
class Shown:
    """One clip, and what each attention does on it."""

    name: str
    frames: Tensor
    space: dict[str, Tensor] = field(default_factory=dict)  # (heads, T, rows, columns)
    time: dict[str, Tensor] = field(default_factory=dict)  # (heads, T, T), at the objects
    registers: dict[str, Tensor] = field(default_factory=dict)  # as in space


def page(metrics: Mapping[str, Any], shown: Shown) -> str:
    is_fields = metrics["model"]["output"] == "linear"
    sections = [
        _rankings(metrics),
        Section(
            "How far heads look",
            "The mean distance from a patch to what it attends to.",
            charts={
                title: _distances(metrics["heads"], axis)
                for axis, title in _DISTANCES.items()
                if any(head["axis"] == axis for head in metrics["heads"])
            },
        ),
        Section(
            f"Attention on {shown.name}",
            "Orange runs from each head's weakest weight to its strongest.",
            folds=_head_strips(shown, is_fields),
        ),
        _registers(metrics, shown, is_fields),
        _positions(metrics),
    ]
    scope = f"{metrics['clips']:,} clips of {metrics['frames']} frames"
    verdict = None, _headline(metrics)
    return rendered(
        "analysis.html", metrics=metrics, verdict=verdict, scope=scope, sections=sections
    )


def text(metrics: Mapping[str, Any]) -> Iterator[str]:
    return as_text(metrics, _headline(metrics), _rankings(metrics).tables)


def _ranked(heads: Sequence[Any], state: str) -> list[tuple[str, float, float]]:
    """By how far the correlation's size passes the shuffles'."""
    rows = [
        (_label(head), head["follows"][state]["correlation"], head["follows"][state]["shuffled"])
        for head in heads
        if state in head["follows"]
    ]
    return sorted(rows, key=lambda row: row[2] - abs(row[1]))


def _label(head: Mapping[str, Any]) -> str:
    if "register" in head:
        return f"{head['attention']}, register {head['register']}"
    is_plain = head["attention"].endswith(head["axis"])
    return f"{head['attention']}:{head['head']}" + ("" if is_plain else f" in {head['axis']}")


def _table(title: str, rows: Sequence[tuple[str, float, float]]) -> Table:
    best = [[name, cell(ours, "+.2f"), cell(control)] for name, ours, control in rows[:_RANKED]]
    return [[title, "Correlation", "Shuffled"], *best]


def _headline(metrics: Mapping[str, Any]) -> str:
    for state in _STATES:
        if ranked := _ranked(metrics["heads"], state):
            name, ours, control = ranked[0]
            return (
                f"Head {name} follows {state} best, with a correlation of {ours:+.2f}, against "
                f"{control:.2f} with the clips shuffled"
            )
    return "Where each head attends"


def _rankings(metrics: Mapping[str, Any]) -> Section:
    found = {state: rows for state in _STATES if (rows := _ranked(metrics["heads"], state))}
    text = (
        "In space a head's signal is the attention that a patch gets, and in time how far back it "
        "looks. That is set against the objects' places; taken at the objects, it is set against "
        "their speed and collisions. Shuffled is the strongest correlation with other clips, and "
        "heads are ranked by how far they pass it."
    )
    missing = [state for state in _STATES if state not in found]
    if _is_one_token(metrics["model"]):
        text += " This model attends only where a frame is one token, so no head follows places."
        missing.remove("objects")
    if missing:
        text += f" These clips give nothing to rank by {' or '.join(missing)}."
    tables = [_table(f"Follows {state}", rows) for state, rows in found.items()]
    return Section("What heads follow", text, tables)


def _is_one_token(model: Mapping[str, Any]) -> bool:
    """Wherever the model attends."""
    config = PSViTConfig(**model)
    attends_locally = config.local_attention and config.local_layers
    return config.grid(0 if attends_locally else config.merges) == (1, 1)


def _distances(heads: Sequence[Any], axis: str) -> bytes:
    rows = defaultdict(list)
    for head in heads:
        if head["axis"] == axis:
            rows[head["attention"]].append(head["distance"])
    axes, values = new_chart(_DISTANCES[axis], xlabel="head"), np.array([*rows.values()])
    axes.figure.colorbar(axes.imshow(values, aspect="auto", vmin=0, interpolation="none"))
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9 if len(rows) < 13 else 6)
    axes.set_xticks(range(values.shape[1]))
    if len(rows) < 13 and values.shape[1] < 7:
        for (row, head), value in np.ndenumerate(values):
            ink = "black" if value > 0.6 * values.max() else "white"
            axes.text(head, row, f"{value:.2f}", color=ink, fontsize=9, ha="center", va="center")
    return with_legend(axes)


def _over_frames(caption: str, maps: Tensor, frames: Tensor, is_fields: bool) -> Strip:
    times = [step - 1 for step in pictures.shown_steps(len(frames))]
    picture = pictures.overlays(frames[times], maps[:, times], is_fields)
    return Strip(caption, [f"t={time}" for time in times], pictures.png(picture))


def _head_strips(shown: Shown, is_fields: bool) -> dict[str, list[Strip]]:
    folds = defaultdict(list)
    for name, maps in shown.space.items():
        caption = f"{name}: the attention that each patch gets. A row for each head, from 0."
        folds[name.rpartition(".")[0]].append(_over_frames(caption, maps, shown.frames, is_fields))
    for name, maps in shown.time.items():
        caption = f"{name}, at the objects: each frame (down) attends to earlier ones (across)."
        picture = pictures.heat_maps(maps[None] / maps[:, -1].amax(dim=1)[:, None, None])
        strip = Strip(caption, [f"head {head}" for head in range(len(maps))], pictures.png(picture))
        folds[name.rpartition(".")[0]].append(strip)
    return folds


def _registers(metrics: Mapping[str, Any], shown: Shown, is_fields: bool) -> Section:
    if not metrics["model"]["registers"]:
        return Section("Registers", "This model has none.")
    if not shown.registers:
        return Section("Registers", "In this layout and order, no register attends to a patch.")
    ranked, caption = _ranked(metrics["registers"], "objects"), "A row for each register, from 0."
    return Section(
        "Registers",
        "The patches that each register attends to, over all heads.",
        [_table("Follows objects", ranked)] if ranked else [],
        folds={
            name: [_over_frames(caption, maps, shown.frames, is_fields)]
            for name, maps in shown.registers.items()
        },
    )


def _positions(metrics: Mapping[str, Any]) -> Section:
    if not metrics["positions"]:
        return Section("Learned positions", "This model has none.")
    model, charts = metrics["model"], {}
    rows, columns = (side // model["patch_size"] for side in model["image_size"])
    for axis, cosines in metrics["positions"].items():
        axes, values = new_chart(f"Positions in {axis}"), torch.tensor(cosines)
        if axis == "space":
            tiles = values.view(rows, columns, rows, columns)
            tiles = torch.nn.functional.pad(tiles, [0, 1, 0, 1], value=torch.nan)
            values = tiles.transpose(1, 2).flatten(2).flatten(0, 1)[:-1, :-1]
            axes.set_axis_off()
        drawn = axes.imshow(values.numpy(), "viridis", vmin=-1, vmax=1, interpolation="none")
        axes.figure.colorbar(drawn)
        charts[f"Similarity of positions in {axis}"] = with_legend(axes)
    text = "Cosine similarity. In space each patch has a tile, with its likeness to every patch."
    return Section("Learned positions", text, charts=charts)
