"""Scoring the ways to answer without a model, and telling whether the model beats the best."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from framecast._common.progress import with_progress
from framecast.checkpoint import TaskRecord
from framecast.codecs.boxes import SEARCH, Boxes
from framecast.dataset import ClipDataset, TaskData, subsample
from framecast.generate import tracked
from framecast.linear import Linear, linear_name
from framecast.metrics import Judged, Metrics
from framecast.splits import Hasher
from framecast.tasks import Example
from framecast.tracking.windows import match_templates

_FOLDS, _MOST_PREVIEWED = 20, 200
_LEAST_SCORED = 6  # by chance alone, one side wins all of five more than once in twenty
_LEAST_REFITTED = 0.5  # of the model's training examples. A classifier of fewer is no fair rival


def compared(
    model: Sequence[Judged], clips: ClipDataset, record: TaskRecord, training: Sequence[Example]
) -> dict[str, Any]:
    """As metrics.json has them. A classifier that the run lacks is fitted to `training`."""
    task, every = clips.task, range(len(clips))
    name, learnt, linear = task.baseline.name, record.baseline, record.linear
    if "baseline" not in record.model_fields_set:  # the export left it out
        learnt = task.baseline.learn(clips.examples, map(clips.truth, every))
        name += "" if learnt is None else " (fitted to the scored examples)"
    is_enough = len(training) >= max(1, _LEAST_REFITTED * record.examples.get("train", 0))
    if linear_name(task) and not linear and is_enough:
        linear = Linear.fit(ClipDataset(task, training, Hasher(), has_answers=False))
    judged = {name: _guessed(clips, learnt, every), **_matched(clips, every)}
    if linear:
        answers = zip(linear.answers(clips), map(clips.truth, every), strict=True)
        judged[linear.name] = [task.metrics.judge(*pair) for pair in answers]
    scores: list[Any] = [{"name": name, **task.metrics.summary(x)} for name, x in judged.items()]
    best = max(scores, key=lambda one: one[task.metrics.main])
    lead, margin = lead_over(model, judged[best["name"]], task.metrics)
    missing = None if linear else linear_name(task)
    verdict = "worse" if lead < 0 else "better" if lead > margin and not missing else "unsure"
    return {"baseline": best, "baselines": scores, "missing_baseline": missing, "verdict": verdict}


def on_validation(data: TaskData) -> dict[str, Any]:
    """The name and the main score of the strongest."""
    task, train, val = data.task, data.splits["train"], data.splits["val"]
    learnt = task.baseline.learn(train.examples, map(train.truth, range(len(train))))
    indices = subsample(range(len(val)), _MOST_PREVIEWED if task.answer.redraws else len(val))
    judged = {task.baseline.name: _guessed(val, learnt, indices), **_matched(val, indices)}
    scores = {name: task.metrics.summary(own)[task.metrics.main] for name, own in judged.items()}
    if name := linear_name(task):
        scores[name] = Linear.fit(train, val).validation or 0
    best = max(scores, key=scores.__getitem__)
    return {"name": best, task.metrics.main: scores[best]}


def lead_over(
    model: Sequence[Judged], baseline: Sequence[Judged], metrics: Metrics
) -> tuple[float, float]:
    """In the main score, and half of its 95% confidence interval, by a paired jackknife."""

    def lead(kept: Sequence[int]) -> float:
        ours, theirs = (metrics.summary([x[i] for i in kept]) for x in (model, baseline))
        return ours[metrics.main] - theirs[metrics.main]

    every, folds = range(len(model)), min(_FOLDS, len(model))
    if folds < _LEAST_SCORED:
        return lead(every), np.inf
    leads = [lead([index for index in every if index % folds != fold]) for fold in range(folds)]
    return lead(every), float(stdtrit(folds - 1, 0.975) * np.sqrt((folds - 1) * np.var(leads)))


def _guessed(clips: ClipDataset, learnt: Any, indices: Sequence[int]) -> list[Judged]:
    task = clips.task
    return [
        task.metrics.judge(task.baseline.guess(learnt, clips.examples[index], truth), truth)
        for index, truth in zip(indices, map(clips.truth, indices), strict=True)
    ]


def _matched(clips: ClipDataset, indices: Sequence[int]) -> dict[str, list[Judged]]:
    if not isinstance(clips.task.answer, Boxes):
        return {}
    search = clips.search or SEARCH
    found = tracked(clips, indices, search, functools.partial(match_templates, search))
    judged = {one.index: one.judged for one in with_progress("Matching", found, len(indices))}
    return {"template matching": [judged[index] for index in indices]}
