"""A look at a sample of the fields, for values that would be lost on their way to a model."""

from collections.abc import Iterator, Sequence

import numpy as np

from psvit._common.errors import InputError, note
from psvit.config import PSViTConfig
from psvit.data.clips import Array, Clip, channel_order
from psvit.data.packing import Limited, narrowed

_SAMPLED_CLIPS = 8
_MOST_FLAGS = 32  # values outside a valid range are codes, such as for land, and so are few
_MOST_ROUNDING = 0.01  # of a field's variation
_NOISE = 1e-12  # a field that varies by less than this share of its size is constant


def check_values(clips: Sequence[Clip], config: PSViTConfig) -> None:
    """Say what valid ranges mask, and refuse a field of which nothing is left."""
    if config.output != "linear":
        return
    taken, said = {*config.fields, *config.constants}, set()
    for clip in _spread(clips):
        for limited in clip.limited:
            is_taken = not (config.fields and limited.channels) or taken & {*limited.channels}
            if is_taken and (remark := _masked(limited, clip)) and limited.name not in said:
                said.add(limited.name)
                note(remark)
    is_empty = np.ones(config.channels, bool)
    for clip in clips:
        for frames in _frames(clip, config, 0, 1), _frames(clip, config, 1, clip.length):
            for block in frames:
                if not (is_empty := is_empty & np.isnan(block).all(axis=(0, 2, 3))).any():
                    return
    raise InputError(
        f"Every value of {_name(config, clips[0], int(is_empty.argmax()))} in {clips[0].name} is "
        "missing. Check its fill value, or train without it: --fields names those to take."
    )


def check_precision(clips: Sequence[Clip], config: PSViTConfig) -> None:
    """A model learns in float32, which flattens a small change on a large offset."""
    if config.output != "linear":
        return
    changing, fixed = [], []
    for clip in _spread(clips):
        times = sorted({0, min(1, clip.length - 1), clip.length // 2, clip.length - 1})
        frames = [block for time in times for block in _frames(clip, config, time, time + 1)]
        changing.append(_squares(np.concatenate(frames), (0,)))
        if config.constants and clip.constants:
            order = channel_order(config.constants, clip.variables.constants)
            fixed.append(_squares(clip.constants()[None, order], (2, 3)))
    names = [_name(config, clips[0], channel) for channel in range(config.channels)]
    for labels, squares in ((names, changing), (config.constants, fixed)):
        roots = np.sqrt(np.mean(squares, axis=0)).T if squares else ()
        for name, (size, variation, rounding) in zip(labels, roots, strict=False):
            if _NOISE * size < variation < rounding / _MOST_ROUNDING:
                raise InputError(
                    f"In {clips[0].name}, {name} varies by about {variation:.2g} at a size of "
                    f"{size:.6g}, and a model's float32 would round it by {rounding:.2g}. Subtract "
                    "its mean first. If that variation is of no interest, store it as float32."
                )


def _spread(clips: Sequence[Clip]) -> Sequence[Clip]:
    return clips[:: -(-len(clips) // _SAMPLED_CLIPS)]


def _frames(clip: Clip, config: PSViTConfig, start: int, stop: int) -> Iterator[Array]:
    order = channel_order(config.fields, clip.variables.names)
    for block in clip.blocks(clip.start + start, clip.start + stop) if start < stop else ():
        yield block[:, order]


def _name(config: PSViTConfig, clip: Clip, channel: int) -> str:
    names = config.fields or clip.variables.names
    return names[channel] if names else f"channel {channel}"


def _masked(limited: Limited, clip: Clip) -> str | None:
    values, (low, high) = limited.sample(), limited.limits
    known = values[np.isfinite(values)]
    if not len(outside := known[(known < low) | (known > high)]):
        return None
    share = len(outside) / len(known)
    remark = (
        f"{clip.name}: {100 * share:.3g}% of a sample of {limited.name} lies outside its valid "
        f"range, {low:g} to {high:g}"
    )
    if share > 0.5 and len(np.unique(outside)) > _MOST_FLAGS:
        raise InputError(
            f"{remark}: it runs from {known.min():g} to {known.max():g}. xarray keeps valid_range, "
            "valid_min and valid_max when values are converted or unpacked. Delete those "
            "attributes, or correct them."
        )
    return f"{remark}, and is read as missing."


def _squares(values: Array, along: tuple[int, ...]) -> Array:
    """(3, C): the mean squares of (T, C, H, W), of its variation, and of its rounding."""
    if values.dtype.itemsize <= 4:
        return np.zeros((3, values.shape[1]))
    known = np.abs(values) < np.finfo(np.float32).max
    values = np.where(known, values, 0)
    mean = values.sum(along, keepdims=True) / np.maximum(known.sum(along, keepdims=True), 1)
    parts = values, (values - mean) * known, values - narrowed(values)
    sums = np.array([np.square(part).sum(axis=(0, 2, 3)) for part in parts])
    return np.asarray(sums / np.maximum(known.sum(axis=(0, 2, 3)), 1))
