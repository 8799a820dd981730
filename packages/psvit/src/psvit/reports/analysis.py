"""The results of `probe`, `inspect` and `intervene`, as pages and as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit import media
from psvit._common.pages import AMBER, BLUE, GREEN, GREY, RED, new_chart
from psvit._common.pictures import png
from psvit.analysis.attention import ClipAttention
from psvit.config import PSViTConfig
from psvit.reports.layout import Metrics, Table, cell, chart, column, page, text

_PROBES = {"linear": "Linear", "mlp": "MLP"}
_RANGES = {"test": "in range", "ood": "out of range"}
_STATES = ("objects", "speed", "collisions")
_DISTANCES = {"space": "In space (1 is the farthest patch)", "time": "In time (frames back)"}
_DIRECTIONS = {
    "weights": ("The probe's weights", BLUE),
    "pattern": ("The probe's pattern", GREEN),
    "random": ("A random direction", AMBER),
}
_RANKED_HEADS, _PRINTED_PARTS = 5, 10


def probe_page(metrics: Metrics) -> str:
    splits, kinds = [split for split in _RANGES if split in metrics["clips"]], {}
    for kind in _PROBES:
        charts = {f"MAE by layer, {_RANGES[s]}": _probe_chart(metrics, kind, s) for s in splits}
        kinds[kind] = _probe_table(metrics, kind), charts
    shares = [[name, f"{share:.0%}"] for name, share in metrics["mix_shares"].items()]
    return page("probe", metrics, *_probe_verdict(metrics), kinds=kinds, shares=shares)


def probe_text(metrics: Metrics) -> Iterator[str]:
    return text(metrics, _probe_verdict(metrics)[0], (_probe_table(metrics, k) for k in _PROBES))


def _best_linear(found: Metrics) -> tuple[str, Any]:
    """The best layer, or the registers where they do better on val."""
    layer = found["best_layer"]["linear"]
    places = [(layer, found["layers"][layer]["linear"])]
    if found["registers"]:
        places.append(("the registers", found["registers"]["linear"]))
    return min(places, key=lambda place: place[1]["val"]["mae"])


def _probe_verdict(metrics: Metrics) -> tuple[str, bool]:
    controls, (layer, scores) = metrics["controls"], _best_linear(metrics)
    others = _best_linear(controls["random_weights"])[1], controls["pixels"]["linear"]
    ours, random, pixels, mean = (x["test"]["mae"] for x in (scores, *others, controls["mean"]))
    return (
        f"A linear probe reads {metrics['settings']['parameter']} from {layer} with an error of "
        f"{ours:.2f}, against {random:.2f} from random weights, {pixels:.2f} from raw pixels and "
        f"{mean:.2f} for guessing the mean"
    ), ours < min(random, pixels, mean)


def _probe_table(metrics: Metrics, kind: str) -> Table:
    controls, best = metrics["controls"], metrics["best_layer"][kind]
    layers, random = metrics["layers"].items(), controls["random_weights"]
    rows = {name + " (best on val)" * (name == best): x[kind] for name, x in layers}
    rows["Mix of layers"] = metrics["mix"][kind]
    if metrics["registers"]:
        rows["Registers"] = metrics["registers"][kind]
        rows["Random registers"] = random["registers"][kind]
    rows["Best random layer"] = random["layers"][random["best_layer"][kind]][kind]
    rows |= {"Raw pixels": controls["pixels"][kind], "Guessing the mean": controls["mean"]}
    columns = {"MAE": ("test", "mae"), "R²": ("test", "r2")}
    if "ood" in metrics["clips"]:
        columns |= {"MAE, ood": ("ood", "mae"), "R², ood": ("ood", "r2")}
    cells = [[name, *(cell(x[s].get(n)) for s, n in columns.values())] for name, x in rows.items()]
    return [[f"{_PROBES[kind]} probe of", *columns], *cells]


def _probe_chart(metrics: Metrics, kind: str, split: str) -> bytes:
    axes, controls = new_chart(f"MAE, {_RANGES[split]}"), metrics["controls"]
    curves = [("Trained", metrics, BLUE), ("Random weights", controls["random_weights"], AMBER)]
    for label, found, colour in curves:
        errors = [scores[kind][split]["mae"] for scores in found["layers"].values()]
        axes.plot(list(found["layers"]), errors, "o-", color=colour, label=label)
    levels = [("Raw pixels", controls["pixels"][kind], RED), ("The mean", controls["mean"], GREY)]
    if metrics["registers"]:
        levels.append(("Registers", metrics["registers"][kind], GREEN))
    for label, scores, colour in levels:
        axes.axhline(scores[split]["mae"], color=colour, linestyle="--", label=label)
    axes.set_ylim(bottom=0)
    axes.tick_params("x", labelrotation=90 * (len(metrics["layers"]) > 5))
    return chart(axes)


def inspect_page(metrics: Metrics, clip: ClipAttention) -> str:
    config, times = PSViTConfig(**metrics["model"]), media.shown_steps(len(clip.frames))
    times, is_fields = [time - 1 for time in times], config.output == "linear"

    def over_frames(maps: Tensor) -> tuple[list[str], bytes]:
        picture = media.overlays(clip.frames[times], maps[:, times], is_fields)
        return [f"t={time}" for time in times], png(picture)

    layers = defaultdict(list)  # each picture has its attention, its axis and its columns' labels
    for name, maps in clip.space.items():
        layers[name.rpartition(".")[0]].append((name, "space", *over_frames(maps)))
    for name, maps in clip.time.items():
        picture = png(media.heat_maps(maps[None] / maps[:, -1].amax(dim=1)[:, None, None]))
        labels = [f"head {head}" for head in range(len(maps))]
        layers[name.rpartition(".")[0]].append((name, "time", labels, picture))
    axes = [axis for axis in _DISTANCES if any(head["axis"] == axis for head in metrics["heads"])]
    finest = 0 if config.local_attention and config.local_layers else config.merges
    rankings, positions = _rankings(metrics["heads"]), metrics["positions"].items()
    values = {
        "rankings": rankings,
        "is_one_token": config.grid(finest) == (1, 1) or config.sprites,  # wherever it attends
        "distances": {_DISTANCES[axis]: _distance_chart(metrics["heads"], axis) for axis in axes},
        "clip": clip.name,
        "layers": layers,
        "register_rankings": _rankings(metrics["registers"]),
        "registers": {name: over_frames(maps) for name, maps in clip.registers.items()},
        "positions": {axis: _position_chart(axis, x, config.grid()) for axis, x in positions},
    }
    return page("inspect", metrics, _inspect_headline(rankings), None, **values)


def inspect_text(metrics: Metrics) -> Iterator[str]:
    rankings = _rankings(metrics["heads"])
    return text(metrics, _inspect_headline(rankings), rankings.values())


def _rankings(heads: Sequence[Any]) -> dict[str, Table]:
    """By state, the heads whose correlation passes the shuffles' by most."""
    tables = {}
    for state in _STATES:
        found = [(_label(x), x["follows"][state]) for x in heads if state in x["follows"]]
        found.sort(key=lambda pair: pair[1]["shuffled"] - abs(pair[1]["correlation"]))
        if rows := [[n, cell(x["correlation"], "+.2f"), cell(x["shuffled"])] for n, x in found]:
            tables[state] = [[f"Follows {state}", "Correlation", "Shuffled"], *rows[:_RANKED_HEADS]]
    return tables


