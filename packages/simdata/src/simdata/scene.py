"""Drawing a 2D scene, and recording the ground truth of what was drawn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from simdata.clip import ABSENT_ATTRIBUTE, Array, Clip, VideoFormat, empty_clip
from simdata.shapes import Camera, Shape, Solid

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
    """Something drawn without ground truth, such as a rod or a track.

    Attributes:
        shape: A `Disc`, `Polygon`, `Line` or `Curve`.
        colour: Red, green and blue from 0 to 1, or one level for all.
    """

    shape: Shape
    colour: Colour = 0.4


@dataclass(frozen=True, eq=False)
class Body:
    """Something drawn with its ground truth: position, velocity, box and visible share.

    Attributes:
        shape: A `Disc` or `Polygon`.
        velocity: (T, 2) in world units per unit of time. Without it the body is static.
        colour: Red, green and blue from 0 to 1, or one level for all.
        attributes: Integer codes to store, by name.
    """

    shape: Solid
    velocity: ArrayLike | None = None
    colour: Colour = 1.0
    attributes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Scene:
    """A square view of props and bodies on black, in world units with y up.

    Attributes:
        items: What to draw, each over those before it.
        side: The width and height of the view.
        centre: The point in the middle of the frame.
        lighten: Where items overlap, keep the brighter one instead of the later one.
    """

    items: Sequence[Prop | Body]
    side: float
    centre: tuple[float, float] = (0.0, 0.0)
    lighten: bool = False

    def render(self, video: VideoFormat) -> Clip:
        """Return the frames and their ground truth. `Simulator.clip` calls this.

        Args:
            video: The number of frames, their size, channels and interval.
        """
        half = self.side / 2
        camera = Camera(self.centre[0] - half, self.centre[1] + half, video.size / self.side)
        # What stands still is painted once, until the first thing that moves.
        frames = np.zeros((1, video.channels, video.size, video.size), np.uint8)
        bodies = []
        for item in self.items:
            shape = item.shape.in_pixels(camera)
            x, y = shape.window()
            alpha = shape.coverage(x, y)
            if len(alpha) > len(frames):
                frames = frames.repeat(video.frames, axis=0)
            alpha = np.broadcast_to(alpha, (len(frames), *alpha.shape[1:]))
            paint(frames, x, y, alpha, levels(item.colour, video.channels), lighten=self.lighten)
            if isinstance(item, Body):
                velocity = item.velocity
                if velocity is not None:
                    velocity = camera.vectors(velocity) * video.frame_interval
                bodies.append(replace(item, shape=item.shape.in_pixels(camera), velocity=velocity))
        if len(frames) < video.frames:
            frames = frames.repeat(video.frames, axis=0)
        depths = np.broadcast_to(-np.arange(len(bodies)), (video.frames, len(bodies)))
        return ground_truth(frames, video, bodies, depths)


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


def ground_truth(frames: Array, video: VideoFormat, bodies: Sequence[Body], depths: Array) -> Clip:
    """`bodies` are in pixels and pixels a frame. One of lower depth, (T, K), hides the others."""
    clip = empty_clip(frames, len(bodies))
    for k, body in enumerate(bodies):
        clip.positions[:, k], clip.radii[:, k], clip.boxes[:, k] = body.shape.outline()
        clip.velocities[:, k] = 0 if body.velocity is None else body.velocity
        clip.static[k] = body.velocity is None
    low, high = clip.boxes[..., :2], clip.boxes[..., :2] + clip.boxes[..., 2:]
    for k, body in enumerate(bodies):
        meets = ((low < high[:, k, None]) & (high > low[:, k, None])).all(axis=2)
        hiding = meets & (depths < depths[:, k, None])
        if not hiding.any() and low[:, k].min() >= 0 and high[:, k].max() <= video.size:
            clip.visible[:, k] = 1
            continue
        x, y = body.shape.window()
        whole = body.shape.coverage(x, y)
        seen = whole * _inside(x, y, video.size)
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
