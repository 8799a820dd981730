"""What a codec is. Subclass `Codec` for an input, or `AnswerCodec` for an answer."""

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
    """Turns one field of an example into frames. Its dataclass fields are stored with a run."""

    field: str
    # Frames that are slow to make are kept in a temporary file.
    is_slow: ClassVar[bool] = False
    # The endings of the files that it reads, if it reads files.
    suffixes: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def encode(self, value: Any) -> Frames:
        """Raises `InputError` for a bad value."""

    @property
    def most_frames(self) -> int:
        return 1

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.field,)

    def parse(self, cells: Sequence[Any], find: Find) -> Any:
        """The value, from its columns in a table or from a command's arguments."""
        if self.suffixes and isinstance(cells[0], str | int | None):
            return find("" if cells[0] is None else str(cells[0]))
        return cells[0]

    def fitted(self, values: Sequence[Any]) -> Self:
        """With whatever it learns from the training set, such as a vocabulary."""
        return self

    def changes(self, value: Any) -> Iterable[str]:
        """What encoding does to this value that the user should have a count of."""
        return ()

    def varied(self, frames: Frames, rng: np.random.Generator) -> Frames:
        """A random variation for training, with the same answer."""
        return frames

    def describe(self, value: Any) -> str:
        return value.name if isinstance(value, Path) else "" if self.suffixes else str(value)


@dataclass(frozen=True)
class AnswerCodec(Codec):
    @abstractmethod
    def decode(self, frames: Floats) -> Any:
        """The answer in `most_frames` predicted frames, or None if they are unreadable."""

    @property
    def redraws(self) -> bool:
        """Whether its frames are the input's own, changed."""
        return False

    def decode_all(self, clips: Floats) -> list[Any]:
        return [self.decode(frames) for frames in clips]

    def truth(self, value: Any, frames: Frames) -> Any:
        """What `decode` should give. `frames` are this value's, already encoded."""
        return value

    def fed_back(self, frames: Floats) -> Floats:
        """What the model is shown of its own last frames, (B, 3, SIDE, SIDE)."""
        return frames

    def shown(self, value: Any, prompt: Frames, answer: Frames, rng: np.random.Generator) -> Frames:
        """What training shows the model of the true answer, in place of its own frames."""
        return answer

    def classes(self, value: Any) -> Iterable[str]:
        """The labels in this value. A split keeps some of each for training."""
        return ()

    def pieces(self, value: Any) -> Sequence[Any]:
        """The values of the examples that this one is cut into."""
        return [value]

    def answered(self, value: Any, ask: Callable[[Any], Any]) -> Any:
        """The answer for a user. `value` is this field's, where it is an input too."""
        return ask(value)


def as_rgb(grey: Array) -> Frames:
    """(T, SIDE, SIDE) as frames, without a copy."""
    return np.broadcast_to(grey[:, None], (len(grey), 3, SIDE, SIDE))


def stretched(rng: np.random.Generator, zoom: float, shift: float) -> Array:
    """Where each row or column comes from, after a random zoom and shift."""
    scale, offset = rng.uniform(-1, 1, 2) * (zoom, shift)
    places = (np.arange(SIDE) + 0.5 - SIDE / 2) * (1 + scale) + SIDE / 2 + offset
    return np.asarray(np.minimum(np.maximum(places, 0), SIDE - 1), np.intp)
