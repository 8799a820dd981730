"""Laying shapes on frames, and recording what was drawn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from simdata.arrays import Array
from simdata.clip import ABSENT_ATTRIBUTE, Clip, Film
from simdata.rendering.shapes import Shape, Solid

# Red, green and blue from 0 to 1, or one level for all.
Colour = float | tuple[float, float, float]
# Each has a channel at 1, so that every body is white in grey frames.
PALETTE: Mapping[str, tuple[float, float, float]] = {
    "red": (1.0, 0.22, 0.2),
    "green": (0.2, 1.0, 0.3),
    "blue": (0.25, 0.45, 1.0),
    "yellow": (1.0, 0.92, 0.2),
    "magenta": (1.0, 0.3, 1.0),
    "cyan": (0.25, 1.0, 1.0),
}


@dataclass(frozen=True, eq=False)
class Prop:
    """Something drawn without ground truth: a rod, a track."""

    shape: Shape
    colour: Colour = 0.4


@dataclass(frozen=True, eq=False)
class Body:
    """Something drawn and tracked. Without a velocity, in units a second, it is static."""

    shape: Solid
    velocity: ArrayLike | None = None
    colour: Colour = 1.0
    attributes: Mapping[str, int] = field(default_factory=dict)


def levels(colour: ArrayLike, channels: int) -> Array:
    """(..., 3) colours as (..., C) levels up to 255. Grey is the brightest channel."""
    rgb = np.asarray(colour, np.float32) * np.full(3, 255, np.float32)
    return rgb if channels == 3 else np.asarray(rgb.max(axis=-1, keepdims=True))


def paint(
    frames: Array, x: Array, y: Array, alpha: Array, ink: Array, *, lighten: bool = False
) -> None:
    """Blend `ink`, (C,) or (T, a, b, C), into the frames. `lighten` keeps the brighter value."""
    _, channels, size, _ = frames.shape
    shown = (alpha > 0) & _inside(x, y, size)
    starts = np.arange(len(frames))[:, None, None] * frames[0].size
    places = np.broadcast_to(starts + y.astype(np.intp) * size + x.astype(np.intp), shown.shape)
    places, alpha, flat = places[shown], alpha[shown], frames.reshape(-1)
    ink = ink[shown] if ink.ndim > 1 else ink
    for channel in range(channels):
        plane = flat[channel * size * size :]
        old, new = plane[places], ink[..., channel]
        blended = np.maximum(old, alpha * new) if lighten else old + alpha * (new - old)
        plane[places] = blended + 0.5


def ground_truth(frames: Array, film: Film, bodies: Sequence[Body], depths: Array) -> Clip:
    """`bodies` are in pixels and pixels a frame. One of lower depth, (T, K), hides the others."""
    clip = Clip.empty(frames, len(bodies))
    for k, body in enumerate(bodies):
        clip.positions[:, k], clip.radii[:, k], clip.boxes[:, k] = body.shape.outline()
        clip.velocities[:, k] = 0 if body.velocity is None else body.velocity
        clip.static[k] = body.velocity is None
    low, high = clip.boxes[..., :2], clip.boxes[..., :2] + clip.boxes[..., 2:]
    for k, body in enumerate(bodies):
        meets = ((low < high[:, k, None]) & (high > low[:, k, None])).all(axis=2)
        hiding = meets & (depths < depths[:, k, None])
        if not hiding.any() and low[:, k].min() >= 0 and high[:, k].max() <= film.size:
            clip.visible[:, k] = 1
            continue
        x, y = body.shape.window()
        whole = body.shape.coverage(x, y)
        seen = whole * _inside(x, y, film.size)
        for other in np.flatnonzero(hiding.any(axis=0)).tolist():
            seen = seen * (1 - bodies[other].shape.coverage(x, y) * hiding[:, other, None, None])
        clip.visible[:, k] = seen.sum(axis=(1, 2)) / np.maximum(whole.sum(axis=(1, 2)), 1e-9)
    attributes = {
        name: np.array([body.attributes.get(name, ABSENT_ATTRIBUTE) for body in bodies], np.int32)
        for name in sorted({name for body in bodies for name in body.attributes})
    }
    return replace(clip, attributes=attributes)


def _inside(x: Array, y: Array, size: int) -> Array:
    return ((x > 0) & (x < size)) & ((y > 0) & (y < size))
