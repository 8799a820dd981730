"""The places that a video's frames come from."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np
import PIL.Image

import psvit
from framecast._common.errors import InputError
from framecast.codecs.base import SIDE, Array, Frames
from framecast.codecs.image import as_bytes, resized


class Source(Protocol):
    size: tuple[int, int]  # height, width

    def __len__(self) -> int: ...

    def frames(self, indices: Sequence[int]) -> Iterable[Array]:
        """Each as (1 or 3, H, W) bytes."""


@dataclass(frozen=True)
class ShardClip:
    """A clip of a simdata shard."""

    path: Path
    row: int


@dataclass(frozen=True, eq=False)
class _Given:
    """A key for an array, which has no hash."""

    video: Any


@dataclass(frozen=True, eq=False)
class Excerpt:
    """A video from frame `start` on. `boxes` are (T, 4) from frame 0: x, y, w, h, or NaN."""

    video: Any  # a path, a ShardClip or an array
    start: int = 0
    boxes: Array | None = None
    stop: int | None = None  # later frames are not used
    # Shared by the excerpts that are cut from this one, so that an array is converted once.
    _given: _Given = field(default=_Given(None), repr=False)

    def __post_init__(self) -> None:
        if self._given.video is not self.video:
            object.__setattr__(self, "_given", _Given(self.video))

    @property
    def length(self) -> int:
        """From frame 0."""
        return min(self._extent[0], self.stop or self._extent[0])

    @property
    def size(self) -> tuple[int, int]:
        return self._extent[1]

    def read(self, indices: Array) -> Frames:
        """Frames past the end repeat the last."""
        wanted = np.minimum(self.start + indices, self.length - 1).tolist()
        return _read(self, tuple(wanted)).copy()

    def read_whole(self, indices: Sequence[int]) -> Iterable[Array]:
        """At the video's own size."""
        return self._source().frames(indices)

    @functools.cached_property
    def _extent(self) -> tuple[int, tuple[int, int]]:
        """Kept, since training asks at every step and opening a file reads it through."""
        source = self._source()
        return len(source), source.size

    def _source(self) -> Source:
        place = self.video.path if isinstance(self.video, ShardClip) else self.video
        if not isinstance(place, Path):
            return _converted(self._given)
        try:
            return _opened(self.video, os.getpid(), place.stat().st_mtime_ns)
        except (OSError, KeyError) as error:
            raise InputError(f"{place} is missing or corrupt ({error}).") from error


@functools.lru_cache(maxsize=1)
def _read(excerpt: Excerpt, indices: tuple[int, ...]) -> Frames:
    """An input and its answer read the same frames, and a GIF can go back only to its start."""
    return np.array([_fitted(frame) for frame in excerpt.read_whole(indices)])


@functools.lru_cache(maxsize=1)
def _converted(given: _Given) -> Source:
    return _InMemory(given.video)


def _fitted(frame: Array) -> Array:
    frame = np.broadcast_to(frame, (3, *frame.shape[1:]))
    if frame.shape[1:] == (SIDE, SIDE):
        return frame
    return resized(PIL.Image.fromarray(np.ascontiguousarray(frame.transpose(1, 2, 0))))


@functools.lru_cache(maxsize=4)
def _opened(video: Path | ShardClip, process: int, modified: int) -> Source:
    if isinstance(video, Path):
        return psvit.Footage(video)
    return _InShard(_shard_frames(video.path, process, modified), video.row)


@functools.lru_cache(maxsize=4)
def _shard_frames(path: Path, process: int, modified: int) -> Any:
    return h5py.File(path, "r", locking=False)["frames"]


class _InShard:
    """Its length and size are known without unpacking it."""

    def __init__(self, clips: Any, row: int) -> None:
        self._clips, self._row = clips, row
        _, self._length, _, height, width = clips.shape
        self.size = height, width

    def __len__(self) -> int:
        return int(self._length)

    def frames(self, indices: Sequence[int]) -> Iterable[Array]:
        return self._unpacked.frames(indices)

    @functools.cached_property
    def _unpacked(self) -> Source:
        try:
            return _InMemory(self._clips[self._row])
        except OSError as error:
            raise InputError(f"{self._clips.file.filename} is corrupt ({error}).") from error


class _InMemory:
    """(T, C, H, W), (T, H, W, C) or (T, H, W)."""

    def __init__(self, video: Any) -> None:
        try:
            pixels = np.asarray(video)
        except ValueError as error:
            raise InputError("the video's frames differ in size.") from error
        pixels = pixels[:, None] if pixels.ndim == 3 else pixels
        if pixels.ndim == 4 and pixels.shape[1] not in (1, 3):
            pixels = pixels.transpose(0, 3, 1, 2)
        if pixels.ndim != 4 or pixels.shape[1] not in (1, 3) or not pixels.size:
            raise InputError(f"a video must be a path, or (T, H, W, 3); got {np.shape(video)}.")
        self._pixels, self.size = as_bytes(pixels), (pixels.shape[2], pixels.shape[3])

    def __len__(self) -> int:
        return len(self._pixels)

    def frames(self, indices: Sequence[int]) -> Iterable[Array]:
        return self._pixels[list(indices)]
