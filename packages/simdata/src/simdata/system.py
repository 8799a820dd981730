"""What a system is. Subclass `System` to add one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from simdata.arrays import Array
from simdata.clip import Renderable
from simdata.ranges import Range

Parameters = Mapping[str, float]


@dataclass(frozen=True)
class Trial:
    """What one clip starts from. All its randomness must come from `rng`."""

    parameters: Parameters
    frames: int
    split: str
    rng: np.random.Generator


@dataclass(frozen=True)
class Motion:
    """A simulated clip, before it is drawn."""

    state: Array  # (T, ...)
    errors: Mapping[str, float] = field(default_factory=dict)  # relative, by conservation law
    collisions: Array | None = None  # (T, K)
    extras: Mapping[str, Array] = field(default_factory=dict)  # for `scene` and `describe`


@dataclass(frozen=True, kw_only=True)
class System(ABC):
    """A law of motion and the way it is shown. Its dataclass fields are its settings."""

    name: ClassVar[str]
    ranges: ClassVar[Mapping[str, Range]]
    # The last axis of `Motion.state`. A state without names is not stored.
    state_names: ClassVar[Sequence[str]] = ()
    field_names: ClassVar[Sequence[str]] = ()
    attribute_names: ClassVar[Mapping[str, Sequence[str]]] = {}
    default_size: ClassVar[int] = 128
    # A clip with a larger error is refused as unstable.
    tolerance: ClassVar[float] = 1e-3

    frame_interval: float = 0.04

    @abstractmethod
    def simulate(self, trial: Trial) -> Motion: ...

    @abstractmethod
    def scene(self, parameters: Parameters, motion: Motion) -> Renderable: ...

    def accepts(self, parameters: Parameters) -> bool:
        """On a refusal, the parameters without a held-out range are drawn again."""
        return True

    def most_bodies(self, ranges: Mapping[str, Range]) -> int | None:
        """K, for a system whose clips differ in their number of bodies."""
        return None

    @property
    def needs_colour(self) -> bool:
        return False

    def describe(self, motion: Motion, rng: np.random.Generator) -> dict[str, Any] | None:
        """Labels and questions, stored as a line of JSON."""
        return None
