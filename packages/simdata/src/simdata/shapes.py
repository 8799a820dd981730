"""Flat shapes, anti-aliased at sub-pixel positions.

A point is (2,) where it stands still and (T, 2) where it moves. Users give shapes in world units;
`in_pixels` gives the same shape in pixels, where x and y arguments are pixel centres.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from simdata.clip import Array


@dataclass(frozen=True)
class Camera:
    """World units, with y up, to pixels, with y down."""

    left: float
    top: float
    scale: float

    def points(self, world: ArrayLike) -> Array:
        return self.vectors(np.asarray(world, float) - (self.left, self.top))

    def vectors(self, world: ArrayLike) -> Array:
        return np.asarray(np.atleast_2d(np.asarray(world, float)) * (self.scale, -self.scale))


class Shape(ABC):
    @abstractmethod
    def in_pixels(self, camera: Camera) -> Self:
        """The same shape as `camera` sees it."""

    @abstractmethod
    def window(self) -> tuple[Array, Array]:
        """The x and y of pixels that hold the shape, each once: they broadcast to (T, a, b)."""

    @abstractmethod
    def coverage(self, x: Array, y: Array) -> Array:
        """The share of each pixel that the shape covers."""


class Solid(Shape):
    """A shape that can be a body."""

    @abstractmethod
    def outline(self) -> tuple[Array, Array | float, Array]:
        """The centre (T, 2), the radius, and the box (T, 4)."""

    def window(self) -> tuple[Array, Array]:
        box = self.outline()[2]
        corner = np.floor(box[:, :2] - 0.5).astype(np.float32)[:, None, None] + np.float32(0.5)
        width, height = np.ceil(box[:, 2:].max(axis=0)) + 2
        columns, rows = np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)
        return corner[..., 0] + columns, corner[..., 1] + rows[:, None]


def pairs(points: Array) -> Array:
    """Complex points as (..., 2)."""
    return np.stack([points.real, points.imag], axis=-1)


def ramp(depth: Array) -> Array:
    """The coverage of a pixel whose centre lies `depth` inside an edge."""
    return np.asarray(np.clip(depth + np.float32(0.5), 0, 1))


def _offsets(x: Array, y: Array, point: ArrayLike) -> tuple[Array, Array]:
    origin = np.asarray(point, np.float32)
    return x - origin[:, 0, None, None], y - origin[:, 1, None, None]


def boxes(centre: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """From the corners' offsets from the centre."""
    extent = np.broadcast_to(np.subtract(high, low), centre.shape)
    return np.concatenate([centre + np.asarray(low), extent], axis=1)


@dataclass(frozen=True, eq=False)
class Disc(Solid):
    """A filled circle.

    Attributes:
        centre: (2,) if it stands still, or (T, 2).
        radius: In world units.
    """

    centre: ArrayLike
    radius: float

    def in_pixels(self, camera: Camera) -> Self:
        return replace(self, centre=camera.points(self.centre), radius=self.radius * camera.scale)

    def outline(self) -> tuple[Array, float, Array]:
        centre = np.asarray(self.centre)
        return centre, self.radius, boxes(centre, -self.radius, self.radius)

    def coverage(self, x: Array, y: Array) -> Array:
        dx, dy = _offsets(x, y, self.centre)
        return ramp(float(self.radius) - np.sqrt(dx * dx + dy * dy))


@dataclass(frozen=True, eq=False)
class Polygon(Disc):
    """A regular polygon that stands on a side, with its corners on the circle of a `Disc`.

    Attributes:
        sides: How many sides it has.
    """

    sides: int

    def outline(self) -> tuple[Array, float, Array]:
        centre, angles = np.asarray(self.centre), self._normals() + math.pi / self.sides
        corners = self.radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return centre, self.radius, boxes(centre, corners.min(axis=0), corners.max(axis=0))

    def coverage(self, x: Array, y: Array) -> Array:
        dx, dy = _offsets(x, y, self.centre)
        apothem = float(self.radius) * math.cos(math.pi / self.sides)
        # Quarter pixels keep the corners from pulling the centroid.
        quarters = np.array([-0.25, 0.25], np.float32)
        dx, dy = dx + quarters.reshape(2, 1, 1, 1), dy + quarters.reshape(2, 1, 1, 1, 1)
        depths = (apothem - dx * math.cos(a) - dy * math.sin(a) for a in self._normals())
        return np.mean(math.prod(ramp(2 * depth) for depth in depths), axis=(0, 1))  # type: ignore[no-any-return]

    def _normals(self) -> Array:
        return math.pi / 2 + 2 * math.pi * np.arange(self.sides) / self.sides


