"""`evaluate`: a task's scores on held-out data, beside its baseline and its ceiling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import psvit
from framecast import answering, runs, splitting
from framecast._common.errors import InputError
from framecast._common.progress import progress_bar
from framecast.clips import Clips
from framecast.identity import Identities
from framecast.preparing import spread
from framecast.readers.finding import Data, name_of, read_examples
from framecast.readers.options import options_of
from framecast.reports.pages import Strip, page, report_folder, strip_of, write_report
from framecast.tasks.task import Task

_SHOWN = 6
_RESULTS = "metrics.json"


def evaluate(
    run: str | Path,
    data: Data,
    out: str | Path | None = None,
    *,
    task: runs.TaskName | None = None,
    split: str = "test",
    examples: int | None = None,
    reader: str = "templates",
    columns: Mapping[str, str] | None = None,
    media: str | Path | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the metrics. With `out`, also writes them as metrics.json, and a page.

    Whatever trained or validated the model is left out, even if its file was moved or renamed.
    An export has no record of that, and the metrics say so under `overlap`.
    `split` is test, val, or all for everything else in the data.
    """
    if examples is not None and examples < 1:
        raise InputError(f"examples must be 1 or more, not {examples}.")
    with report_folder(out, "evaluate", _RESULTS, run, data, media, overwrite=overwrite) as folder:
        trained = runs.Trained.read(run)
        chosen = trained.task(task or _task_of(trained, data), reader)
        clips, overlap = held_out(trained, chosen, data, split, examples, columns, media)
        model = psvit.load(run, device=device)
        scores, merits = _scored(model, clips, trained.tasks[chosen.name])
        metrics = {
            "task": chosen.name,
            "main": chosen.metrics.main,
            **scores,
            "examples": len(clips),
            "overlap": overlap,
            "changes": dict(clips.changes),
            "training": trained.budget(),
            "settings": {"data": name_of(data), "split": split, "reader": reader},
        }
        if folder:
            html = page(
                "evaluation.html", metrics=metrics, sections=_sections(model, clips, merits)
            )
            write_report(folder, _RESULTS, metrics, html)
        return metrics


def held_out(
    trained: runs.Trained,
    task: Task,
    data: Data,
    split: str,
    most: int | None,
    columns: Mapping[str, str] | None = None,
    media: str | Path | None = None,
) -> tuple[Clips, dict[str, Any]]:
    """The clips to score, and counts of their overlap with training."""
    facts, identities = trained.tasks[task.name], Identities()
    options = options_of(columns, facts["group_by"], media)
    options = replace(
        options,
        remembered=facts["columns"],
        may_lack_group=True,
        splits_speakers=runs.splits_speakers(facts),
    )
    found = read_examples(task, data, options)
    named = splitting.named(task, found, identities)
    # One video may be held out for this task, and have trained the model in another.
    records = [other.get("split", {}) for other in trained.tasks.values()]
    record = splitting.with_earlier(facts["split"], records) if "split" in facts else {}
    items, overlap = splitting.for_evaluation(named, split, record)
    kept = [item.example for item in spread(items, most or len(items))]
    return Clips(task, kept, identities), overlap


def _task_of(trained: runs.Trained, data: Data) -> str | None:
    """Of several tasks, the one that was trained on data of this name."""
    names = [name for name, facts in trained.tasks.items() if facts.get("data") == name_of(data)]
    return names[0] if len(names) == 1 else None


def _scored(
    model: psvit.PSViT, clips: Clips, facts: Mapping[str, Any]
) -> tuple[dict[str, Any], list[float]]:
    task, every = clips.task, range(len(clips))
    name, learnt = task.baseline.name, facts.get("baseline")
    if "baseline" not in facts:  # it stayed behind with the run
        learnt = task.baseline.learn(clips.examples, map(clips.truth, every))
        name += "" if learnt is None else " (fitted to the scored examples)"
    judged, guessed, unreadable, merits = [], [], 0, [0.0] * len(clips)
    with progress_bar("Answering", len(clips)) as advance:
        for outcome in answering.outcomes(model, clips, every):
            guess = task.baseline.guess(learnt, clips.examples[outcome.index], outcome.truth)
            guessed.append(task.metrics.judge(guess, outcome.truth))
            judged.append(outcome.judged)
            merits[outcome.index] = outcome.judged.merit
            unreadable += outcome.answer is None
            advance(1)
    best = [outcome.judged for outcome in answering.ceiling(clips, every)]
    return {
        **task.metrics.summary(judged),
        "unreadable": unreadable / len(clips),
        "baseline": {"name": name, **task.metrics.summary(guessed)},
        "ceiling": task.metrics.summary(best),
    }, merits


def _sections(model: psvit.PSViT, clips: Clips, merits: Sequence[float]) -> dict[str, list[Strip]]:
    ranked = sorted(range(len(clips)), key=merits.__getitem__)
    if clips.task.metrics.is_right_or_wrong:
        right = [index for index in ranked if merits[index] == 1]
        wrong = ranked[: len(ranked) - len(right)]
        picks = {"Right": spread(right, _SHOWN), "Wrong": spread(wrong, _SHOWN)}
    else:
        median = ranked[len(ranked) // 2 :][:2]
        worst, best = ([i for i in end if i not in median] for end in (ranked[:2], ranked[:-3:-1]))
        picks = {"Median": median, "Worst": worst, "Best": [i for i in best if i not in worst]}
    return {name: [answered(model, clips, i) for i in part] for name, part in picks.items() if part}


def answered(model: psvit.PSViT, clips: Clips, index: int) -> Strip:
    frames = answering.generated(model, clips.task.answer, np.array([clips.prompt(index)]))
    return strip_of(clips, index, frames[0], next(answering.judged(clips, [index], frames)))
