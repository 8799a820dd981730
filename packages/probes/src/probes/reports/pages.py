"""The sections of each study's page: their text, tables and figures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probes.reports import figures, tables
from probes.reports.figures import Curve, Picture
from probes.reports.tables import Table
from probes.results import MACRO_F1, MODEL, Result, Score, distinct
from probes.studies.attention_heads import DIRECTIONS

BANDS = "Layer 0 is the embeddings. Bands are 95% intervals over the test set."
_PROTOCOLS = {
    "default": "The layer is chosen on dev. Scores are on test, and are means over seeds.",
    "thesis": "The thesis protocol takes the best seed and layer on test, so scores run high.",
}


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    pictures: list[Picture] = field(default_factory=list)
    table: Table | None = None
    folded: bool = False


def probe_sections(result: Result) -> Iterator[Section]:
    targets, metrics = tables.targets(result), {score.metric for score in result.scores}
    steps, settings = max(score.steps or 0 for score in result.scores), result.settings
    kind = "Linear" if settings["probe"] == "linear" else "MLP"
    text = (
        f"{kind} probes, trained for up to {steps:,} steps. {_PROTOCOLS[settings['protocol']]} "
        "The model shows something only where it beats word lookup, which predicts each word's "
        "commonest label in train."
    )
    yield Section("Best layers", text, table=tables.summary(result))
    if len(targets) > 1:
        rows = {target: _by_layer(result, target, "accuracy", MODEL) for target in targets}
        heat_map = _layer_map("heat map", "Test accuracy, %", rows, colouring="by row")
        text = "Each row is shaded on its own scale, and its selected layer is outlined."
        yield Section("Every layer against every level", text, [heat_map])
    pictures = [layer_curves(result, target, "accuracy") for target in targets]
    pictures += [layer_curves(result, targets[0], MACRO_F1)] if len(targets) == 1 else []
    yield Section("Beside the baselines and controls", BANDS, pictures)
    if example := result.details.get("example"):
        text = (
            f"Line {example['line']:,} of the test file. Under each word is what its vector "
            "predicts for each level, with errors outlined. Each node of the gold tree shows its "
            "label, and how many of the predictions about it were right."
        )
        if is_sentiment := settings["format"] == "sentiment":
            text += " Signs run from very negative (\u2212\u2212) to very positive (++)."
        yield Section("One sentence", text, [figures.ancestor_tree("tree", example, is_sentiment)])
    yield from description_length(result)
    if "own loss" in metrics:
        text = (
            "The language-modelling loss in nats a token, and its rise when LEACE erases the "
            "concept at the selected layer, or when as many random directions are erased."
        )
        yield Section("Does the model use it?", text, table=_erasure_table(result, targets))
    yield from breakdowns(result)


def description_length(result: Result) -> Iterator[Section]:
    if result.rows(metric="compression"):
        text = (
            "Compression is how many times shorter than a uniform code train's labels become, when "
            "each block is coded by a probe trained on those before it. Higher means easier to "
            "read out. Majority codes by the labels' frequencies alone."
        )
        coded = distinct(score.target for score in result.rows(metric="compression"))
        pictures = [layer_curves(result, target, "compression") for target in coded]
        table = tables.by_condition(result, ["compression"])
        yield Section("Description length (MDL)", text, pictures, table)


def _erasure_table(result: Result, targets: list[str]) -> Table:
    rows = [["intact", *(f"{result.best(target, 'own loss').value:.3f}" for target in targets)]]
    for condition in ("concept erased", "random erasure"):
        rises = [result.best(target, "own loss rise", condition) for target in targets]
        rows.append([condition, *(f"{s.value:+.3f} ({tables.interval(s, '+')})" for s in rises)])
    return Table(["loss", *targets], rows)


def breakdowns(result: Result) -> Iterator[Section]:
    found, pictures = result.details["breakdowns"], []
    for kind, axis_name in (("position", "word's position"), ("length", "length in words")):
        if not (binned := {target: own[kind] for target, own in found.items() if kind in own}):
            continue
        bins = {row["from"]: row["bin"] for rows in binned.values() for row in rows}
        places = {first: float(place) for place, first in enumerate(sorted(bins))}
        lines = {
            target: Curve([places[r["from"]] for r in rows], [100 * r["accuracy"] for r in rows])
            for target, rows in binned.items()
        }
        ticks, names = {places[first]: bins[first] for first in places}, (axis_name, "accuracy, %")
        pictures.append(figures.curves(f"by {kind}", f"By {kind}", lines, names, ticks=ticks))
    yield Section("Where it is right", "Accuracy at the layer that was chosen on dev.", pictures)
    if len(found) > 1:
        yield Section("Macro F1", table=tables.by_condition(result, [MACRO_F1]), folded=True)
    header = ["class", "in test", "precision, %", "recall, %", "F1, %"]
    scores = "precision", "recall", "f1"
    for target, own in found.items():
        rows = [
            [row["class"], f"{row['count']:,}", *(f"{100 * row[name]:.1f}" for name in scores)]
            for row in own["class"]
        ]
        yield Section(f"By class: {target}", table=Table(header, rows), folded=len(found) > 1)


def tuning_sections(result: Result) -> Iterator[Section]:
    settings, accuracies = result.settings, result.details["dev accuracy"]
    text = f"{settings['steps']:,} steps. Epoch {settings['best_epoch']} was best on dev."
    yield Section("The fine-tuned model on test", text, table=tables.summary(result))
    losses = np.array(result.details["losses"])
    parts = np.array_split(np.arange(len(losses)), min(len(losses), 40))
    loss = Curve([int(part[-1]) + 1 for part in parts], [losses[part].mean() for part in parts])
    dev = Curve(range(1, len(accuracies) + 1), [100 * value for value in accuracies])
    pictures = [
        figures.curves("loss", "Loss", {"train": loss}, ("step", "cross-entropy")),
        figures.curves("dev", "Accuracy", {"dev": dev}, ("epoch", "accuracy, %")),
    ]
    yield Section("Training", pictures=pictures)


def structure_sections(result: Result) -> Iterator[Section]:
    steps = max(score.steps or 0 for score in result.scores)
    yield Section(
        "Best layers",
        f"Probes of {result.best('distance').variant}, trained for up to {steps:,} steps. The "
        "layer is chosen on dev, and scores are on test. UUAS is the share of gold edges that the "
        "probe's spanning tree finds. The chain hangs each word from the one before.",
        table=tables.summary(result),
    )
    pairs = _model_metrics(result)
    pictures = [layer_curves(result, *pair) for pair in pairs]
    yield Section("By layer", BANDS, pictures)
    if len(distinct(score.variant for score in result.rows(condition=MODEL))) > 1:
        pictures = [_rank_curve(result, *pair) for pair in pairs]
        yield Section("By rank", "How many dimensions the tree needs, at the best layer.", pictures)
    if not (example := result.details.get("example")):
        return
    tree = figures.arcs("tree", *(example[key] for key in ("words", "edges", "depths", "gold")))
    text = f"Line {example['line']:,} of the test file. A dashed edge is not in the gold tree."
    yield Section("One sentence", text, [tree])


def _rank_curve(result: Result, target: str, metric: str) -> Picture:
    layer = result.best(target, metric).layer
    scores = result.rows(target=target, metric=metric, condition=MODEL, layer=layer)
    ranked = dict(sorted((int(score.variant.split()[1]), score) for score in scores))
    ticks = {math.log2(rank): str(rank) for rank in ranked}
    lines = {f"layer {layer}": curve(list(ranked.values()), list(ticks))}
    levels = {"chain": result.best(target, metric, "chain").value * tables.scale(metric)}
    name, axis_names = f"{target} {metric} by rank", ("rank", tables.unit(metric))
    return figures.curves(name, target, lines, axis_names, levels=levels, ticks=ticks)


def head_sections(result: Result) -> Iterator[Section]:
    found = result.details["relations"]
    series = {
        label: [100 * result.best(relation, "accuracy", condition).value for relation in found]
        for label, condition in (("best head", MODEL), ("best fixed offset", "offset"))
    }
    bars = figures.paired_bars("relations", "", list(found), series, axis_name="test accuracy, %")
    text = (
        "A head is right when the word it attends to most is the other end of the arc. The "
        "baseline always picks the word at a fixed offset, which is in brackets. Head and "
        "offset are chosen on dev. Head 8-11 is the 11th of layer 8, both counted from 1."
    )
    if result.settings["causal"]:
        text += " Hidden arcs point ahead, where the causal mask lets no head look."
    yield Section("The best head for each relation", text, [bars], tables.summary(result))
    lines, maps = [], []
    for example in result.details["examples"]:
        relation = example["relation"]
        layer, head, direction = (found[relation][key] for key in ("layer", "head", "direction"))
        title = f"{relation}: head {layer}-{head}, {direction}"
        lines.append(figures.attention_lines(f"attention {relation}", title, example))
        values = 100 * result.arrays[f"{relation} by head"][DIRECTIONS.index(direction)]
        rows, columns = ([str(n + 1) for n in range(count)] for count in values.shape)
        grid = figures.Cells(values, rows, columns, [(layer - 1, head - 1)])
        name, title = f"heads {relation}", f"{relation}, {direction}"
        maps.append(figures.heat_map(name, title, grid, ("head", "layer"), digits=0))
    if lines:
        text = (
            "The heads that beat their offset by most. A line's darkness is its share of a left "
            "word's attention to words. Orange words are the relation's two ends."
        )
        yield Section("What they attend to", text, lines)
        yield Section("Every head", "Test accuracy, %. The head chosen on dev is outlined.", maps)


def vision_sections(result: Result) -> Iterator[Section]:
    if result.scores:
        text = (
            "Soft nearest neighbours of the class token, from this many labelled images a class. "
            "Nothing is trained. The spread is over five draws of those images, and pixels is the "
            "same classifier on raw pixels."
        )
        pictures = [layer_curves(result, *pair) for pair in _model_metrics(result)]
        yield Section("Few-shot accuracy", text, pictures, tables.summary(result))
    arrays = (result.arrays[name] for name in ("images", "maps", "masks"))
    shown = zip(result.details["shown"], *arrays, strict=True)
    text = (
        "Attention from the class token to the patches. Under each map are the fewest patches that "
        f"hold {result.settings['mass']:.0%} of it."
    )
    pictures = [figures.head_maps(f"maps {number}", *own) for number, own in enumerate(shown, 1)]
    yield Section(f"Attention maps of layer {result.settings['layer']}", text, pictures)


def comparison_sections(result: Result) -> Iterator[Section]:
    first, *later = result.settings["runs"]
    yield Section(
        "At the selected layers",
        f"First: {first}. Later: {', '.join(later)}. Both are scored on the same resamples of test "
        "sentences. A star marks an interval without 0; none is corrected for the number of rows.",
        table=tables.summary(result),
    )
    layered = [score for score in result.scores if score.layer is not None]
    pictures = []
    for name, metric in distinct((score.condition, score.metric) for score in layered):
        rows = {
            target: _by_layer(result, target, metric, name) for target in tables.targets(result)
        }
        title = f"Change in {tables.unit(metric)}: {name}"
        rows = {target: scores for target, scores in rows.items() if scores}
        pictures.append(_layer_map(f"change {metric} {name}", title, rows, colouring="signed"))
    if not pictures:
        return
    yield Section("Layer by layer", "The later run minus the first.", pictures)
    pictures = []
    for target, metric in distinct((score.target, score.metric) for score in layered):
        rows = {name: _by_layer(result, target, metric, name) for name in later}
        lines = {name: curve(own, [s.layer or 0 for s in own]) for name, own in rows.items() if own}
        names, levels = ("layer", f"change in {tables.unit(metric)}"), {"no change": 0.0}
        name = f"{target} {metric} change"
        pictures.append(figures.curves(name, target, lines, names, levels=levels))
    yield Section("With paired intervals", BANDS, pictures, folded=len(pictures) > 8)


def sweep_sections(results: Sequence[Result], steps: Sequence[int | None]) -> Iterator[Section]:
    yield Section("Best layers", table=tables.across_models(results))
    pairs = zip(results, steps, strict=True)
    named = {result.model if step is None else f"{step:,}": result for result, step in pairs}
    axis_name, pictures = "model" if steps[0] is None else "step", []
    for target in tables.targets(results[0]):
        metric = results[0].best(target).metric
        rows = {name: _by_layer(result, target, metric, MODEL) for name, result in named.items()}
        pictures.append(_layer_map(target, f"{target}: {tables.unit(metric)}", rows, axis_name))
    yield Section(f"{axis_name.title()} against layer", "Selected layers are outlined.", pictures)


def curve(scores: Sequence[Score], x: Sequence[float]) -> Curve:
    factor = tables.scale(scores[0].metric)
    low = [s.low * factor for s in scores if s.low is not None]
    high = [s.high * factor for s in scores if s.high is not None]
    bounds = (low, high) if len(low) == len(scores) else ((), ())
    return Curve(x, [score.value * factor for score in scores], *bounds)


def _by_layer(result: Result, target: str, metric: str, condition: str) -> list[Score]:
    """Without the lower ranks, which are tried at one layer only."""
    scores = result.rows(target=target, metric=metric, condition=condition)
    if result.command == "structure":
        tops = {score.variant for score in scores if score.selected}
        scores = [score for score in scores if score.variant in tops]
    return [score for score in scores if score.layer is not None]


def layer_curves(result: Result, target: str, metric: str) -> Picture:
    """The model beside its controls. Those without layers are flat."""
    lines, levels = {}, {}
    for condition in distinct(s.condition for s in result.rows(target=target, metric=metric)):
        scores = _by_layer(result, target, metric, condition)
        if scores and condition != "static vectors":
            lines[condition] = curve(scores, [score.layer or 0 for score in scores])
        else:
            levels[condition] = result.best(target, metric, condition).value * tables.scale(metric)
    name = f"{target} {metric} by layer"
    return figures.curves(name, target, lines, ("layer", tables.unit(metric)), levels=levels)


def _layer_map(
    name: str, title: str, rows: dict[str, list[Score]], axis_name: str = "", **look: Any
) -> Picture:
    """A heat map with a column for each layer, and the selected scores outlined."""
    layers = sorted({score.layer or 0 for scores in rows.values() for score in scores})
    values, marked = np.full((len(rows), len(layers)), np.nan), []
    for row, scores in enumerate(rows.values()):
        for score in scores:
            place = row, layers.index(score.layer or 0)
            values[place] = score.value * tables.scale(score.metric)
            marked += [place] * score.selected
            look["digits"] = 2 if tables.scale(score.metric) == 1 else 1
    cells = figures.Cells(values, list(rows), list(map(str, layers)), marked)
    return figures.heat_map(name, title, cells, ("layer", axis_name), **look)


def _model_metrics(result: Result) -> list[tuple[str, str]]:
    return distinct((score.target, score.metric) for score in result.rows(condition=MODEL))
