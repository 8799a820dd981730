"""The settings of a model that its data decides."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from psvit._common.errors import note
from psvit.config import PSViTConfig
from psvit.data import alignment, values
from psvit.data.clips import Clip, Data, Transform

_SAMPLED_CLIPS, _SAMPLED_FRAMES = 32, 4


def model_settings(clips: Sequence[Clip], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its channels, and of what comes with its frames. `given` may choose `fields`."""
    first, actions = clips[0], next((clip.actions.width for clip in clips if clip.actions), 0)
    if not first.is_fields:
        channels = max(clip.shape[0] for clip in clips)
        return {"channels": channels, "output": "sigmoid", "actions": actions}
    variables, chosen = first.variables, given.get("fields")
    names = tuple(chosen) if isinstance(chosen, list | tuple) else variables.names
    units = dict(zip(variables.names, variables.units, strict=False))
    return {
        "channels": len(names) or first.shape[0],
        "output": "linear",
        "actions": actions,
        "fields": names,
        "units": tuple(units.get(name, "") for name in names) if any(units.values()) else (),
        "constants": variables.constants,
        "periodic": variables.periodic,
        "time_step": variables.time_step,
        "extent": alignment.extent_of(first),
        "masked": _has_gaps(clips),
    }


def tuned_settings(trained: PSViTConfig, clips: Sequence[Clip]) -> dict[str, Any]:
    """Those that fine-tuning changes. The weights decide the rest."""
    if not clips[0].is_fields:
        return {"channels": max(trained.channels, *(clip.shape[0] for clip in clips))}
    names = clips[0].variables.names
    is_known = bool(trained.fields) and set(trained.fields) <= set(names)
    found = model_settings(clips, {"fields": trained.fields} if is_known else {})
    if found["channels"] != trained.channels or trained.output != "linear":
        return {}  # `Transform.check` says what does not fit
    if trained.fields and names and not is_known:
        note(f"The model's {', '.join(trained.fields)} become {', '.join(names)}, in that order.")
    changed = ["fields", "units", "time_step"]
    if found["periodic"] != "none" or alignment.is_regional(clips[0]):
        changed.append("periodic")
    if not (trained.extent and alignment.fits(clips[0], trained.extent)):
        changed.append("extent")
    return {name: found[name] for name in changed}


def framed(
    config: PSViTConfig, data: Data, given: Mapping[str, Any], *, is_new: bool
) -> PSViTConfig:
    """Decide whether frames are cropped, make room to pad a grid, and say what the model takes."""
    sizes = list({clip.shape[1:] for clip in data.clips()})
    if config.output == "linear":
        roomy = Transform.of(replace(config, masked=True))
        is_padded = is_new and any(any(roomy.regridding(size).padded) for size in sizes)
        found = {"crop": False, "masked": config.masked or is_padded}
    else:
        # Rounding to whole patches is no reason to lose a video's edges.
        is_rounded = len(sizes) == 1 and "image_size" not in given and not data.is_square
        is_cropped = Transform.of(replace(config, crop=True)).is_cropped(sizes[0])
        found = {"crop": not (is_rounded and is_cropped)}
    changes: dict[str, Any] = {name: x for name, x in found.items() if name not in given}
    facts = {
        "Fields": ", ".join(config.fields),
        "Constant fields": ", ".join(config.constants),
        "Periodic axes": " and ".join(config.periodic) * (config.periodic != "none"),
        "Numbers in an action": config.actions,
    }
    if said := " ".join(f"{name}: {value}." for name, value in facts.items() if value):
        note(said)
    return replace(config, **changes)


def check_fields(clips: Sequence[Clip], config: PSViTConfig) -> None:
    """What `Transform.check` cannot tell from shapes and names: their grid and their values."""
    alignment.check_grids(clips, config)
    values.check_values(clips, config)


def _has_gaps(clips: Sequence[Clip]) -> bool:
    if any(clip.variables.may_have_gaps for clip in clips):
        return True
    for clip in clips[:: max(1, len(clips) // _SAMPLED_CLIPS)]:
        times = np.linspace(0, clip.length - 1, _SAMPLED_FRAMES).astype(int).tolist()
        blocks = [block for time in times for block in clip.blocks(time, time + 1)]
        if any(
            np.isnan(x).any() for x in (*blocks, *([clip.constants()] if clip.constants else ()))
        ):
            return True
    return False
