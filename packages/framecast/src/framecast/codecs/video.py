"""Video as frames: spread over a whole clip, or a segment of consecutive ones."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import PIL.Image

import psvit
from framecast._common.errors import InputError
from framecast.codecs import SIDE, AnswerCodec, Array, Codec, Find, Floats, Frames, as_rgb
from framecast.codecs.image import resize, to_uint8

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# A long video's segments are much alike, so that more would cost time and teach little.
_MOST_SEGMENTS = 64


@dataclass(frozen=True)
class ShardClip:
    """A clip of a simdata shard."""

    path: Path
    row: int


class _Source(NamedTuple):
    length: int
    size: tuple[int, int]  # height, width
    frames: Callable[[Sequence[int]], Iterable[Array]]


@dataclass(frozen=True, eq=False)
class _ArrayKey:
    """A key for an array, which has no hash."""

    video: Any


@dataclass(frozen=True, eq=False)
class Segment:
    """A video from frame `start` on. `boxes` are (T, 4) from frame 0: x, y, w, h, or NaN."""

    video: Any  # a path, a ShardClip or an array
    start: int = 0
    boxes: Array = field(default_factory=lambda: np.empty((0, 4)))
    stop: int | None = None  # later frames are not used
    # Shared by the segments that are cut from this one, so that an array is converted once.
    _key: _ArrayKey = field(default=_ArrayKey(None), repr=False)

    def __post_init__(self) -> None:
        if self._key.video is not self.video:
            object.__setattr__(self, "_key", _ArrayKey(self.video))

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
        """Each as (1 or 3, H, W) bytes, at the video's own size."""
        return self._source().frames(indices)

    @functools.cached_property
    def _extent(self) -> tuple[int, tuple[int, int]]:
        """Kept, since training asks at every step and opening a file reads it through."""
        return self._source()[:2]

    def _source(self) -> _Source:
        place = self.video.path if isinstance(self.video, ShardClip) else self.video
        if not isinstance(place, Path):
            return _open_array(self._key)
        try:
            return _open_video(self.video, os.getpid(), place.stat().st_mtime_ns)
        except (OSError, KeyError) as error:
            raise InputError(f"{place} is missing or corrupt ({error}).") from error


@dataclass(frozen=True)
class Video(Codec):
    """A video. It takes a file, a folder of frames or an array.

    Attributes:
        frames: How many frames to take, spread evenly. A shorter video repeats some.
    """

    is_slow = True
    suffixes = frozenset(
        [".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ogv", ".wmv", ".gif"]
    )

    frames: int = 10

    @property
    def most_frames(self) -> int:
        return self.frames

    def parse(self, cells: Sequence[Any], find: Find) -> Segment:
        return Segment(super().parse(cells, find))

    def encode(self, value: Segment) -> Frames:
        last = value.length - 1
        return value.read(np.linspace(0, last, self.frames).round().astype(int))

    def changes(self, value: Segment) -> Iterator[str]:
        if value.length < value.start + self.frames:
            yield f"{self.field} of under {self.frames} frames, some of which repeat"

    def describe(self, value: Any) -> str:
        if not isinstance(value, Segment) or not isinstance(value.video, Path):
            return ""
        return value.video.name + (f" from frame {value.start}" if value.start else "")


@dataclass(frozen=True)
class SegmentCodec(Video, AnswerCodec):
    """`frames` consecutive frames. A longer video is cut into several examples."""

    @property
    def redraws(self) -> bool:
        return True

    def encode(self, value: Segment) -> Frames:
        return value.read(np.arange(self.frames))

    def pieces(self, value: Segment) -> list[Segment]:
        starts = self._starts(value)
        count = min(len(starts), _MOST_SEGMENTS)
        return [replace(value, start=starts[i * len(starts) // count]) for i in range(count)]

    def _starts(self, value: Segment) -> Sequence[int]:
        return range(0, max(1, value.length - self.frames + 1), self.frames)


@dataclass(frozen=True)
class Colours(SegmentCodec):
    """Earlier answer frames are shown in grey, or the model would learn to copy their colours."""

    grey: bool = False
    feed_colour: bool = False

    def encode(self, value: Segment) -> Frames:
        frames = super().encode(value)
        return to_grey(frames) if self.grey else frames

    def decode(self, frames: Floats) -> Frames:
        return (255 * frames).round().astype(np.uint8)

    def truth(self, value: Segment, frames: Frames) -> Array:
        """Without the frames that pad a short video."""
        return frames[: value.length - value.start]

    def fed_back(self, frames: Floats) -> Floats:
        if self.feed_colour:
            return frames
        return np.divide(to_grey(self.decode(frames)), 255, dtype=np.float32)

    def shown(self, value: Any, prompt: Frames, answer: Frames, rng: np.random.Generator) -> Frames:
        return answer if self.feed_colour else prompt[: self.frames]

    def answered(self, value: Segment, ask: Callable[[Any], Any]) -> Array:
        parts = [ask(replace(value, start=start)) for start in range(0, value.length, self.frames)]
        return np.concatenate(parts)[: value.length]


def to_grey(frames: Frames) -> Frames:
    grey = _LUMA @ frames.reshape(len(frames), 3, -1)
    return as_rgb(grey.round().astype(np.uint8).reshape(len(frames), *frames.shape[2:]))


@functools.lru_cache(maxsize=1)
def _read(segment: Segment, indices: tuple[int, ...]) -> Frames:
    """An input and its answer read the same frames, and a GIF can go back only to its start."""
    return np.array([_to_frame(frame) for frame in segment.read_whole(indices)])


def _to_frame(frame: Array) -> Array:
    frame = np.broadcast_to(frame, (3, *frame.shape[1:]))
    if frame.shape[1:] == (SIDE, SIDE):
        return frame
    return resize(PIL.Image.fromarray(np.ascontiguousarray(frame.transpose(1, 2, 0))))


@functools.lru_cache(maxsize=4)
def _open_video(video: Path | ShardClip, process: int, modified: int) -> _Source:
    """The last two arguments only key the cache. A shard's clip is unpacked when first read."""
    if isinstance(video, Path):
        footage = psvit.Footage(video)
        return _Source(len(footage), footage.size, footage.frames)
    clips = _open_shard(video.path, process, modified)

    @functools.cache
    def unpacked() -> _Source:
        try:
            return _array_source(clips[video.row])
        except OSError as error:
            raise InputError(f"{video.path} is corrupt ({error}).") from error

    _, length, _, height, width = clips.shape
    return _Source(length, (height, width), lambda indices: unpacked().frames(indices))


@functools.lru_cache(maxsize=4)
def _open_shard(path: Path, process: int, modified: int) -> Any:
    return h5py.File(path, "r", locking=False)["frames"]


@functools.lru_cache(maxsize=1)
def _open_array(key: _ArrayKey) -> _Source:
    return _array_source(key.video)


def _array_source(video: Any) -> _Source:
    """(T, C, H, W), (T, H, W, C) or (T, H, W)."""
    try:
        pixels = np.asarray(video)
    except ValueError as error:
        raise InputError("the video's frames differ in size.") from error
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels
    if pixels.ndim == 4 and pixels.shape[1] not in (1, 3):
        pixels = pixels.transpose(0, 3, 1, 2)
    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3) or not pixels.size:
        raise InputError(f"a video must be a path, or (T, H, W, 3); got {np.shape(video)}.")
    pixels = to_uint8(pixels)
    return _Source(len(pixels), pixels.shape[2:], lambda indices: pixels[list(indices)])
