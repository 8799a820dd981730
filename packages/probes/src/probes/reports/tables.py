"""The tables that both the page and the terminal show."""

from collections.abc import Sequence

from probes.reports.parts import Table
from probes.results import MACRO_F1, MODEL, Result, Score, distinct

# Those that are not shown as percentages, and their decimals.
_PLAIN = {"Spearman": 3, "compression": 2, "kbits": 1, "own loss": 3, "own loss rise": 3}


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


def summary(result: Result) -> Table:
    if result.command == "heads":
        return _heads(result)
    if result.command == "compare":
        return _comparison(result)
    if result.command == "structure":
        return by_condition(result, distinct(score.metric for score in result.scores))
    return by_condition(result, ["accuracy"] + [MACRO_F1] * (len(targets(result)) == 1))


def targets(result: Result) -> list[str]:
    return distinct(score.target for score in result.scores)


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
    rows = []
    for relation, found in result.details["relations"].items():
        best, offset = result.best(relation), result.best(relation, condition="offset")
        visible = result.rows(target=relation, metric="accuracy on visible arcs", condition=MODEL)
        rows.append(
            [
                relation,
                f"{found['layer']}-{found['head']}",
                found["direction"].split()[0],
                f"{found['arcs']:,}",
                number(best.value, "accuracy"),
                interval(best),
                f"{number(offset.value, 'accuracy')} ({offset.variant})",
                f"{found['hidden arcs']:,}",
                number(visible[0].value, "accuracy") if visible else "",
            ]
        )
    header = [
        "relation",
        "head",
        "attends from",
        "arcs",
        "accuracy, %",
        "95% interval",
        "best offset",
    ]
    header += ["hidden arcs", "on the rest, %"] * result.settings["causal"]
    return Table(header, [row[: len(header)] for row in rows], labels=3)


def _comparison(result: Result) -> Table:
    rows, has_several = [], len(result.settings["runs"]) > 2
    for pair in result.details["pairs"]:
        before, after = Score(**pair["before"]), Score(**pair["after"])
        change = result.best(before.target, before.metric, pair["name"])
        values = [
            number(own.value, own.metric) + ("" if own.layer is None else f" ({own.layer})")
            for own in (before, after)
        ]
        is_clear = (
            change.low is not None and change.high is not None and change.low * change.high > 0
        )
        rows.append(
            [
                *[pair["name"]] * has_several,
                f"{before.target}: {unit(before.metric)}",
                *values,
                number(change.value, change.metric, "+") + (" *" if is_clear else ""),
                interval(change, "+"),
            ]
        )
    header = [
        *["run"] * has_several,
        "score (layer)",
        "first",
        "later",
        "change",
        "paired 95% interval",
    ]
    return Table(header, rows, labels=1 + has_several)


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


def across_models(results: Sequence[Result]) -> Table:
    """Each model's selected score, and below them the first one's baselines."""
    first = results[0]
    columns = [first.best(target) for target in targets(first)]

    def cells(result: Result, condition: str) -> list[str]:
        found = (
            result.rows(target=own.target, metric=own.metric, condition=condition, selected=True)
            for own in columns
        )
        return [
            "".join(
                number(s.value, s.metric) + ("" if s.layer is None else f" ({s.layer})")
                for s in own
            )
            for own in found
        ]

    baselines = distinct(score.condition for score in first.scores if score.layer is None)
    rows = [[result.model, *cells(result, MODEL)] for result in results]
    rows += [[condition, *cells(first, condition)] for condition in baselines]
    return Table(["score (layer)", *(f"{s.target}: {unit(s.metric)}" for s in columns)], rows)
