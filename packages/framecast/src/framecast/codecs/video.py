"""Video: frames spread over a whole clip, or a run of consecutive ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from framecast.codecs.base import AnswerCodec, Array, Codec, Find, Floats, Frames, as_rgb
from framecast.codecs.footage import Excerpt

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# A long video's runs are much alike, so that more would cost time and teach little.
_MOST_PIECES = 64


def greyed(frames: Frames) -> Frames:
    grey = _LUMA @ frames.reshape(len(frames), 3, -1)
    return as_rgb(grey.round().astype(np.uint8).reshape(len(frames), *frames.shape[2:]))


@dataclass(frozen=True)
class Video(Codec):
    """`frames` frames, spread evenly. Takes a file, a folder of frames or an array."""

    is_slow = True
    suffixes = frozenset(
        [".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ogv", ".wmv", ".gif"]
    )

    frames: int = 10

    @property
    def most_frames(self) -> int:
        return self.frames

    def parse(self, cells: Sequence[Any], find: Find) -> Excerpt:
        return Excerpt(super().parse(cells, find))

    def encode(self, value: Excerpt) -> Frames:
        last = value.length - 1
        return value.read(np.linspace(0, last, self.frames).round().astype(int))

    def changes(self, value: Excerpt) -> Iterator[str]:
        if value.length < value.start + self.frames:
            yield f"{self.field} of under {self.frames} frames, some of which repeat"

    def describe(self, value: Any) -> str:
        if not isinstance(value, Excerpt) or not isinstance(value.video, Path):
            return ""
        return value.video.name + (f" from frame {value.start}" if value.start else "")


@dataclass(frozen=True)
class Run(Video, AnswerCodec):
    """`frames` consecutive frames. A longer video is cut into several examples."""

    @property
    def redraws(self) -> bool:
        return True

    def encode(self, value: Excerpt) -> Frames:
        return value.read(np.arange(self.frames))

    def pieces(self, value: Excerpt) -> list[Excerpt]:
        starts = self._starts(value)
        count = min(len(starts), _MOST_PIECES)
        return [replace(value, start=starts[i * len(starts) // count]) for i in range(count)]

    def _starts(self, value: Excerpt) -> Sequence[int]:
        return range(0, max(1, value.length - self.frames + 1), self.frames)


@dataclass(frozen=True)
class Colours(Run):
    """Shown its last frame in colour, a model learns to copy that, and not to find the colours."""

    grey: bool = False
    feed_colour: bool = False

    def encode(self, value: Excerpt) -> Frames:
        frames = super().encode(value)
        return greyed(frames) if self.grey else frames

    def decode(self, frames: Floats) -> Frames:
        return (255 * frames).round().astype(np.uint8)

    def truth(self, value: Excerpt, frames: Frames) -> Array:
        """Without the frames that pad a short video."""
        return frames[: value.length - value.start]

    def fed_back(self, frames: Floats) -> Floats:
        if self.feed_colour:
            return frames
        return np.divide(greyed(self.decode(frames)), 255, dtype=np.float32)

    def shown(self, value: Any, prompt: Frames, answer: Frames, rng: np.random.Generator) -> Frames:
        return answer if self.feed_colour else prompt[: self.frames]

    def answered(self, value: Excerpt, ask: Callable[[Any], Any]) -> Array:
        runs = [ask(replace(value, start=start)) for start in range(0, value.length, self.frames)]
        return np.concatenate(runs)[: value.length]