def _label(head: Metrics) -> str:
    if "register" in head:
        return f"{head['attention']}, register {head['register']}"
    is_plain = head["attention"].endswith(head["axis"])
    return f"{head['attention']}:{head['head']}" + ("" if is_plain else f" in {head['axis']}")


def _inspect_headline(rankings: dict[str, Table]) -> str:
    if not rankings:
        return "Where each head attends"
    state, table = next(iter(rankings.items()))
    name, ours, control = table[1]
    return (
        f"Head {name} follows {state} best, with a correlation of {ours}, against {control} with "
        "the clips shuffled"
    )


def _distance_chart(heads: Sequence[Any], axis: str) -> bytes:
    rows = defaultdict(list)
    for head in (head for head in heads if head["axis"] == axis):
        rows[head["attention"]].append(head["distance"])
    axes, values = new_chart(_DISTANCES[axis], xlabel="head"), np.array([*rows.values()])
    axes.figure.colorbar(axes.imshow(values, aspect="auto", vmin=0, interpolation="none"))
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9 if len(rows) < 13 else 6)
    axes.set_xticks(range(values.shape[1]))
    if len(rows) < 13 and values.shape[1] < 7:
        for (row, head), value in np.ndenumerate(values):
            ink = "black" if value > 0.6 * values.max() else "white"
            axes.text(head, row, f"{value:.2f}", color=ink, fontsize=9, ha="center", va="center")
    return chart(axes)