@dataclass(frozen=True, eq=False)
class Line(Shape):
    """A straight line with round ends.

    Attributes:
        start: (2,) if it stands still, or (T, 2).
        end: Likewise.
        width: In world units.
    """

    start: ArrayLike
    end: ArrayLike
    width: float

    def in_pixels(self, camera: Camera) -> Self:
        start, end = np.broadcast_arrays(camera.points(self.start), camera.points(self.end))
        return replace(self, start=start, end=end, width=self.width * camera.scale)

    def window(self) -> tuple[Array, Array]:
        """A band along the line: its bounding box would be mostly empty."""
        start, end = np.asarray(self.start, np.float32), np.asarray(self.end, np.float32)
        steep = (np.diff(np.abs(end - start)) > 0)[:, :, None]
        (a0, b0), (a1, b1) = (
            np.where(steep, point[:, ::-1, None], point[:, :, None]).transpose(1, 0, 2)[..., None]
            for point in (start, end)
        )
        reach = max(self.width, 1) / 2 + 0.5
        length = np.ceil(np.abs(a1 - a0).max() + 2 * reach) + 1
        along = np.floor(np.minimum(a0, a1) - reach) + np.arange(length, dtype=np.float32) + 0.5
        middle = b0 + (along - a0) * (b1 - b0) / np.where(a1 == a0, 1, a1 - a0)
        band = np.arange(math.ceil(2 * math.sqrt(2) * reach), dtype=np.float32)[:, None]
        across = np.ceil(middle - math.sqrt(2) * reach - 0.5) + band + 0.5
        return np.where(steep, across, along), np.where(steep, along, across)

    def coverage(self, x: Array, y: Array) -> Array:
        dx, dy = _offsets(x, y, self.start)
        span = np.subtract(self.end, self.start, dtype=np.float32)
        run, rise = span[:, 0, None, None], span[:, 1, None, None]
        share = np.clip((dx * run + dy * rise) / np.maximum(run**2 + rise**2, 1e-12), 0, 1)
        distance = np.sqrt((dx - share * run) ** 2 + (dy - share * rise) ** 2)
        # A line thinner than a pixel fades instead of breaking up.
        return ramp(max(self.width, 1) / 2 - distance) * min(self.width, 1)


@dataclass(frozen=True, eq=False)
class Curve(Shape):
    """A polyline that stands still.

    Attributes:
        points: (n, 2) the points that it joins.
        width: In world units.
    """

    points: ArrayLike
    width: float

    def in_pixels(self, camera: Camera) -> Self:
        return replace(self, points=camera.points(self.points), width=self.width * camera.scale)

    def window(self) -> tuple[Array, Array]:
        points, margin = np.asarray(self.points), self.width + 2
        low, high = np.floor(points.min(axis=0) - margin) + 0.5, points.max(axis=0) + margin
        return np.arange(low[0], high[0])[None, None], np.arange(low[1], high[1])[None, :, None]

    def coverage(self, x: Array, y: Array) -> Array:
        points = np.asarray(self.points)
        pieces = Line(points[:-1], points[1:], self.width)
        columns, rows = pieces.window()
        covered = pieces.coverage(columns, rows)
        inked = covered > 0
        image = np.zeros((y.size, x.size), np.float32)
        places = (rows[inked] - y.min()).astype(int), (columns[inked] - x.min()).astype(int)
        np.maximum.at(image, places, covered[inked])
        return image[None]


@dataclass(frozen=True, eq=False)
class Sprite(Solid):
    """A square image of coverages. Its position is the centroid of its ink."""

    centre: ArrayLike  # of the image
    image: Array
    side: float

    def in_pixels(self, camera: Camera) -> Self:
        return replace(self, centre=camera.points(self.centre), side=self.side * camera.scale)

    def outline(self) -> tuple[Array, float, Array]:
        centre, texels = np.asarray(self.centre), self._texels()
        inks = self.image.sum(axis=0), self.image.sum(axis=1)
        half = self.side / len(self.image) / 2
        low = np.array([texels[ink > 0][0] for ink in inks]) - half
        high = np.array([texels[ink > 0][-1] for ink in inks]) + half
        centroid = centre + [ink @ texels / ink.sum() for ink in inks]
        return centroid, float((high - low).max() / 2), boxes(centre, low, high)

    def window(self) -> tuple[Array, Array]:
        return Disc(self.centre, self.side / 2 + self._blur()).window()

    def coverage(self, x: Array, y: Array) -> Array:
        dx, dy = _offsets(x, y, self.centre)
        blur, texels = self._blur(), self._texels()
        columns, rows = (
            np.maximum(1 - np.abs(offset - texels) / blur, 0) * self.side / len(texels) / blur
            for offset in (dx.transpose(0, 2, 1), dy)
        )
        return np.asarray(np.minimum(rows @ self.image @ columns.transpose(0, 2, 1), 1))

    def _texels(self) -> Array:
        return ((np.arange(len(self.image)) + 0.5) / len(self.image) - 0.5) * self.side

    def _blur(self) -> float:
        return max(1.0, self.side / len(self.image))
