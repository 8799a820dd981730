"""The `auto` preset: which of the small presets suits the data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from psvit._common.errors import InputError, note
from psvit.config import BUDGETS, PSViTConfig, Recipe
from psvit.data.clips import Clip, Data, Transform
from psvit.parts.scheme import is_whole_state
from psvit.parts.sprites import Sprites
from psvit.parts.stencil import outruns

_REASONS = {
    "fields": ", since the data is float fields",
    "video": ", since the frames are textured",
    "object": ", since one object moves",
}
_SAMPLE_CLIPS = 32
# Nearly every pixel of a camera's frame differs from its neighbour. Few of a drawing's do.
_TEXTURED_SHARE = 0.6
_GAP = 3  # in frames: enough for a slow object to leave a trace
_MOSTLY = 0.75
_SPRITE_FRAMES, _SPRITE_VALUES = 32, 2**22  # of a window, and of the sample
_MOST_SPRITES, _MOST_UNEXPLAINED, _MOST_MISDRAWN = 8, 0.08, 0.1
_MOST_SCENERY = 0.5  # in area, over that of what moves
_MOST_MOVING = 0.5  # of the frame
_LEAST_STEPS = 500
_GOLDEN = (5**0.5 - 1) / 2
# These settings mean the same in every preset.
_NEUTRAL = {"image_size", "channels", "context", "window", "actions", "crop", "backend", "dropout"}
_FOR_PIXELS = {"loss", "noise", "noise_share"}  # these mean nothing to sprites


def sample_windows(clips: Sequence[Clip], length: int, count: int = _SAMPLE_CLIPS) -> list[Clip]:
    """Spread over the clips and along them, since an opening is seldom typical."""
    windows = []
    for number in range(count):
        clip, share = clips[number * len(clips) // count], number * _GOLDEN % 1
        start = clip.start + int(share * (clip.length - length))
        windows.append(replace(clip, start=start, length=length))
    return windows


def sprite_windows(clips: Sequence[Clip], config: PSViTConfig) -> list[Clip]:
    """Long enough for an object to turn, leave or arrive, and so to show that it is no sprite."""
    length = min(_SPRITE_FRAMES, sorted(clip.length for clip in clips)[len(clips) // 2])
    count = _SPRITE_VALUES // (length * config.channels * config.size[0] * config.size[1])
    long = [clip for clip in clips if clip.length >= length]
    apart = sum(clip.length // length for clip in long)  # the same frames again would prove nothing
    windows = sample_windows(long, length, min(max(count, _SAMPLE_CLIPS), 4 * _SAMPLE_CLIPS, apart))
    return sorted(windows, key=lambda x: (x.name, x.start))  # so that the last can be held out


def suited(
    data: Data,
    clips: Sequence[Clip],
    config: PSViTConfig,
    shape: Mapping[str, Any],
    training: Mapping[str, Any],
) -> tuple[str, PSViTConfig]:
    """The preset and its config. `config` is `tiny`'s for these clips, with the given `shape`."""
    if config.pixel_skip or config.stem_lag or shape.get("stencil_filters") == 0:
        return "tiny", config
    preset = _for_patches(clips, config, shape)
    is_free = shape.keys() <= _NEUTRAL - {"window"} and not training.keys() & _FOR_PIXELS
    if is_free and preset != "fields" and not data.is_sequential:
        frames = _sprite_sample(clips, config)
        count = 0 if _has_own_scenery(frames) else _drawable_objects(frames, config)
        if count:
            what = "one rigid object moves" if count == 1 else f"up to {count} rigid objects move"
            note(f"The preset is sprites, since {what} on a still background.")
            return "sprites", replace(with_preset(config, "sprites", shape), sprites=count)
    note(f"The preset is {preset}{_REASONS.get(preset, '')}.")
    return preset, with_preset(config, preset, shape)


def _for_patches(clips: Sequence[Clip], config: PSViTConfig, given: Mapping[str, Any]) -> str:
    if config.output == "linear":
        return "fields"
    length = 1 + min(_GAP, config.context)
    frames = Transform.of(config).stack(sample_windows(clips, length), 0, length)
    if textured_share(frames[:, 0]) > _TEXTURED_SHARE:
        # A simulation, which knows its objects' tracks, is shaded rather than filmed. And a
        # stencil cannot follow a fast pan.
        is_fast = outruns(frames[:, :2], config.stencil_radius)
        return "tiny" if clips[0].tracks or is_fast else "video"
    shape = PSViTConfig.preset("object")
    fits = given.keys() <= _NEUTRAL and config.size == (shape.patch_size << shape.merges,) * 2
    is_long = np.median([clip.length for clip in clips]) >= 4 * config.context
    is_one = np.quantile([*map(moving_objects, frames)], _MOSTLY, method="higher") == 1
    return "object" if fits and is_long and is_one and not config.actions else "tiny"


