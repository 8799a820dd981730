"""Clips that come from Python: an array, a `Dataset` or an iterable."""

import functools
import hashlib
import itertools
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from psvit._common.errors import InputError, note
from psvit._common.progress import with_progress
from psvit.data import actions
from psvit.data.clips import FIRST_TIMING_EXAMPLE, Array, Clip, Data, Variables
from psvit.data.packing import narrowed, widened

_STREAM_HELD_OUT = 32


def as_array(values: Any) -> Array:
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind == "f":
        return np.asarray(values.filled(np.nan))
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def _frames_of(item: Any, label: str) -> Array:
    """The clip in an item of the user's: itself, its `frames`, or the first of a pair."""
    if isinstance(item, Mapping):
        item = item.get("frames")
    is_pair = isinstance(item, tuple | list) and item and np.ndim(item[0]) == 4
    item = item[0] if is_pair else getattr(item, "frames", item)
    frames = as_array(item)
    if frames.ndim == 4 and frames.shape[3] in (1, 3) and frames.shape[1] > 4:
        frames = frames.transpose(0, 3, 1, 2)
    is_pixels = frames.dtype == np.uint8 and frames.shape[1:2] in ((1,), (3,))
    if frames.ndim != 4 or not frames.size or not (is_pixels or frames.dtype.kind == "f"):
        raise InputError(
            f"{label} must be (T, C, H, W) of floats, or of grey or RGB uint8, or hold that as "
            f"`frames`; got {frames.dtype} of shape {frames.shape}."
        )
    return frames if frames.dtype == np.uint8 else widened(frames)


def _item_blocks(items: Any, index: int, label: str, start: int, stop: int) -> list[Array]:
    return [_frames_of(items[index], label)[start:stop]]


def dataset_clips(items: Any, label: str) -> list[Clip]:
    """Each item is read once here, for its length, its hash and whether it holds pixels."""
    if not len(items):
        raise InputError(f"The {label} is empty.")
    clips = []
    for index in with_progress("Reading", range(len(items))):
        clips.append(_item_clip(items, index, f"Item {index} of the {label}"))
    is_fields = any(clip.is_fields for clip in clips)
    if not is_fields and clips[0].constants:
        note(f"The {label} holds pixels, so its constants are not read: they go with float fields.")
    return [replace(clip, is_fields=is_fields) for clip in clips]


def _item_clip(items: Any, index: int, name: str) -> Clip:
    item = items[index]
    frames = narrowed(_frames_of(item, name))
    length, channels, height, width = frames.shape
    is_pixels = frames.dtype == np.uint8 or 0 <= frames.min() <= frames.max() <= 1
    blocks = functools.partial(_item_blocks, items, index, name)
    clip = Clip(name, (channels, height, width), length, blocks, parameters=_parameters_of(item))
    if _part_of(item, "actions") is not None:
        opened = functools.partial(_item_part, items, index, "actions")
        (clip,) = actions.with_actions([clip], opened, f"`actions` in {name.lower()}")
    if (constants := _part_of(item, "constants")) is not None:
        if constants.ndim != 3 or constants.shape[1:] != (height, width):
            raise InputError(
                f"{name} needs constants of (K, {height}, {width}), not {constants.shape}."
            )
        variables = Variables(constants=tuple(f"constant_{k}" for k in range(len(constants))))
        read = functools.partial(_item_part, items, index, "constants")
        clip = replace(clip, variables=variables, constants=read)
    is_fields = not (is_pixels and channels in (1, 3))
    return replace(
        clip, digest=hashlib.sha256(frames.tobytes()).hexdigest()[:16], is_fields=is_fields
    )


def _part_of(item: Any, key: str) -> Array | None:
    values = item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
    found = None if values is None else as_array(values).astype(np.float32)
    return found if found is not None and found.size else None


def _item_part(items: Any, index: int, key: str) -> Any:
    return _part_of(items[index], key)


def _parameters_of(item: Any) -> dict[str, float]:
    """The single numbers among an item's `parameters`."""
    given = item.get("parameters") if isinstance(item, Mapping) else None
    values = given.items() if isinstance(given, Mapping) else ()
    scalars = {name: x.item() if getattr(x, "ndim", None) == 0 else x for name, x in values}
    return {str(name): float(x) for name, x in scalars.items() if isinstance(x, numbers.Real)}


class Stream:
    """An iterable read in order. Its first items validate, and a resume reads it from the start."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._iterator = items, iter(items)
        self._first = list(itertools.islice(self._iterator, _STREAM_HELD_OUT))
        self._item, self._read = None, 0

    def data(self) -> Data:
        clips = dataset_clips(self._first, "stream")
        return Data({"train": clips, "val": clips}, self._example, is_sequential=True)

    def _example(self, number: int, length: int) -> Clip:
        wanted = number % 2**40
        is_real = wanted < FIRST_TIMING_EXAMPLE
        while is_real and self._read <= wanted:
            self._item, self._read = self._next(), self._read + 1
        item = self._item if is_real else self._first[wanted % len(self._first)]
        clip = _item_clip([item], 0, f"Item {wanted} of the stream")
        if clip.length < length:
            raise InputError(f"{clip.name} has {clip.length} of {length} frames.")
        start = int(np.random.default_rng(number).integers(clip.length - length + 1))
        return replace(clip, start=start, length=length)

    def _next(self) -> Any:
        for _ in range(2):
            if (item := next(self._iterator, None)) is not None:
                return item
            self._iterator = itertools.islice(self._items, _STREAM_HELD_OUT, None)
        raise InputError(
            f"The stream ran out after {self._read + len(self._first):,} clips. Give an endless "
            f"one, or one of over {_STREAM_HELD_OUT} that can be read again."
        )
