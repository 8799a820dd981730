"""What the user may give as data: a path, an array, a `Dataset` or an iterable of clips."""

import functools
import hashlib
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from psvit._common.errors import InputError
from psvit._common.progress import progress_bar
from psvit.data.arrays import in_usual_order
from psvit.data.clips import FIRST_REHEARSED, UNSPLIT, Clip, Data
from psvit.data.finding import find_clips
from psvit.data.tracks import Array

Source = Any
_STREAM_HELD_OUT = 32


def open_source(source: Source, *, fps: float | None = None, axes: str | None = None) -> Data:
    if isinstance(source, Data):
        return replace(source)
    if isinstance(source, str | Path):
        return find_clips(Path(os.path.expanduser(source)), fps=fps, axes=axes)
    if axes is not None:
        source = in_usual_order(np.asarray(source), axes)
    if hasattr(source, "__len__") and not isinstance(source, IterableDataset):
        return Data({UNSPLIT: dataset_clips(source, "data set")})
    if not isinstance(source, Iterable):
        raise InputError(
            f"Data must be a path, or hold or yield clips; got {type(source).__name__}."
        )
    return Stream(source).data()


def source_name(source: Source) -> str:
    """Without its folders, which would go wherever a report or an export goes."""
    if isinstance(source, str | Path):
        return Path(source).absolute().name
    return source.name if isinstance(source, Data) else type(source).__name__


def frames_of(item: Any, label: str) -> Array:
    """The clip in an item of the user's: itself, its `frames`, or the first of a pair."""
    if isinstance(item, Mapping):
        item = item.get("frames")
    is_pair = isinstance(item, tuple | list) and item and np.ndim(item[0]) == 4
    item = item[0] if is_pair else getattr(item, "frames", item)
    frames = item.detach().cpu().numpy() if isinstance(item, Tensor) else np.asarray(item)
    if frames.ndim == 4 and frames.shape[3] in (1, 3) and frames.shape[1] > 4:
        frames = frames.transpose(0, 3, 1, 2)
    is_pixels = frames.dtype == np.uint8 and frames.shape[1:2] in ((1,), (3,))
    if frames.ndim != 4 or not frames.size or not (is_pixels or frames.dtype.kind == "f"):
        raise InputError(
            f"{label} must be (T, C, H, W) of floats, or of grey or RGB uint8, or hold that as "
            f"`frames`; got {frames.dtype} of shape {frames.shape}."
        )
    return frames if frames.dtype == np.uint8 else frames.astype(np.float32)


def _item_blocks(items: Any, index: int, label: str, start: int, stop: int) -> list[Array]:
    return [frames_of(items[index], label)[start:stop]]


def dataset_clips(items: Any, label: str) -> list[Clip]:
    """Each item is read once here, for its length, its hash and whether it holds pixels."""
    if not len(items):
        raise InputError(f"The {label} is empty.")
    clips = []
    with progress_bar("Reading", len(items)) as advance:
        for index in range(len(items)):
            item, name = items[index], f"Item {index} of the {label}"
            frames = frames_of(item, name)
            length, channels, height, width = frames.shape
            is_pixels = frames.dtype == np.uint8 or 0 <= frames.min() <= frames.max() <= 1
            clip = Clip(
                name,
                (channels, height, width),
                length,
                functools.partial(_item_blocks, items, index, name),
                digest=hashlib.sha256(frames.tobytes()).hexdigest()[:16],
                is_fields=not (is_pixels and channels in (1, 3)),
                parameters=_parameters_of(item),
            )
            clips.append(clip)
            advance(1)
    is_fields = any(clip.is_fields for clip in clips)
    return [replace(clip, is_fields=is_fields) for clip in clips]


def _parameters_of(item: Any) -> dict[str, float]:
    """The single numbers among an item's `parameters`."""
    given = item.get("parameters") if isinstance(item, Mapping) else None
    values = given.items() if isinstance(given, Mapping) else ()
    scalars = (
        (name, x.item() if isinstance(x, Tensor | np.ndarray) and x.ndim == 0 else x)
        for name, x in values
    )
    return {str(name): float(x) for name, x in scalars if isinstance(x, numbers.Real)}


class Stream:
    """An iterable read in order. Its first items validate, and a resume reads it from the start."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._iterator = items, iter(items)
        self._first = list(itertools.islice(self._iterator, _STREAM_HELD_OUT))
        self._item, self._read = None, 0

    def data(self) -> Data:
        clips = dataset_clips(self._first, "stream")
        return Data({"train": clips, "val": clips}, self._example, is_sequential=True)

    def _example(self, number: int, length: int) -> Array:
        wanted = number % 2**40
        while self._read <= wanted < FIRST_REHEARSED:
            self._item, self._read = self._next(), self._read + 1
        item = self._item if wanted < FIRST_REHEARSED else self._first[wanted % len(self._first)]
        frames = frames_of(item, f"Item {wanted} of the stream")
        if len(frames) < length:
            raise InputError(f"Item {wanted} of the stream has {len(frames)} of {length} frames.")
        start = int(np.random.default_rng(number).integers(len(frames) - length + 1))
        return frames[start : start + length]

    def _next(self) -> Any:
        for _ in range(2):
            if (item := next(self._iterator, None)) is not None:
                return item
            self._iterator = itertools.islice(self._items, _STREAM_HELD_OUT, None)
        raise InputError(
            f"The stream ran out after {self._read + len(self._first):,} clips. Give an endless "
            f"one, or one of over {_STREAM_HELD_OUT} that can be read again."
        )
