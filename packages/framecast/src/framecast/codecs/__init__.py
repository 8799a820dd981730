"""Codecs turn each kind of value into frames, and read answers back out of frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

SIDE = 64
Array = NDArray[Any]
Frames = NDArray[np.uint8]  # (T, 3, SIDE, SIDE)
Floats = NDArray[np.float32]  # predicted frames, from 0 to 1
Find = Callable[[str], Path]


@dataclass(frozen=True)
class Codec(ABC):
    """Turns one field of an example into frames. Subclass it for a new kind of input.

    A subclass is a frozen dataclass. Its fields are stored with a run, so they must suit JSON.

    Attributes:
        field: The name of the example's field that it encodes.
        is_slow: Whether encoding is slow enough to cache the frames in a temporary file.
        suffixes: The extensions of the files that it reads, if it reads files.
    """

    field: str
    is_slow: ClassVar[bool] = False
    suffixes: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def encode(self, value: Any) -> Frames:
        """Return uint8 frames of shape (1 to `most_frames`, 3, 64, 64), or raise `InputError`.

        Args:
            value: What `parse` returned for one example.
        """

    @property
    def most_frames(self) -> int:
        """The largest number of frames that `encode` returns."""
        return 1

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of a table that the value is made from."""
        return (self.field,)

    def parse(self, cells: Sequence[Any], find: Find) -> Any:
        """Return the value for a table's row or a command's arguments, or raise `InputError`.

        Args:
            cells: One item for each of `columns`.
            find: Turns a file's name, as the data gives it, into its path.
        """
        if self.suffixes and isinstance(cells[0], str | int | None):
            return find("" if cells[0] is None else str(cells[0]))
        return cells[0]

    def fitted(self, values: Sequence[Any]) -> Self:
        """Return a copy that holds what it learns from the data, such as a vocabulary.

        Args:
            values: The value of every training example.
        """
        return self

    def changes(self, value: Any) -> Iterable[str]:
        """Return a phrase for each loss that encoding causes, such as truncation, to be counted.

        Args:
            value: One example's value.
        """
        return ()

    def varied(self, frames: Frames, rng: np.random.Generator) -> Frames:
        """Return a random augmentation for training, which must have the same answer.

        Args:
            frames: What `encode` returned.
            rng: The source of every random choice.
        """
        return frames

    def describe(self, value: Any) -> str:
        """Return a caption for reports.

        Args:
            value: One example's value, or an answer.
        """
        return value.name if isinstance(value, Path) else "" if self.suffixes else str(value)


@dataclass(frozen=True)
class AnswerCodec(Codec):
    """A codec that also reads generated frames. Subclass it for a new kind of answer."""

    @abstractmethod
    def decode(self, frames: Floats) -> Any:
        """Return the answer that the frames show, or None if they are unreadable.

        Args:
            frames: Generated frames from 0 to 1, of shape (`most_frames`, 3, 64, 64).
        """

    @property
    def redraws(self) -> bool:
        """Whether the answer's frames are the input's own, edited, as in colourisation."""
        return False

    def decode_all(self, clips: Floats) -> list[Any]:
        """Return `decode`'s answer for each item of a batch. Override it to be faster.

        Args:
            clips: Generated frames, of shape (batch, `most_frames`, 3, 64, 64).
        """
        return [self.decode(frames) for frames in clips]

    def certainties(self, clips: Floats) -> list[float]:
        """Return how clearly each item of a batch shows its answer, from 0 to 1.

        Training calibrates these into confidences. By default they are all alike.

        Args:
            clips: Generated frames, of shape (batch, `most_frames`, 3, 64, 64).
        """
        return [0.5] * len(clips)

    def truth(self, value: Any, frames: Frames) -> Any:
        """Return the ground truth, in the form that `decode` gives.

        Args:
            value: One example's value.
            frames: That value, encoded.
        """
        return value

    def fed_back(self, frames: Floats) -> Floats:
        """Return what the model sees of the frame that it has just generated.

        Args:
            frames: That frame for each item of a batch, of shape (batch, 3, 64, 64).
        """
        return frames

    def shown(self, value: Any, prompt: Frames, answer: Frames, rng: np.random.Generator) -> Frames:
        """Return the answer frames that the model sees in training (teacher forcing).

        Args:
            value: One example's value.
            prompt: The input's frames and the separator.
            answer: The true answer frames, which stay the target.
            rng: The source of every random choice.
        """
        return answer

    def classes(self, value: Any) -> Iterable[str]:
        """Return an example's labels, so that a split keeps some of each for training.

        Args:
            value: One example's value.
        """
        return ()

    def pieces(self, value: Any) -> Sequence[Any]:
        """Return the values of the examples that a record is cut into, as a long video is.

        Args:
            value: The whole record's value.
        """
        return [value]

    def answered(self, value: Any, ask: Callable[[Any], Any]) -> Any:
        """Return `predict`'s answer, for which the model may be run several times.

        Args:
            value: This field's value if it is also an input, or else None.
            ask: Runs the model with such a value, and returns the decoded answer.
        """
        return ask(value)


def as_rgb(grey: Array) -> Frames:
    """(T, SIDE, SIDE) as frames, without a copy."""
    return np.broadcast_to(grey[:, None], (len(grey), 3, SIDE, SIDE))


def random_stretch(rng: np.random.Generator, zoom: float, shift: float) -> Array:
    """Where each row or column comes from, after a random zoom and shift."""
    scale, offset = rng.uniform(-1, 1, 2) * (zoom, shift)
    places = (np.arange(SIDE) + 0.5 - SIDE / 2) * (1 + scale) + SIDE / 2 + offset
    return np.asarray(np.minimum(np.maximum(places, 0), SIDE - 1), np.intp)
