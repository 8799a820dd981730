"""`train`: one PSViT on one task or several, through psvit's trainer."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import psvit
from framecast._common.devices import seeded
from framecast._common.errors import InputError, check_choice, note
from framecast._common.output import OutputFolder
from framecast._common.stored import read_json, weights_hash
from framecast.checkpoint import TaskRecord, as_facts, read_records
from framecast.codecs import SIDE
from framecast.codecs.boxes import Boxes
from framecast.confidence import Calibration
from framecast.dataset import Sampler, TaskData, balanced_turns, load_data, subsample
from framecast.generate import ceiling, predictions
from framecast.linear import Linear, linear_name
from framecast.readers import Data, ReadOptions
from framecast.settings import Settings, resolve_settings, stem_sees_input
from framecast.tasks import Task, TaskLike, find_task
from psvit import PSViTConfig

_SAMPLE_CLIPS = 64
# Validation's frames. Drawing a whole video costs far more than drawing a word.
_VALIDATION_FRAMES, _REDRAWN_FRAMES = 15_000, 5000


def train(
    task: TaskLike | Sequence[TaskLike],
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
    """Train one model on one task or several. The same call resumes a run that was stopped.

    Args:
        task: A built-in task's name, a `Task`, a .py file that defines one, or a list of these.
        data: A path, a `datasets` set, a `DataFrame`, a list of dicts or `Example`s, or a dict of
            such lists by split. With a list of tasks, a list with the data of each.
        out: The run's folder.
        preset: `tiny`, which learns on a CPU, or `thesis`, the thesis's model and recipe.
        init: A framecast or psvit model to start from.
        columns: The data's own name for any of the task's columns, as in `{"text": "review"}`.
        group_by: A column, or `speaker` for spoken digits. Each value stays in one split.
        media: The folder that a table's paths start from, if not the table's own.
        device: `auto`, `cpu`, `cuda` and so on.
        overwrite: Start again in an `out` that is not empty. Earlier results move aside.
        **settings: Fields of psvit's `PSViTConfig` and `Recipe`, such as `minutes=5`, or of the
            task's codecs, such as `words=40`. `loss_on="all"` puts the loss on input frames too.

    Returns:
        The run, with its folder, its best step and its history.

    Raises:
        InputError: For bad data or settings, or if they differ from those of the run in `out`.
    """
    tasks, sources = _paired(task, data)
    run_file = Path(out, "run.json").expanduser()
    # psvit.fit checks and locks it too, but only once the data has been read.
    may_use = overwrite or run_file.exists()
    OutputFolder(out, "train", (), inputs=(*sources, init, media), overwrite=may_use).check()
    parent = {} if init is None else psvit.read_run(init)
    begun = (
        read_json(run_file, model=dict, recipe=dict) if run_file.exists() and not overwrite else {}
    )
    chosen = resolve_settings(preset, tasks, settings, parent=parent, begun=begun)
    recipe = chosen.recipe
    if parent.get("model", {}).get("output") == "linear":
        raise InputError(f"{init} predicts float fields, and framecast needs pixels.")
    if parent and all(stem_sees_input(parent["model"], chosen.applied_to(x)) for x in tasks):
        chosen.model.setdefault("context", parent["model"]["context"])  # it need not span a clip
    _model(preset, chosen, init, 2)  # refuses a bad shape before the data is read
    # What trained the model that this one starts from is not held out either.
    inherited = [record.split for record in read_records(parent, init).values()] or [None]
    by_speaker = all(record.splits_speakers for record in read_records(begun, out).values())
    options = ReadOptions(columns or {}, group_by, media, splits_speakers=by_speaker)
    sets = _load_all(tasks, sources, options, chosen)

    clips = [one.splits["train"] for one in sets]
    turns = balanced_turns(clips) if chosen.is_balanced else ()
    sampler = Sampler(
        clips, recipe.batch_size, recipe.seed, whole_loss=chosen.whole_loss, turns=turns
    )
    model = _model(preset, chosen, init, max(one.task.most_frames for one in sets) - 1)
    if init is None:
        numbers = (recipe.batch_size * step for step in range(_SAMPLE_CLIPS))
        model.adapt_to(torch.cat([sampler(number)["frames"] for number in numbers]) / 255)
    is_slow = [one.is_slow for one in clips]  # this fills their caches, before workers fork
    if recipe.workers is None:
        recipe = replace(recipe, workers=2 * any(is_slow))
    splits = [one.record if init is None else one.record.merged(inherited) for one in sets]
    records = {one.task.name: TaskRecord.of(one, x) for one, x in zip(sets, splits, strict=True)}
    # A run resumes only if all of these are as they were.
    inputs = {f"{one.task.name} data": one.digest for one in sets}
    inputs |= {f"content of the {one.task.name} files": one.full_digest() for one in sets}
    inputs |= {"tasks": ", ".join(records), "codecs": str(dict(sorted(chosen.codecs.items())))}
    return psvit.fit(
        model,
        sampler,
        out,
        recipe=recipe,
        validate=functools.partial(_validate, sets),
        inputs=inputs | {"whole_loss": chosen.whole_loss, "init": init and weights_hash(model)},
        facts={"data": ", ".join(one.name for one in sets), **as_facts(records)},
        last_facts=functools.partial(_last_facts, sets, records),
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


def _load_all(
    tasks: Sequence[Task], sources: Sequence[Data], options: ReadOptions, chosen: Settings
) -> list[TaskData]:
    """With several tasks, a column or a group applies to those that have it."""
    for name in options.columns:
        check_choice("column", name, dict.fromkeys(c for task in tasks for c in task.columns))
    sets = []
    for task, source in zip(tasks, sources, strict=True):
        columns = {name: x for name, x in options.columns.items() if name in task.columns}
        own = replace(options, columns=columns, may_lack_group=len(tasks) > 1)
        sets.append(load_data(chosen.applied_to(task), source, own, chosen.recipe.seed))
    if options.group_by and not any(e.group for one in sets for e in one.splits["train"].examples):
        raise InputError(f"None of the data has a {options.group_by} to group by.")
    for one in sets:
        main, sizes = one.task.metrics.main, (f"{n:,} {name}" for name, n in one.sizes().items())
        lines = [f"{one.task.name}: {', '.join(sizes)}."]
        lines += [f"{sum(n.values()):,} with {kind}." for kind, n in one.changes().items()]
        if isinstance(one.task.answer, Boxes) and not one.task.answer.search:
            lines.append(
                "It tracks in whole frames, and not in a window, so it loses small objects."
            )
        best = ceiling(one.splits["val"], 100)[main]
        note("\n  ".join([*lines, f"Ceiling (for drawing perfectly): {main} {best:.3g}."]))
    return sets


def _model(preset: str, chosen: Settings, init: str | Path | None, context: int) -> psvit.PSViT:
    shape: dict[str, Any] = {"image_size": SIDE, "channels": 3, "context": context} | chosen.model
    if init is not None:
        model = psvit.load(init, **shape)
        if model.stencil or model.sprites or model.config.actions:
            raise InputError(
                f"{init} takes actions or only moves the last frame, and so cannot draw an answer. "
                "Pre-train with `psvit train --preset tiny --set actions=0`."
            )
        return model
    with seeded(chosen.recipe.seed):
        return psvit.PSViT(PSViTConfig.preset(preset, **shape))


def _validate(sets: Sequence[TaskData], model: psvit.PSViT) -> psvit.Validation:
    """Each task's own score on generated answers. The checkpoint has the best mean of them."""
    figures, shortfalls = {}, []
    for one in sets:
        clips, metrics = one.splits["val"], one.task.metrics
        frames = _REDRAWN_FRAMES if one.task.answer.redraws else _VALIDATION_FRAMES
        count = max(1, int(frames / clips.lengths.sum(axis=1).mean()))
        found = predictions(model, clips, subsample(range(len(clips)), count))
        score = float(metrics.summary([prediction.judged for prediction in found])[metrics.main])
        figures[f"{one.task.name}/{metrics.main}"] = score
        shortfalls.append(1 - score / metrics.scale)
    return psvit.Validation(float(np.mean(shortfalls)), figures)


def _last_facts(
    sets: Sequence[TaskData], records: Mapping[str, TaskRecord], model: psvit.PSViT
) -> dict[str, Any]:
    for one in sets:
        record, train, val = records[one.task.name], one.splits["train"], one.splits["val"]
        if one.task.metrics.is_right_or_wrong:
            record.calibration = Calibration.fit(model, train, val)
        if linear_name(one.task):
            record.linear = Linear.fit(train, val)
    return as_facts(records)
