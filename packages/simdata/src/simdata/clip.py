"""One clip: its frames and its ground truth."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from simdata.arrays import Array

ABSENT_ATTRIBUTE = -1
GROUPS = ("attributes", "parameters", "errors")
# For each array over frames and bodies: its further axes, its type, and an absent body's value.
TRACKS: Mapping[str, tuple[tuple[int, ...], type, float]] = {
    "positions": ((2,), np.float32, np.nan),
    "radii": ((), np.float32, np.nan),
    "velocities": ((2,), np.float32, np.nan),
    "boxes": ((4,), np.float32, np.nan),
    "visible": ((), np.float32, 0),
    "collisions": ((), np.bool_, False),
}


@dataclass(frozen=True, eq=False)
class Clip:
    """Lengths are in pixels, and the top-left pixel's centre is (0.5, 0.5)."""

    frames: Array  # (T, C, H, W) uint8, or float32 for fields
    positions: Array  # (T, K, 2) x, y
    radii: Array  # (T, K)
    velocities: Array  # (T, K, 2) a frame
    boxes: Array  # (T, K, 4) x, y, w, h
    visible: Array  # (T, K) the share that shows
    collisions: Array  # (T, K) since the frame before
    static: Array  # (K,)
    attributes: Mapping[str, Array] = field(default_factory=dict)  # (K,)
    parameters: Mapping[str, float] = field(default_factory=dict)
    errors: Mapping[str, float] = field(default_factory=dict)
    state: Array | None = None  # (T, ...) in the system's own units
    labels: dict[str, Any] | None = None

    @classmethod
    def empty(cls, frames: Array, bodies: int = 0) -> Self:
        """A clip whose bodies are all absent, to be filled in."""
        tracks: dict[str, Any] = {
            name: np.full((len(frames), bodies, *axes), absent, dtype)
            for name, (axes, dtype, absent) in TRACKS.items()
        }
        return cls(frames, **tracks, static=np.zeros(bodies, bool))

    def with_room_for(self, bodies: int) -> Self:
        present = len(self.static)
        padded = self.empty(self.frames, bodies)
        for name in TRACKS:
            getattr(padded, name)[:, :present] = getattr(self, name)
        padded.static[:present] = self.static
        attributes = {
            name: np.pad(codes, (0, bodies - present), constant_values=ABSENT_ATTRIBUTE)
            for name, codes in self.attributes.items()
        }
        return replace(padded, attributes=attributes)

    def centred_in(self, height: int, width: int) -> Self:
        """Add margins of zeros."""
        rows, columns = height - self.frames.shape[2], width - self.frames.shape[3]
        if not (rows or columns):
            return self
        top, left = rows // 2, columns // 2
        margins = ((0, 0), (0, 0), (top, rows - top), (left, columns - left))
        return replace(
            self,
            frames=np.pad(self.frames, margins),
            positions=self.positions + np.array([left, top], np.float32),
            boxes=self.boxes + np.array([left, top, 0, 0], np.float32),
        )

    def arrays(self) -> dict[str, Array]:
        """Every array, under its name in a shard."""
        arrays = {name: getattr(self, name) for name in ("frames", *TRACKS, "static")}
        if self.state is not None:
            arrays["state"] = self.state
        for group in GROUPS:
            for name, value in getattr(self, group).items():
                arrays[f"{group}/{name}"] = np.asarray(value)
        return arrays


@dataclass(frozen=True)
class Film:
    """What a scene is rendered to: a square of `size` pixels."""

    frames: int
    size: int
    channels: int
    frame_interval: float
    fields: bool = False


class Renderable(Protocol):
    def render(self, film: Film) -> Clip: ...
