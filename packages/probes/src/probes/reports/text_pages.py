"""The sections of the pages of `classify` on texts and chats, and of `steer`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from probes.ranking import AUROC, R2, SPEARMAN
from probes.reports import figures, pages, tables
from probes.reports.figures import Curve
from probes.reports.pages import Section
from probes.reports.tables import Table
from probes.results import MODEL, Result, distinct
from probes.studies.judging import SECOND_SET
from probes.studies.steering import JUDGED, LOSS, MOST_LOSS_RISE, REMOVED

_PROBES = {
    "linear": "Logistic regression",
    "mlp": "A network with one hidden layer",
    "mean-difference": "The difference of the classes' means",
    "attention": "A linear probe with a learned query",
    "ridge": "Ridge regression",
}
_POOLED = {"first": "the first token", "last": "the last token", "mean": "all that was said"}
_POOLED |= {"last-turn": "the last turn"}
_SAMPLES = 4  # prompts whose replies are shown unfolded


def reads(pooling: str) -> str:
    return _POOLED.get(pooling, f"the {pooling} turns")


def text_sections(result: Result) -> Iterator[Section]:
    settings, name = result.settings, result.settings["label"]
    is_numeric, found = settings["probe"] == "ridge", result.details["test"]
    text = _PROBES[settings["probe"]]
    text += f", on {reads(settings['pooling'])}. " if "pooling" in settings else ". "
    text += (
        "The layer is the one with the lowest loss on dev, and scores are on test. TF-IDF is a "
        "linear model on words and word pairs, and length sees only how long the text is. "
    )
    if positive := settings["positive"]:
        text += (
            f"Recall is the share of {positive} rows above a threshold that 1% of the others pass "
            "on dev. FPR is the share of the others that pass it on test."
        )
    elif not is_numeric:
        text += "AUROC, recall and FPR are means over the classes, each against the rest."
    yield Section("Beside the baselines", text, table=tables.of_texts(result, name))
    measured = {score.metric for score in result.rows(target=name, condition=MODEL)}
    metrics = [own for own in (AUROC, "accuracy", R2, SPEARMAN) if own in measured]
    pictures = [pages.layer_curves(result, name, metric) for metric in metrics]
    yield Section("By layer", pages.BANDS, pictures)
    yield from _errors(found, "")
    if second := result.details.get(SECOND_SET):
        text = f"{result.data[SECOND_SET]['path']}, scored by the same probe and thresholds."
        yield Section("The second set", text, table=tables.of_texts(result, SECOND_SET))
        yield from _errors(second, " in the second set")
    yield from pages.description_length(result)
    if not is_numeric:
        yield from pages.breakdowns(result)


def _errors(found: Mapping[str, Any], place: str) -> Iterator[Section]:
    if counts := found.get("confusion"):
        classes = list(found["classes"])
        cells = figures.Cells(np.array(counts, float), classes, classes[: len(counts[0])], [])
        names = "predicted", "label"
        picture = figures.heat_map(f"confusion{place}", "", cells, names, "by row", digits=0)
        text = (
            "Rows by their label and the probe's answer. Its confidence is off by "
            f"{100 * found['calibration error']:.1f} points (the expected calibration error)."
        )
        yield Section(f"Confusion matrix{place}", text, [picture])
    if worst := found["worst"]:
        header = ["line", "label", "predicted", "text"]
        table = Table(header, [[str(row[key]) for key in header] for row in worst], 4, wraps=True)
        text = "Where the probe was furthest off. Some may be wrongly labelled."
        yield Section(f"Worst errors{place}", text, table=table)


def steering_sections(result: Result) -> Iterator[Section]:
    settings, target = result.settings, result.scores[0].target
    count = len(result.details["prompts"])
    text = (
        f"At layer {settings['layer']}, every token gets a multiple (the strength) of the "
        f"direction towards {target}. At 1 that is the difference between the classes' means. Each "
        f"random direction is as long. Replies to {count:,} prompts are judged by "
        f"{settings['judge']}. The loss is the model's own on a neutral text: a strength that "
        f"raises it by over {MOST_LOSS_RISE:g} nat does not count towards the verdict."
    )
    pictures = []
    for metric, title, unit in ((JUDGED, "Effect", f"judged {target}"), (LOSS, "Cost", "nats")):
        plain, lines = result.best(target, metric), {}
        for condition in distinct(score.condition for score in result.scores):
            own = result.rows(metric=metric, condition=condition)
            points = {float(s.variant): s for s in (plain, *own) if s.variant != REMOVED}
            x = sorted(points)
            line = pages.curve([points[strength] for strength in x], x)
            is_own = condition == MODEL
            lines["probe's direction" if is_own else condition] = (
                line if is_own else Curve(x, line.y)
            )
        pictures.append(figures.curves(title, title, lines, ("strength", unit)))
    yield Section("Effect against strength", text, pictures, tables.of_steering(result))
    for number, prompt in enumerate(result.details["prompts"][: 10 * _SAMPLES]):
        rows = [[variant, texts[number]] for variant, texts in result.details["replies"].items()]
        table = Table(["strength", "reply"], rows, 2, wraps=True)
        yield Section(prompt[:200], table=table, folded=number >= _SAMPLES)
