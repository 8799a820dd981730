"""`train`: one PSViT on one task or several, through psvit's trainer."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import psvit
from framecast import answering, runs, splitting
from framecast._common.errors import InputError, note, unknown
from framecast._common.output import OutputFolder
from framecast._common.stored import FORMAT_VERSION, read_stored
from framecast.codecs.base import SIDE
from framecast.lessons import Lessons
from framecast.preparing import Prepared, prepared, spread
from framecast.presets import Settings, settings_for
from framecast.readers.finding import Data
from framecast.readers.options import Options, options_of
from framecast.tasks.catalogue import find_task
from framecast.tasks.task import Task, configured

_VALIDATION_FRAMES, _SAMPLE_CLIPS = 5000, 64


def train(
    task: runs.TaskName | Sequence[runs.TaskName],
    data: Data,
    out: str | Path,
    *,
    preset: str = "tiny",
    init: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    media: str | Path | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    **settings: Any,
) -> psvit.Run:
    """Train on a task, or on a list of tasks with a list of data. The same call resumes.

    `settings` are fields of psvit's `PSViTConfig` and `Recipe`, such as `minutes=5`, or of the
    tasks' codecs, such as `words=40`. `loss_on="all"` trains on the input frames too.
    """
    tasks, sources = _paired(task, data)
    chosen = settings_for(preset, tasks, settings, is_new=init is None)
    # psvit.fit checks and locks it too, but only once the data has been read.
    settled = Path(out, "run.json").expanduser()
    may_use = overwrite or settled.exists()
    OutputFolder(out, "train", (), inputs=(*sources, init, media), overwrite=may_use).check()
    parent = {} if init is None else psvit.read_run(init)
    if parent.get("model", {}).get("output") == "linear":
        raise InputError(f"{init} predicts float fields, and framecast needs pixels.")
    if parent.get("model", {}).get("stem_lag") and all(t.answer.redraws for t in tasks):
        # Its window need not span a clip.
        chosen.model.setdefault("context", parent["model"]["context"])
    _model(preset, chosen, init, 2)  # refuses a bad shape before the data is read
    options, recipe = _options(tasks, options_of(columns, group_by, media)), chosen.recipe
    if settled.exists() and not overwrite:
        with read_stored(settled, settled.name, "a run's settings") as begun:
            is_new = all(
                map(runs.splits_speakers, begun.get(runs.KEY, {}).get("tasks", {}).values())
            )
        options = [replace(one, splits_speakers=is_new) for one in options]
    sets = [
        prepared(configured(one, chosen.codecs), source, own, recipe.seed)
        for one, source, own in zip(tasks, sources, options, strict=True)
    ]
    if group_by and not any(e.group for one in sets for e in one.clips["train"].examples):
        raise InputError(f"None of the data has a {group_by} to group by.")
    for one in sets:
        _tell(one)
    clips = [one.clips["train"] for one in sets]
    lessons = Lessons(clips, recipe.batch_size, recipe.seed, whole_loss=chosen.whole_loss)
    model = _model(preset, chosen, init, max(one.task.most_frames for one in sets) - 1)
    if init is None:
        numbers = (recipe.batch_size * step for step in range(_SAMPLE_CLIPS))
        model.adapt_to(torch.cat([lessons(number)["frames"] for number in numbers]) / 255)
    if recipe.workers is None:
        recipe = replace(recipe, workers=2 * any(one.is_slow for one in clips))
    stored = {one.task.name: _with_inherited(one, None if init is None else parent) for one in sets}
    inputs = {f"{one.task.name} data": one.digest for one in sets}
    inputs |= {f"content of the {one.task.name} files": one.contents() for one in sets}
    inputs |= {"tasks": ", ".join(stored), "codecs": str(dict(sorted(chosen.codecs.items())))}
    return psvit.fit(
        model,
        lessons,
        out,
        recipe=recipe,
        validate=functools.partial(_validated, sets),
        inputs=inputs | {"whole_loss": chosen.whole_loss, "init": init and _hash(model)},
        facts={
            "data": ", ".join(one.facts["data"] for one in sets),
            runs.KEY: {"format_version": FORMAT_VERSION, "tasks": stored},
        },
        epoch=len(clips) * max(map(len, clips)),
        device=device,
        overwrite=overwrite,
    )


def _paired(task: Any, data: Data) -> tuple[list[Task], list[Data]]:
    if not isinstance(task, list | tuple):
        return [find_task(task)], [data]
    tasks = [find_task(one) for one in task]
    if not (tasks and isinstance(data, list | tuple) and len(data) == len(tasks)):
        raise InputError("With a list of tasks, give a list of data, with one item for each.")
    if len({one.name for one in tasks}) < len(tasks):
        raise InputError("A task is given twice. Put its data together, and give it once.")
    return tasks, list(data)


def _options(tasks: Sequence[Task], options: Options) -> list[Options]:
    """With several tasks, a column or a group applies to those that have it."""
    known = [name for task in tasks for name in task.columns]
    for name in options.columns:
        if name not in known:
            raise unknown("column", name, dict.fromkeys(known))
    return [
        replace(
            options,
            columns={name: x for name, x in options.columns.items() if name in task.columns},
            may_lack_group=len(tasks) > 1,
        )
        for task in tasks
    ]


def _tell(one: Prepared) -> None:
    counts = ", ".join(f"{len(clips):,} {name}" for name, clips in one.clips.items())
    lines = [f"{one.task.name}: {counts}."]
    lines += [f"  {sum(n.values()):,} with {kind}." for kind, n in one.changes().items()]
    val = one.clips["val"]
    judged = [o.judged for o in answering.ceiling(val, spread(range(len(val)), 100))]
    main = one.task.metrics.main
    lines.append(
        f"  Reading the true frames gives {main} {one.task.metrics.summary(judged)[main]:.3g}."
    )
    note("\n".join(lines))


def _model(preset: str, chosen: Settings, init: str | Path | None, context: int) -> psvit.PSViT:
    shape: dict[str, Any] = {"image_size": SIDE, "channels": 3, "context": context} | chosen.model
    if init is not None:
        return psvit.load(init, **shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(chosen.recipe.seed)
        return psvit.PSViT(psvit.PSViTConfig.preset(preset, **shape))


def _validated(sets: Sequence[Prepared], model: psvit.PSViT) -> psvit.Validation:
    """Each task's own score, by free generation."""
    figures, shortfalls = {}, []
    for one in sets:
        clips, metrics = one.clips["val"], one.task.metrics
        count = max(1, int(_VALIDATION_FRAMES / clips.lengths.sum(axis=1).mean()))
        found = answering.outcomes(model, clips, spread(range(len(clips)), count))
        score = float(metrics.summary([outcome.judged for outcome in found])[metrics.main])
        figures[f"{one.task.name}/{metrics.main}"] = score
        shortfalls.append(1 - score / metrics.scale)
    return psvit.Validation(float(np.mean(shortfalls)), figures)


def _with_inherited(one: Prepared, parent: Mapping[str, Any] | None) -> dict[str, Any]:
    """What trained the model that this one starts from is not held out either."""
    if parent is None:
        return one.facts
    earlier = parent.get(runs.KEY, {}).get("tasks", {})
    records = [facts.get("split", {}) for facts in earlier.values()] or [{}]
    return one.facts | {"split": splitting.with_earlier(one.facts["split"], records)}


def _hash(model: psvit.PSViT) -> str:
    weights = (value.numpy().tobytes() for value in model.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()