def _sprite_sample(clips: Sequence[Clip], config: PSViTConfig) -> Tensor:
    windows = sprite_windows(clips, config)
    return Transform.of(config).stack(windows, 0, windows[0].length)


def _has_own_scenery(frames: Tensor) -> bool:
    """Whether what is still differs between clips. It may be a maze, which sprites cannot see."""
    change = (frames.amax(dim=1) - frames.amin(dim=1)).amax(dim=1)
    least, first = change.flatten(1).amax(dim=1).quantile(0.75) / 4, frames[:, 0]
    is_other = (first - first.median(dim=0).values).abs().amax(dim=1) > least
    still, moving = ((is_other & x).sum(dim=(1, 2)) for x in (change < least, change >= least))
    return bool((still / moving.clamp(min=1)).median() > _MOST_SCENERY)


def _drawable_objects(frames: Tensor, config: PSViTConfig) -> int:
    """The most objects in any of the clips, or 0 if sprites do not draw the clips well."""
    changes = (frames[:, -1] - frames[:, 0]).abs().amax(dim=1)
    if (changes > changes.max() / 10).float().mean() > _MOST_MOVING:
        return 0  # as with a moving camera, on which tracking would be slow to fail
    shape = {"image_size": config.size, "channels": config.channels, "sprites": _MOST_SPRITES + 1}
    sprites = Sprites(PSViTConfig.preset("sprites", **shape))
    scene = sprites.fit(frames)
    count = int((scene.paths[:, 0, :, 4] > 0).sum(dim=1).max())
    is_close = sprites.unexplained(frames, scene).mean() < _MOST_UNEXPLAINED
    is_whole = sprites.misdrawn(frames, scene).float().mean() <= _MOST_MISDRAWN
    return count if is_close and is_whole and count <= _MOST_SPRITES else 0


def counted_sprites(clips: Sequence[Clip], config: PSViTConfig) -> int:
    """For a user who names the preset."""
    if not (count := _drawable_objects(_sprite_sample(clips, config), config)):
        note(f"These clips do not look like sprites. The model will follow {config.sprites}.")
    return count or config.sprites


def check_sprites(sample: Tensor, config: PSViTConfig, trained: object) -> None:
    """Refuse to fine-tune a model with sprites on what it could never draw."""
    if not 0 < _drawable_objects(sample, config) <= config.sprites:
        raise InputError(
            f"{trained} moves rigid objects on a still background, {config.sprites} at most, and "
            "these clips show something else. Train without --init, or from a run that had "
            "--preset tiny."
        )


def frames_needed(clips: Sequence[Clip], config: PSViTConfig) -> int:
    """The `stem_frames` of a new model of fields."""
    length = config.context + 1
    if is_whole_state(Transform.of(config).stack(sample_windows(clips, length), 0, length)):
        note("One frame settles the next, so stem_frames is 1.")
        return 1
    return config.stem_frames


def preset_of(trained: PSViTConfig) -> str:
    """The preset whose recipe suits a model that is being fine-tuned."""
    if trained.sprites:
        return "sprites"
    if trained.stencil_filters:
        return "fields" if trained.output == "linear" else "video"
    return "object" if trained.reach > trained.context else "tiny"


def with_preset(config: PSViTConfig, preset: str, given: Mapping[str, Any]) -> PSViTConfig:
    """Turn a config that came from `tiny` into that of another preset."""
    tiny, other = (asdict(PSViTConfig.preset(name)) for name in ("tiny", preset))
    changes = {name: x for name, x in other.items() if x != tiny[name] and name not in given}
    if config.time_positions != "rotary":
        changes.pop("window", None)
    return replace(config, **changes)


def recipe_for(preset: str, clips: Sequence[Clip], given: Mapping[str, Any]) -> Recipe:
    """Without a budget, footage gets a step for each frame, within the preset's own."""
    recipe = Recipe.preset(preset, **given)
    if preset != "video" or not recipe.steps or given.keys() & BUDGETS:
        return recipe
    frames = sum(clip.length for clip in clips)
    return replace(recipe, steps=min(recipe.steps, max(_LEAST_STEPS, frames)))


def textured_share(frames: Tensor) -> float:
    """Of the pixels of (N, C, H, W), those that differ from the one before or above them."""
    steps = torch.maximum(frames.diff(dim=3)[:, :, 1:].abs(), frames.diff(dim=2)[..., 1:].abs())
    return float((steps.amax(dim=1) > 0.5 / 255).float().mean())


def moving_objects(clip: Tensor) -> int:
    """The number of places that brighten strongly between the ends of (T, C, H, W)."""
    change = (clip[-1] - clip[0]).amax(dim=0).numpy()
    # An object's leading edge is thin, and may be broken.
    edges = scipy.ndimage.maximum_filter(change > max(change.max() / 2, 0.02), 2)
    return int(scipy.ndimage.label(edges, np.ones((3, 3)))[1])
