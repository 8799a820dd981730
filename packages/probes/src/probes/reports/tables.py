"""The tables that both the page and the terminal show."""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from probes.ranking import AUROC, FALSE_POSITIVES, R2, RECALL, SPEARMAN
from probes.results import MACRO_F1, MODEL, Result, Score, distinct
from probes.studies.judging import SECOND_SET
from probes.studies.steering import JUDGED, LOSS

# Those that are not shown as percentages, and their decimals.
_PLAIN = {"Spearman": 3, "compression": 2, "kbits": 1, "own loss": 3, "own loss rise": 3}
_PLAIN |= {AUROC: 3, R2: 3, JUDGED: 3}
_OF_TEXTS = (AUROC, RECALL, FALSE_POSITIVES, "accuracy", MACRO_F1, R2, SPEARMAN)


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    labels: int = 1  # leading columns of text; the rest are numbers
    wraps: bool = False  # whether the last column is prose

    def lines(self) -> Iterator[str]:
        """For the terminal."""
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = [str.ljust] * self.labels + [str.rjust] * (len(widths) - self.labels)
        for row in rows if self.rows else ():
            cells = zip(sides, row, widths, strict=True)
            yield "  ".join(pad(cell, width) for pad, cell, width in cells).rstrip()


def verdicts(result: Result) -> list[dict[str, str]]:
    """The sentences that open a page, each with its tone."""
    holders = (result.details.get("test", {}), result.details.get(SECOND_SET, {}), result.details)
    return [own["verdict"] for own in holders if "verdict" in own]


def printed(result: Result) -> Iterator[str]:
    """For the terminal: each table under its verdict."""
    found = [summary(result)]
    found += [of_texts(result, SECOND_SET)] if SECOND_SET in result.details else []
    for number, (verdict, table) in enumerate(itertools.zip_longest(verdicts(result), found)):
        yield from [""] * bool(number)
        yield from (
            [*textwrap.wrap(f"{verdict['outcome']} {verdict['evidence']}", 100), ""]
            if verdict
            else []
        )
        yield from table.lines()


def of_texts(result: Result, target: str) -> Table:
    """The probe beside its baselines, on test or on the second set."""
    own = dataclasses.replace(result, scores=result.rows(target=target))
    table, positive = by_condition(own, _OF_TEXTS), result.settings["positive"]
    names = [name.removeprefix(f"{target}: ") for name in table.header[1:]]
    return Table([f"detecting {positive}" if positive else "", *names], table.rows)


def of_steering(result: Result) -> Table:
    """The probe's direction at each strength, beside the range of the random ones."""
    rows = []
    for own in result.rows(metric=JUDGED, condition=MODEL):
        rows.append([own.variant])
        for metric in (JUDGED, LOSS):
            found = {s.condition: s.value for s in result.rows(metric=metric, variant=own.variant)}
            value, others = found.pop(MODEL, math.nan), sorted(found.values())
            rows[-1] += [f"{value:.3f}", *[interval(own)] * (metric == JUDGED)]
            rows[-1].append(f"{others[0]:.3f} to {others[-1]:.3f}" if others else "")
    judged = f"judged {result.scores[0].target}"
    return Table(["strength", judged, "95% interval", "random", "loss", "random's loss"], rows)


def summary(result: Result) -> Table:
    if result.command == "steer":
        return of_steering(result)
    if "test" in result.details:
        return of_texts(result, result.settings["label"])
    if result.command == "heads":
        return _heads(result)
    if result.command == "compare":
        return _comparison(result)
    if result.command == "structure":
        return by_condition(result, distinct(score.metric for score in result.scores))
    return by_condition(result, ["accuracy"] + [MACRO_F1] * (len(targets(result)) == 1))


