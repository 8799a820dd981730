"""The presets, and how a task's settings and the user's change them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from framecast._common.errors import InputError, check_choice
from framecast.codecs.boxes import Boxes
from framecast.tasks import (
    CONVOLUTIONAL,
    WHOLE_FRAMES,
    Task,
    is_built_in,
    search_of,
    settings_of,
    with_settings,
)
from framecast.tracking.windows import VIEWS
from psvit import PSViTConfig, Recipe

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
_THESIS_BATCHES = {"image-classification": 128, "audio-classification": 256, "tracking": 8}
_BUDGETS = ("steps", "minutes", "epochs")
_FIXED: tuple[str, ...] = ("image_size", "channels", "output", "extra_frames")
_FIXED += ("fields", "units", "time_step", "extent", "crop", "constants", "actions", "masked")


@dataclasses.dataclass(frozen=True)
class Settings:
    model: dict[str, Any]
    recipe: Recipe
    codecs: dict[str, Any]  # the preset's and the user's, which hold for every task
    own_codecs: dict[str, dict[str, Any]]  # by task, what it changes in the preset
    whole_loss: bool
    is_balanced: bool  # or else several tasks take equal turns

    def applied_to(self, task: Task) -> Task:
        return with_settings(task, self.own_codecs.get(task.name, {}) | self.codecs)


def resolve_settings(
    preset: str,
    tasks: Sequence[Task],
    given: Mapping[str, Any],
    *,
    parent: Mapping[str, Any] = {},
    begun: Mapping[str, Any] = {},
) -> Settings:
    """The preset, the tasks' changes to it, and the user's.

    `parent` is the run.json of a model to start from, which keeps its own shape. `begun` is that
    of a run to resume.
    """
    check_choice("preset", preset, _PRESETS)
    model, recipe = ({f.name for f in dataclasses.fields(k)} for k in (PSViTConfig, Recipe))
    codecs = set().union(*map(settings_of, tasks))
    known = sorted((model | recipe | codecs | {"loss_on"}) - {*_FIXED})
    for name in given:
        check_choice("setting", name, known)
    values, own = dict(_PRESETS[preset]), dict[str, dict[str, Any]]()
    is_earlier = begun and "stem_depth" not in begun["model"]  # `tiny` was another model then
    if preset == "thesis":
        values["batch_size"] = min(_THESIS_BATCHES.get(task.name, 16) for task in tasks)
    elif is_earlier:
        values = dataclasses.asdict(PSViTConfig()) | begun["model"] | begun["recipe"]
        values = {name: x for name, x in values.items() if name in known}
        if len(tasks) == 1 and not is_built_in(tasks[0]):  # its codecs' settings were the run's
            values = dict(tasks[0].tiny) | values
    else:
        shape = {"stem_frames": 1, **parent["model"]} if parent else {}
        own = {task.name: _own_codecs(task, shape | dict(given)) for task in tasks}
        asked = {name: x for name, x in given.items() if name in codecs}
        values |= _tiny_for([with_settings(x, own[x.name] | asked) for x in tasks])
        if values.get("stem_depth") and not _suits_convolutions(given):
            values |= {"stem_depth": 0, "stem_filters": 0}
    dropped = [*(_BUDGETS if given.keys() & _BUDGETS else ()), *(model if parent else ())]
    values = {name: x for name, x in values.items() if name not in dropped} | dict(given)
    if (loss_on := values.get("loss_on", "answer")) not in ("answer", "all"):
        raise InputError(f"loss_on must be answer or all, not {loss_on!r}.")
    parts = [{k: v for k, v in values.items() if k in names} for names in (model, recipe, codecs)]
    made, is_balanced = Recipe.preset(preset, **parts[1]), preset == "tiny" and not is_earlier
    return Settings(parts[0], made, parts[2], own, loss_on == "all", is_balanced)


def stem_sees_input(model: Mapping[str, Any], task: Task) -> bool:
    """Whether this model's embedding of one frame holds all that the next is drawn from."""
    if search_of(task):
        return bool(model.get("stem_frames", 1) > VIEWS)
    return bool(model.get("stem_lag")) and task.answer.redraws


def _own_codecs(task: Task, shape: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: x for name, x in task.tiny.items() if name in settings_of(task)}
    frames = shape.get("stem_frames")
    if isinstance(task.answer, Boxes) and isinstance(frames, int) and frames <= VIEWS:
        own["search"] = 0.0  # the model could not compare its windows
    return own


def _tiny_for(tasks: Sequence[Task]) -> dict[str, Any]:
    """The model and the recipe."""
    if len(tasks) > 1:
        is_plain = not any(task.answer.redraws for task in tasks)
        searches = CONVOLUTIONAL | {"stem_frames": VIEWS + 1} if any(map(search_of, tasks)) else {}
        return dict(CONVOLUTIONAL) if is_plain else searches
    (task,) = tasks
    values = {name: x for name, x in task.tiny.items() if name not in settings_of(task)}
    if search_of(task) or not task.answer.redraws:
        return values
    # A narrow model cannot carry a picture's detail, so it draws over the input's frame.
    redrawing = {"stem_lag": task.answer.most_frames, "pixel_skip": True}
    return redrawing | (WHOLE_FRAMES if isinstance(task.answer, Boxes) else values)


def _suits_convolutions(given: Mapping[str, Any]) -> bool:
    patch = given.get("patch_size", 16)
    return given.get("stem_filters") != 0 and not (isinstance(patch, int) and patch % 16)
