"""`train`: one PSViT on one task or several, through psvit's trainer."""

import dataclasses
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
from framecast.dataset import Sampler, TaskData, load_data, subsample
from framecast.generate import ceiling, predictions
from framecast.readers import Data, ReadOptions
from framecast.tasks import Task, TaskLike, find_task, settings_of, with_settings
from psvit import PSViTConfig, Recipe

_VALIDATION_FRAMES, _SAMPLE_CLIPS = 5000, 64
_COMMON = {"noise": "none", "self_feeding": 0.0, "loss_power": 1.0}
_TINY_MODEL = {"patch_size": 16, "width": 96, "heads": 3, "head_dim": 32, "ffn_dim": 192}
_TINY_MODEL |= {"global_layers": 2, "ffns": 2, "stem_frames": 1, "stem_overlap": 0}
_TINY_RECIPE = {"steps": 3000, "batch_size": 32, "learning_rate": 5e-3}
_THESIS_RECIPE = {"optimiser": "adamw", "learning_rate": 3e-4, "weight_decay": 0.01, "epochs": 100}
_THESIS_CODECS = {"pad": True, "augment": False, "feed_colour": True}
_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "tiny": {**_TINY_MODEL, **_TINY_RECIPE, **_COMMON},
    "thesis": {"dropout": 0.1, "loss": "ms-ssim", **_THESIS_RECIPE, **_THESIS_CODECS, **_COMMON},
}
# Tasks that take turns disturb each other less with larger batches at a lower rate.
_JOINT = {"patch_size": 32, "batch_size": 64, "learning_rate": 3e-3}
_THESIS_BATCHES = {"image-classification": 128, "audio-classification": 256, "tracking": 8}
_BUDGETS = ("steps", "minutes", "epochs")
_FIXED: tuple[str, ...] = ("image_size", "channels", "output", "extra_frames")
_FIXED += ("fields", "units", "time_step", "extent", "crop", "constants", "actions", "masked")


@dataclasses.dataclass(frozen=True)
class Settings:
    model: dict[str, Any]
    recipe: Recipe
    codecs: dict[str, Any]
    whole_loss: bool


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
    chosen = resolve_settings(preset, tasks, settings, is_new=init is None)
    run_file, recipe = Path(out, "run.json").expanduser(), chosen.recipe
    # psvit.fit checks and locks it too, but only once the data has been read.
    may_use = overwrite or run_file.exists()
    OutputFolder(out, "train", (), inputs=(*sources, init, media), overwrite=may_use).check()
    parent = {} if init is None else psvit.read_run(init)
    if parent.get("model", {}).get("output") == "linear":
        raise InputError(f"{init} predicts float fields, and framecast needs pixels.")
    if parent.get("model", {}).get("stem_lag") and all(t.answer.redraws for t in tasks):
        chosen.model.setdefault("context", parent["model"]["context"])  # it need not span a clip
    _model(preset, chosen, init, 2)  # refuses a bad shape before the data is read
    # What trained the model that this one starts from is not held out either.
    inherited = [record.split for record in read_records(parent, init).values()] or [None]
    begun = read_records(read_json(run_file), out) if run_file.exists() and not overwrite else {}
    by_speaker = all(record.splits_speakers for record in begun.values())
    options = ReadOptions(columns or {}, group_by, media, splits_speakers=by_speaker)
    sets = _load_all(tasks, sources, options, chosen)

    clips = [one.splits["train"] for one in sets]
    sampler = Sampler(clips, recipe.batch_size, recipe.seed, whole_loss=chosen.whole_loss)
    model = _model(preset, chosen, init, max(one.task.most_frames for one in sets) - 1)
    if init is None:
        numbers = (recipe.batch_size * step for step in range(_SAMPLE_CLIPS))
        model.adapt_to(torch.cat([sampler(number)["frames"] for number in numbers]) / 255)
    if recipe.workers is None:
        recipe = replace(recipe, workers=2 * any(one.is_slow for one in clips))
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
        epoch=len(clips) * max(map(len, clips)),
        device=device,
        overwrite=overwrite,
    )


def resolve_settings(
    preset: str, tasks: Sequence[Task], given: Mapping[str, Any], *, is_new: bool
) -> Settings:
    """The preset, the task's changes to it, and the user's. An `init` model keeps its own shape."""
    check_choice("preset", preset, _PRESETS)
    model, recipe = ({f.name for f in dataclasses.fields(k)} for k in (PSViTConfig, Recipe))
    codecs = set().union(*map(settings_of, tasks))
    known = sorted((model | recipe | codecs | {"loss_on"}) - {*_FIXED})
    for name in given:
        check_choice("setting", name, known)
    values = dict(_PRESETS[preset])
    if preset == "thesis":
        values["batch_size"] = min(_THESIS_BATCHES.get(task.name, 16) for task in tasks)
    elif len(tasks) == 1:
        answer = with_settings(tasks[0], {k: x for k, x in given.items() if k in codecs}).answer
        # A narrow model cannot carry a picture's detail, so it draws over the input's frame.
        values |= {"stem_lag": answer.most_frames, "pixel_skip": True} if answer.redraws else {}
        values |= tasks[0].tiny
    elif not any(task.answer.redraws for task in tasks):
        values |= _JOINT
    dropped = [*(_BUDGETS if given.keys() & _BUDGETS else ()), *(() if is_new else model)]
    values = {name: x for name, x in values.items() if name not in dropped} | dict(given)
    if (loss_on := values.get("loss_on", "answer")) not in ("answer", "all"):
        raise InputError(f"loss_on must be answer or all, not {loss_on!r}.")
    parts = [{k: v for k, v in values.items() if k in names} for names in (model, recipe, codecs)]
    return Settings(parts[0], Recipe.preset(preset, **parts[1]), parts[2], loss_on == "all")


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
        sets.append(load_data(with_settings(task, chosen.codecs), source, own, chosen.recipe.seed))
    if options.group_by and not any(e.group for one in sets for e in one.splits["train"].examples):
        raise InputError(f"None of the data has a {options.group_by} to group by.")
    for one in sets:
        main, sizes = one.task.metrics.main, (f"{n:,} {name}" for name, n in one.sizes().items())
        lines = [f"{one.task.name}: {', '.join(sizes)}."]
        lines += [f"{sum(n.values()):,} with {kind}." for kind, n in one.changes().items()]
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
        count = max(1, int(_VALIDATION_FRAMES / clips.lengths.sum(axis=1).mean()))
        found = predictions(model, clips, subsample(range(len(clips)), count))
        score = float(metrics.summary([prediction.judged for prediction in found])[metrics.main])
        figures[f"{one.task.name}/{metrics.main}"] = score
        shortfalls.append(1 - score / metrics.scale)
    return psvit.Validation(float(np.mean(shortfalls)), figures)
