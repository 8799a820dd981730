"""The pages of `ancestors`, `classify` and `finetune`."""

from collections.abc import Iterator

import numpy as np

from probes.reports import charts, drawings, tables
from probes.reports.charts import Curve
from probes.reports.layer_views import by_layer, layer_curves, layer_map
from probes.reports.parts import Picture, Section, Table
from probes.results import MACRO_F1, MODEL, Result

_PROTOCOLS = {
    "default": "The layer is chosen on dev. Scores are on test, and are means over seeds.",
    "thesis": "The thesis protocol takes the best seed and layer on test, so scores run high.",
}


def probe_sections(result: Result) -> Iterator[Section]:
    targets, metrics = tables.targets(result), {score.metric for score in result.scores}
    steps = max(score.steps or 0 for score in result.scores)
    kind = "Linear" if result.settings["probe"] == "linear" else "One-hidden-layer"
    yield Section(
        "Best layers",
        f"{kind} probes, trained for up to {steps:,} steps. "
        f"{_PROTOCOLS[result.settings['protocol']]} "
        "A model shows something only where it beats word lookup, which uses no model.",
        table=tables.summary(result),
    )
    if len(targets) > 1:
        rows = {target: by_layer(result, target, "accuracy", MODEL) for target in targets}
        yield Section(
            "Every layer against every level",
            "Each row is shaded on its own scale, and its selected layer is outlined. "
            "Layer 0 is the embeddings.",
            [layer_map("heat map", "Test accuracy, %", rows, colouring="by row")],
        )
    pictures = [layer_curves(result, target, "accuracy") for target in targets]
    pictures += [layer_curves(result, targets[0], MACRO_F1)] if len(targets) == 1 else []
    yield Section("Beside the controls", "Bands are 95% intervals over test sentences.", pictures)
    if example := result.details.get("example"):
        is_sentiment = result.settings["format"] == "sentiment"
        yield Section(
            "One sentence",
            f"Line {example['line']:,} of the test file. Under each word is what its vector "
            "predicts for each level, with errors outlined. Each node of the gold tree shows its "
            "label, and how many of the predictions about it were right."
            + " Signs run from very negative (\u2212\u2212) to very positive (++)."
            * is_sentiment,
            [drawings.ancestor_tree("tree", example, is_sentiment)],
        )
    if "compression" in metrics:
        yield Section(
            "Description length",
            "How many times shorter than a uniform code train's labels become, when each block is "
            "coded by a probe trained on those before it. Majority codes by frequency alone.",
            [
                layer_curves(result, t, "compression")
                for t in targets
                if result.rows(target=t, metric="kbits")
            ],
            tables.by_condition(result, ["compression"]),
        )
    if "own loss" in metrics:
        yield Section(
            "Does the model use it?",
            "Its own language-modelling loss, in nats a piece, with the concept erased at the "
            "selected layer, and with as many random directions erased.",
            table=_erasure_table(result, targets),
        )
    yield from _breakdowns(result)


def _erasure_table(result: Result, targets: list[str]) -> Table:
    rows = [["intact", *(f"{result.best(target, 'own loss').value:.3f}" for target in targets)]]
    for condition in ("concept erased", "random erasure"):
        rises = [result.best(target, "own loss rise", condition) for target in targets]
        rows.append([condition, *(f"{s.value:+.3f} ({tables.interval(s, '+')})" for s in rises)])
    return Table(["loss", *targets], rows)


def _breakdowns(result: Result) -> Iterator[Section]:
    found = result.details["breakdowns"]

    def by(kind: str, axis_name: str) -> Picture:
        bins = dict(
            sorted({row["from"]: row["bin"] for own in found.values() for row in own[kind]}.items())
        )
        places = {first: place for place, first in enumerate(bins)}
        lines = {
            target: Curve(
                [places[r["from"]] for r in own[kind]], [100 * r["accuracy"] for r in own[kind]]
            )
            for target, own in found.items()
        }
        ticks = {float(places[first]): text for first, text in bins.items()}
        names = axis_name, "accuracy, %"
        return charts.curves(f"by {kind}", f"By {kind}", lines, axis_names=names, ticks=ticks)

    kinds = {"position": "word's position", "length": "words in the sentence"}
    pictures = [
        by(kind, name) for kind, name in kinds.items() if kind in next(iter(found.values()))
    ]
    yield Section("Where it is right", "At each selected layer.", pictures)
    if len(found) > 1:
        yield Section("Macro F1", table=tables.by_condition(result, [MACRO_F1]), folded=True)
    for target, own in found.items():
        rows = [
            [
                r["class"],
                f"{r['count']:,}",
                *(f"{100 * r[k]:.1f}" for k in ("precision", "recall", "f1")),
            ]
            for r in own["class"]
        ]
        table = Table(["class", "in test", "precision, %", "recall, %", "F1, %"], rows)
        yield Section(f"By class: {target}", table=table, folded=len(found) > 1)


def tuning_sections(result: Result) -> Iterator[Section]:
    settings, accuracies = result.settings, result.details["dev accuracy"]
    text = f"{settings['steps']:,} steps. Epoch {settings['best_epoch']}, dev's best, is saved."
    yield Section("The tuned model on test", text, table=tables.summary(result))
    losses = np.array(result.details["losses"])
    parts = np.array_split(np.arange(len(losses)), min(len(losses), 40))
    loss = Curve([int(part[-1]) + 1 for part in parts], [losses[part].mean() for part in parts])
    dev = Curve(range(1, len(accuracies) + 1), [100 * value for value in accuracies])
    pictures = [
        charts.curves("loss", "Loss", {"train": loss}, axis_names=("step", "cross-entropy")),
        charts.curves("dev", "Accuracy", {"dev": dev}, axis_names=("epoch", "accuracy, %")),
    ]
    yield Section("Training", pictures=pictures)
