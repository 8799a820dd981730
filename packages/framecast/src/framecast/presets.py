"""The settings of a run: a preset, the task's own changes to it, and the user's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from framecast._common.errors import InputError, unknown
from framecast.tasks.task import Task, configured, settings_of
from psvit import PSViTConfig, Recipe

_COMMON = {"noise": "none", "self_feeding": 0.0, "loss_power": 1.0}
_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "tiny": {
        "patch_size": 16,
        "width": 96,
        "heads": 3,
        "head_dim": 32,
        "ffn_dim": 192,
        "global_layers": 2,
        "ffns": 2,
        "stem_frames": 1,
        "stem_overlap": 0,
        "steps": 3000,
        "batch_size": 32,
        "learning_rate": 5e-3,
        **_COMMON,
    },
    "thesis": {
        "dropout": 0.1,
        "loss": "ms-ssim",
        "optimiser": "adamw",
        "learning_rate": 3e-4,
        "weight_decay": 0.01,
        "epochs": 100,
        "pad": True,
        "augment": False,
        "feed_colour": True,
        **_COMMON,
    },
}
# Tasks that take turns disturb each other less with larger batches at a lower rate.
_JOINT = {"patch_size": 32, "batch_size": 64, "learning_rate": 3e-3}
_THESIS_BATCHES = {"image-classification": 128, "audio-classification": 256, "tracking": 8}
_BUDGETS = ("steps", "minutes", "epochs")
_FIXED = ("image_size", "channels", "output", "extra_frames")


@dataclasses.dataclass(frozen=True)
class Settings:
    model: dict[str, Any]
    recipe: Recipe
    codecs: dict[str, Any]
    whole_loss: bool


def settings_for(
    preset: str, tasks: Sequence[Task], given: Mapping[str, Any], *, is_new: bool
) -> Settings:
    """A model that is not new keeps its shape, but for what is `given`."""
    if preset not in _PRESETS:
        raise unknown("preset", preset, _PRESETS)
    model, recipe = ({f.name for f in dataclasses.fields(k)} for k in (PSViTConfig, Recipe))
    codecs = set().union(*map(settings_of, tasks))
    known = sorted((model | recipe | codecs | {"loss_on"}) - {*_FIXED})
    for name in given:
        if name not in known:
            raise unknown("setting", name, known)
    values = dict(_PRESETS[preset])
    given_to_codecs = {name: value for name, value in given.items() if name in codecs}
    if preset == "thesis":
        values["batch_size"] = min(_THESIS_BATCHES.get(task.name, 16) for task in tasks)
    elif len(tasks) == 1:
        answer = configured(tasks[0], given_to_codecs).answer
        # A narrow model cannot carry a picture's detail, so it draws over the input's frame.
        values |= {"stem_lag": answer.most_frames, "pixel_skip": True} if answer.redraws else {}
        values |= tasks[0].tiny
    elif not any(task.answer.redraws for task in tasks):
        values |= _JOINT
    dropped = [*(_BUDGETS if given.keys() & _BUDGETS else ()), *(() if is_new else model)]
    values = {name: x for name, x in values.items() if name not in dropped} | dict(given)
    if values.get("loss_on", "answer") not in ("answer", "all"):
        raise InputError(f"loss_on must be answer or all, not {values['loss_on']!r}.")
    parts = [{k: v for k, v in values.items() if k in names} for names in (model, recipe, codecs)]
    return Settings(
        parts[0], Recipe.preset(preset, **parts[1]), parts[2], values.get("loss_on") == "all"
    )
