"""The pages of `structure`, `heads`, `vision`, `compare` and sweeps."""

import math
from collections.abc import Iterator, Sequence

from probes.method.attention import DIRECTIONS
from probes.reports import charts, drawings, tables
from probes.reports.canvas import short
from probes.reports.layer_views import by_layer, curve, layer_curves, layer_map, model_metrics
from probes.reports.parts import Picture, Section
from probes.results import MODEL, Result, distinct


def structure_sections(result: Result) -> Iterator[Section]:
    steps = max(score.steps or 0 for score in result.scores)
    yield Section(
        "Best layers",
        f"Probes of {result.best('distance').variant}, trained for up to {steps:,} steps. The "
        "layer is chosen on dev, and scores are on test. UUAS is the share of gold edges that the "
        "probe's spanning tree finds. The chain hangs each word from the one before.",
        table=tables.summary(result),
    )
    pairs = model_metrics(result)
    pictures = [layer_curves(result, *pair) for pair in pairs]
    yield Section("By layer", "Bands are 95% intervals over test sentences.", pictures)
    if len(distinct(score.variant for score in result.rows(condition=MODEL))) > 1:
        pictures = [_rank_curve(result, *pair) for pair in pairs]
        yield Section("By rank", "How many dimensions the tree needs, at the best layer.", pictures)
    if not (example := result.details.get("example")):
        return
    tree = drawings.arcs("tree", *(example[key] for key in ("words", "edges", "depths", "gold")))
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
    return charts.curves(name, target, lines, axis_names=axis_names, levels=levels, ticks=ticks)


def head_sections(result: Result) -> Iterator[Section]:
    found = result.details["relations"]
    series = {
        label: [100 * result.best(relation, "accuracy", condition).value for relation in found]
        for label, condition in (("best head", MODEL), ("best fixed offset", "offset"))
    }
    bars = charts.paired_bars("relations", "", list(found), series, axis_name="test accuracy, %")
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
        lines.append(drawings.attention_lines(f"attention {relation}", title, example))
        values = 100 * result.arrays[f"{relation} by head"][DIRECTIONS.index(direction)]
        maps.append(
            charts.heat_map(
                f"heads {relation}",
                f"{relation}, {direction}",
                values,
                *([str(n + 1) for n in range(count)] for count in values.shape),
                axis_names=("head", "layer"),
                marked=[(layer - 1, head - 1)],
                digits=0,
            )
        )
    if lines:
        text = (
            "The heads that beat their offset by most. A line's darkness is its share of a left "
            "word's attention to words. Orange words are the relation's two ends."
        )
        yield Section("What they attend to", text, lines)
        yield Section("Every head", "Test accuracy, %. The head chosen on dev is outlined.", maps)


def vision_sections(result: Result) -> Iterator[Section]:
    if result.scores:
        yield Section(
            "Few-label accuracy",
            "Soft nearest neighbours of the class token, from this many labelled images a class. "
            "Nothing is trained. The spread is over five draws of those images, and pixels is the "
            "same classifier on raw pixels.",
            [layer_curves(result, *pair) for pair in model_metrics(result)],
            tables.summary(result),
        )
    shown = zip(
        result.details["shown"],
        *(result.arrays[k] for k in ("images", "maps", "masks")),
        strict=True,
    )
    yield Section(
        f"Where the heads of layer {result.settings['layer']} look",
        "Attention from the class token to the patches. Under each map are the fewest patches that "
        f"hold {result.settings['mass']:.0%} of it.",
        [drawings.head_maps(f"maps {number}", *own) for number, own in enumerate(shown, 1)],
    )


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
        rows = {target: by_layer(result, target, metric, name) for target in tables.targets(result)}
        title = f"Change in {tables.unit(metric)}: {short(name)}"
        rows = {target: scores for target, scores in rows.items() if scores}
        pictures.append(layer_map(f"change {metric} {name}", title, rows, colouring="signed"))
    if not pictures:
        return
    yield Section("Layer by layer", "The later run minus the first.", pictures)
    pictures = []
    for target, metric in distinct((score.target, score.metric) for score in layered):
        rows = {name: by_layer(result, target, metric, name) for name in later}
        lines = {name: curve(own, [s.layer or 0 for s in own]) for name, own in rows.items() if own}
        names, levels = ("layer", f"change in {tables.unit(metric)}"), {"no change": 0.0}
        name = f"{target} {metric} change"
        pictures.append(charts.curves(name, target, lines, axis_names=names, levels=levels))
    yield Section(
        "With paired intervals", "Bands are 95% intervals.", pictures, folded=len(pictures) > 8
    )


def sweep_sections(results: Sequence[Result], steps: Sequence[int | None]) -> Iterator[Section]:
    yield Section("Best layers", table=tables.across_models(results))
    names = [
        result.model if step is None else f"{step:,}"
        for result, step in zip(results, steps, strict=True)
    ]
    axis_name, pictures = "model" if steps[0] is None else "step", []
    for target in tables.targets(results[0]):
        metric = results[0].best(target).metric
        rows = {
            n: by_layer(result, target, metric, MODEL)
            for n, result in zip(names, results, strict=True)
        }
        pictures.append(layer_map(target, f"{target}: {tables.unit(metric)}", rows, axis_name))
    yield Section(f"{axis_name.title()} against layer", "Selected layers are outlined.", pictures)
