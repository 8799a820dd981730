"""Scoring a model beside its baselines and its ceiling, and previewing data without a model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import psvit
from framecast import baselines
from framecast._common.errors import note
from framecast._common.progress import with_progress
from framecast.checkpoint import Checkpoint
from framecast.confidence import reliability
from framecast.dataset import ClipDataset, TaskData, subsample
from framecast.generate import Prediction, ceiling, perfect_predictions, predictions
from framecast.metrics import Judged
from framecast.readers import Data, ReadOptions, read_examples
from framecast.splits import Hasher, hash_examples, select_for_evaluation, training_part
from framecast.tasks import Example, Task

_SHOWN, _PREVIEWED = 6, 1000


@dataclass(frozen=True)
class Evaluation:
    model: psvit.PSViT
    clips: ClipDataset
    scores: dict[str, Any]  # as metrics.json has them
    merits: list[float]  # of each example

    def highlights(self) -> dict[str, list[Prediction]]:
        """Some right and some wrong answers, or else the median, the worst and the best."""
        ranked = sorted(range(len(self.merits)), key=self.merits.__getitem__)
        if self.clips.task.metrics.is_right_or_wrong:
            right = [index for index in ranked if self.merits[index] == 1]
            wrong = ranked[: len(ranked) - len(right)]
            picks = {"Right": subsample(right, _SHOWN), "Wrong": subsample(wrong, _SHOWN)}
        else:
            median = ranked[len(ranked) // 2 :][:2]
            worst = [index for index in ranked[:2] if index not in median]
            best = [index for index in ranked[:-3:-1] if index not in median + worst]
            picks = {"Median": median, "Worst": worst, "Best": best}
        again = functools.partial(predictions, self.model, self.clips)  # scoring keeps no frames
        return {name: [next(again([i])) for i in part] for name, part in picks.items() if part}


def held_out(
    checkpoint: Checkpoint, task: Task, data: Data, given: ReadOptions, split: str, most: int | None
) -> tuple[ClipDataset, dict[str, Any], list[Example]]:
    """The clips to score, counts of their overlap with training, and the data's training part."""
    record, hasher = checkpoint.records[task.name], Hasher()
    options = replace(given, group_by=record.group_by, may_lack_group=True)
    options = replace(options, remembered=record.columns, splits_speakers=record.splits_speakers)
    items = hash_examples(task, read_examples(task, data, options), hasher)
    # One video may be held out for this task, and have trained the model in another.
    seen = record.split and record.split.merged([x.split for x in checkpoint.records.values()])
    scored, overlap = select_for_evaluation(items, split, seen)
    kept = [item.example for item in subsample(scored, most or len(scored))]
    return ClipDataset(task, kept, hasher), overlap, training_part(items, scored, record.split)


def score(
    model: psvit.PSViT, clips: ClipDataset, checkpoint: Checkpoint, training: Sequence[Example]
) -> Evaluation:
    task, record = clips.task, checkpoint.records[clips.task.name]
    judged, certainties, unreadable = dict[int, Judged](), dict[int, float | None](), 0
    for one in with_progress("Answering", predictions(model, clips, range(len(clips))), len(clips)):
        judged[one.index], certainties[one.index] = one.judged, one.certainty
        unreadable += one.answer is None
    own = [judged[index] for index in range(len(clips))]
    merits, confidence = [one.merit for one in own], None
    if record.calibration:
        chances = record.calibration.confidence(clips, [certainties[i] for i in range(len(clips))])
        confidence = reliability(chances, np.equal(merits, 1))
    scores = {
        "task": task.name,
        "main": task.metrics.main,
        **task.metrics.summary(own),
        "unreadable": unreadable / len(clips),
        **baselines.compared(own, clips, record, training),
        "ceiling": ceiling(clips, len(clips)),
        "confidence": confidence,
        "examples": len(clips),
    }
    return Evaluation(model, clips, scores, merits)


def summarise(data: TaskData) -> dict[str, Any]:
    """As preview.json has it. A note names any label that is misread from its true frame."""
    clips, answer = data.splits["train"], data.task.answer
    # One training example of each label, since the test split may lack a rare one.
    labels = (answer.classes(example.fields[answer.field]) for example in clips.examples)
    with_label = {label: index for index, own in enumerate(labels) for label in own}
    read = perfect_predictions(clips, sorted(set(with_label.values())))
    if wrong := [answer.describe(one.truth) for one in read if one.answer != one.truth]:
        note(f"Misread even from the true frames: {'; '.join(wrong)[:300]}.")
    return {
        "task": data.task.name,
        "data": data.name,
        "examples": data.sizes(),
        "frames": dict(zip(("input", "answer"), clips.lengths.max(axis=0).tolist(), strict=True)),
        "vocabulary": list(getattr(answer, "vocabulary", ())),
        "changes": data.changes(),
        "ceiling": ceiling(data.splits["test"], _PREVIEWED),
        "baseline": baselines.on_validation(data),
    }
