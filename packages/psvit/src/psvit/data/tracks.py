"""The true paths of a clip's objects."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_HIDDEN = 0.5


@dataclass(frozen=True)
class Tracks:
    """Where a clip's objects truly are, in pixels. NaN is absent."""

    positions: Array  # (T, K, 2)
    boxes: Array  # (T, K, 4)
    visible: Array  # (T, K)
    collisions: Array | None = None  # (T, K): whether it hit something since the frame before

    def __getitem__(self, frames: slice) -> Self:
        hits = None if self.collisions is None else self.collisions[frames]
        return type(self)(self.positions[frames], self.boxes[frames], self.visible[frames], hits)

    def mapped(self, scale: tuple[float, float], offset: tuple[float, float]) -> Self:
        """After a crop that starts at `offset`, and a resize."""
        boxes = (self.boxes - (*offset, 0, 0)) * (*scale, *scale)
        return replace(self, positions=(self.positions - offset) * scale, boxes=boxes)

    @property
    def shown(self) -> Array:
        return np.asarray(np.isfinite(self.positions).all(axis=2) & (self.visible >= _HIDDEN))