def _position_chart(axis: str, cosines: list[list[float]], grid: tuple[int, int]) -> bytes:
    axes, values = new_chart(f"Positions in {axis}"), torch.tensor(cosines)
    if axis == "space":
        tiles = torch.nn.functional.pad(values.view(*grid, *grid), [0, 1, 0, 1], value=torch.nan)
        values = tiles.transpose(1, 2).flatten(2).flatten(0, 1)[:-1, :-1]
        axes.set_axis_off()
    drawn = axes.imshow(values.numpy(), "viridis", vmin=-1, vmax=1, interpolation="none")
    axes.figure.colorbar(drawn)
    return chart(axes)


def intervene_page(metrics: Metrics) -> str:
    values: dict[str, Any] = {"ablations": _ablation_table(metrics)}
    if steering := metrics["steering"]:
        axes = new_chart(f"Steering {steering['parameter']}", xlabel="asked", ylabel="obtained")
        axes.plot(steering["asked"], steering["asked"], "--", color=GREY, label="Full control")
        for direction, curve in steering["directions"].items():
            if curve["obtained"]:
                label, colour = _DIRECTIONS[direction]
                axes.plot(steering["asked"], curve["obtained"], "o-", color=colour, label=label)
        values |= {"slopes": _steering_table(steering), "curves": chart(axes), "cell": cell}
    return page("intervene", metrics, _intervene_headline(metrics), None, **values)


def intervene_text(metrics: Metrics) -> Iterator[str]:
    tables = [_ablation_table(metrics)[: 1 + _PRINTED_PARTS]] if metrics["switched_off"] else []
    tables += [_steering_table(metrics["steering"])] if metrics["steering"] else []
    return text(metrics, _intervene_headline(metrics), tables)


def _intervene_headline(metrics: Metrics) -> str:
    intact, rows, score = metrics["intact"], metrics["switched_off"], metrics["score"]
    worst = f", {intact + rows[0]['change']:.3g} without {rows[0]['part']}," if rows else ""
    return (
        f"The mean {score if score == 'divergence' else score.upper()} is {intact:.3g} intact"
        f"{worst} and {metrics['copy_last']:.3g} for copying the last frame"
    )


def _ablation_table(metrics: Metrics) -> Table:
    parts = metrics["switched_off"]
    changes = column([part["change"] for part in parts], 3, "+")
    errors = column([part["standard_error"] for part in parts], 2)
    rows = zip(parts, changes, errors, strict=True)
    cells = [[part["part"], *both, cell(part["lost"], ".0%")] for part, *both in rows]
    return [["Ablated", "Change", "Std. error", "Lost"], *cells]


def _steering_table(steering: Metrics) -> Table:
    rows = [
        [_DIRECTIONS[name][0], cell(x["slope"]), cell(x["standard_error"]), cell(x["lost"], ".0%")]
        for name, x in steering["directions"].items()
    ]
    return [["Pushed along", "Slope", "Std. error", "Lost"], *rows]