def by_condition(result: Result, metrics: Sequence[str]) -> Table:
    """A column for each target and metric, and a row for the model and each of its controls."""
    chosen = {
        (score.target, score.metric, score.condition): score
        for score in result.rows(selected=True)
        if score.metric in metrics
    }
    columns = [(t, m) for t in targets(result) for m in metrics if (t, m, MODEL) in chosen]
    own = [chosen[*column, MODEL] for column in columns]

    def row(condition: str) -> list[str]:
        found = (chosen.get((*column, condition)) for column in columns)
        return [condition, *(number(s.value, s.metric) if s else "" for s in found)]

    rows = [
        row(MODEL),
        ["  95% interval", *map(interval, own)],
        ["  spread", *("" if s.spread is None else f"±{number(s.spread, s.metric)}" for s in own)],
        ["  layer", *("" if score.layer is None else str(score.layer) for score in own)],
    ]
    for condition in distinct(condition for _, _, condition in chosen if condition != MODEL):
        rows.append(row(condition))
        if condition == "control task":
            controls = (chosen[*column, condition] for column in columns)
            gaps = (number(a.value - b.value, a.metric) for a, b in zip(own, controls, strict=True))
            rows.append(["  selectivity", *gaps])
    if len(metrics) == 1:
        header = [unit(metrics[0]), *(target for target, _ in columns)]
    else:
        header = ["", *(f"{target}: {unit(metric)}" for target, metric in columns)]
    return Table(header, [cells for cells in rows if any(cells[1:])])


def _heads(result: Result) -> Table:
    header = ["relation", "head", "attends from", "arcs", "accuracy, %", "95% interval"]
    header += ["best offset", *["hidden arcs", "on the rest, %"] * result.settings["causal"]]
    rows = []
    for relation, found in result.details["relations"].items():
        best, offset = result.best(relation), result.best(relation, condition="offset")
        visible = result.rows(target=relation, metric="accuracy on visible arcs", condition=MODEL)
        row = [relation, f"{found['layer']}-{found['head']}", found["direction"].split()[0]]
        row += [f"{found['arcs']:,}", number(best.value, "accuracy"), interval(best)]
        row += [f"{number(offset.value, 'accuracy')} ({offset.variant})"]
        row += [
            f"{found['hidden arcs']:,}",
            number(visible[0].value, "accuracy") if visible else "",
        ]
        rows.append(row[: len(header)])
    return Table(header, rows, labels=3)


def _comparison(result: Result) -> Table:
    rows, has_several = [], len(result.settings["runs"]) > 2
    for pair in result.details["pairs"]:
        before, after = Score(**pair["before"]), Score(**pair["after"])
        change = result.best(before.target, before.metric, pair["name"])
        star = " *" if (change.low or 0) * (change.high or 0) > 0 else ""
        row = [pair["name"]] * has_several + [f"{before.target}: {unit(before.metric)}"]
        row += [_with_layer(before), _with_layer(after)]
        rows.append([*row, number(change.value, change.metric, "+") + star, interval(change, "+")])
    header = ["score (layer)", "first", "later", "change", "paired 95% interval"]
    return Table(["run"] * has_several + header, rows, labels=1 + has_several)


def across_models(results: Sequence[Result]) -> Table:
    """Each model's selected score, and below them the first one's baselines."""
    first = results[0]
    columns = [first.best(target) for target in targets(first)]

    def cells(result: Result, condition: str) -> list[str]:
        found = (
            result.rows(target=own.target, metric=own.metric, condition=condition, selected=True)
            for own in columns
        )
        return ["".join(map(_with_layer, own)) for own in found]

    baselines = distinct(score.condition for score in first.scores if score.layer is None)
    rows = [[result.model, *cells(result, MODEL)] for result in results]
    rows += [[condition, *cells(first, condition)] for condition in baselines]
    return Table(["score (layer)", *(f"{s.target}: {unit(s.metric)}" for s in columns)], rows)


def notes_across_models(results: Sequence[Result]) -> list[str]:
    """A note that all share is given once, and any other with its model."""
    shared = [note for note in results[0].notes if all(note in own.notes for own in results)]
    notes = [f"{own.model}: {note}" for own in results for note in own.notes if note not in shared]
    if len({own.data["test"]["digest"] for own in results}) > 1:
        notes.append(
            "The models were not scored on the same sentences, since they skipped different ones. "
            f"The baselines are those of {results[0].model}."
        )
    return shared + notes


def targets(result: Result) -> list[str]:
    return distinct(score.target for score in result.scores)


def scale(metric: str) -> int:
    return 1 if metric in _PLAIN else 100


def unit(metric: str) -> str:
    return metric if metric in _PLAIN else f"{metric}, %"


def number(value: float, metric: str, sign: str = "") -> str:
    return f"{value * scale(metric):{sign}.{_PLAIN.get(metric, 2)}f}"


def interval(score: Score, sign: str = "") -> str:
    if score.low is None or score.high is None:
        return ""
    return f"{number(score.low, score.metric, sign)} to {number(score.high, score.metric, sign)}"


def _with_layer(score: Score) -> str:
    return number(score.value, score.metric) + ("" if score.layer is None else f" ({score.layer})")
