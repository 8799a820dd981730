"""Scores by layer, as figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from probes.reports import charts
from probes.reports.charts import Curve
from probes.reports.parts import Picture
from probes.reports.tables import scale, unit
from probes.results import MODEL, Result, Score, distinct


def curve(scores: Sequence[Score], x: Sequence[float]) -> Curve:
    factor = scale(scores[0].metric)
    low = [s.low * factor for s in scores if s.low is not None]
    high = [s.high * factor for s in scores if s.high is not None]
    bounds = (low, high) if len(low) == len(scores) else ((), ())
    return Curve(x, [score.value * factor for score in scores], *bounds)


def by_layer(result: Result, target: str, metric: str, condition: str) -> list[Score]:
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
        scores = by_layer(result, target, metric, condition)
        if scores and condition != "static vectors":
            lines[condition] = curve(scores, [score.layer or 0 for score in scores])
        else:
            levels[condition] = result.best(target, metric, condition).value * scale(metric)
    name = f"{target} {metric} by layer"
    return charts.curves(name, target, lines, axis_names=("layer", unit(metric)), levels=levels)


def layer_map(
    name: str, title: str, rows: dict[str, list[Score]], axis_name: str = "", **look: Any
) -> Picture:
    """A heat map with a column for each layer, and the selected scores outlined."""
    layers = sorted({score.layer or 0 for scores in rows.values() for score in scores})
    values, marked = np.full((len(rows), len(layers)), np.nan), []
    for row, scores in enumerate(rows.values()):
        for score in scores:
            place = row, layers.index(score.layer or 0)
            values[place] = score.value * scale(score.metric)
            marked += [place] * score.selected
            look["digits"] = 2 if scale(score.metric) == 1 else 1
    columns = list(map(str, layers))
    return charts.heat_map(
        name,
        title,
        values,
        list(rows),
        columns,
        axis_names=("layer", axis_name),
        marked=marked,
        **look,
    )


def model_metrics(result: Result) -> list[tuple[str, str]]:
    return distinct((score.target, score.metric) for score in result.rows(condition=MODEL))
