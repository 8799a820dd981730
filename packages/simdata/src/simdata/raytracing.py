"""Spheres in a unit box, ray-traced through its open front.

The eye is the origin; x runs right, y down and z away. The box's front fills the frame.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from simdata.clip import Array, Clip, VideoFormat
from simdata.scene import Body, Colour, ground_truth, levels, paint
from simdata.shapes import Camera, Solid, boxes, ramp

_DISTANCE = 1.7
_CORNER = np.array([-0.5, -0.5, _DISTANCE])
_TO_LIGHT = np.array([-0.3, -1.0, -0.45], np.float32) / np.float32(np.linalg.norm([0.3, 1, 0.45]))
_ACROSS_LIGHT = np.linalg.svd(_TO_LIGHT[None])[2][1:].T  # (3, 2)
_PENUMBRA = 0.05
_WALL_TINT = (0.86, 0.92, 1.0)


@dataclass(frozen=True, eq=False)
class Sphere(Solid):
    centre: Array  # (T, 3) from the eye
    radius: float
    size: int

    def in_pixels(self, camera: Camera) -> Self:
        return self

    def outline(self) -> tuple[Array, Array, Array]:
        """In perspective a sphere is an ellipse: this is its centre, and the radius of its area."""
        xy, z, r = self.centre[:, :2], self.centre[:, 2:], self.radius
        zoom = _DISTANCE * self.size / (z**2 - r**2)
        centre = self.size / 2 + zoom * xy * z
        half = zoom * r * np.sqrt(xy**2 + z**2 - r**2)
        area = (z**2 - r**2) * ((self.centre**2).sum(axis=1, keepdims=True) - r**2)
        return centre, (zoom * r * area**0.25)[:, 0], boxes(centre, -half, half)

    def image_velocity(self, velocity: Array) -> Array:
        xy, z, r = self.centre[:, :2], self.centre[:, 2:], self.radius
        approach = xy * velocity[:, 2:] * (z**2 + r**2) / (z**2 - r**2)
        return np.asarray(_DISTANCE * self.size * (velocity[:, :2] * z - approach) / (z**2 - r**2))

    def coverage(self, x: Array, y: Array) -> Array:
        _, _, miss = self.trace(x, y)
        zoom = (_DISTANCE * self.size / self.centre[:, 2, None, None]).astype(np.float32)
        return ramp((float(self.radius) - miss) * zoom)

    def trace(self, x: Array, y: Array) -> tuple[Array, Array, Array]:
        """Each pixel's ray, how far along it the centre lies, and by how much it misses."""
        rays, centre = _rays(x, y, self.size), self.centre[:, None, None].astype(np.float32)
        along = _dot(rays, centre)
        aside = centre - along[..., None] * rays
        return rays, along, np.sqrt(_dot(aside, aside))


@dataclass(frozen=True, eq=False)
class Room:
    """Positions and velocities are (T, K, 3) in the box [0, 1]³, with y down and z away."""

    positions: Array
    velocities: Array
    radii: Array
    colours: Sequence[Colour]
    attributes: Sequence[dict[str, int]]

    def render(self, video: VideoFormat) -> Clip:
        centres = self.positions + _CORNER
        # The length of the tangent from the eye orders spheres that do not intersect.
        depths = (centres**2).sum(axis=2) - self.radii**2
        frames = np.empty((video.frames, video.channels, video.size, video.size), np.uint8)
        block = max(1, 2**17 // video.size**2)
        for start in range(0, video.frames, block):
            part = slice(start, start + block)
            self._draw(frames[part], centres[part], depths[part])
        bodies = []
        for k, attributes in enumerate(self.attributes):
            sphere = Sphere(centres[:, k], self.radii[k], video.size)
            velocity = sphere.image_velocity(self.velocities[:, k]) * video.frame_interval
            bodies.append(Body(sphere, velocity, attributes=attributes))
        return ground_truth(frames, video, bodies, depths)

    def _draw(self, frames: Array, centres: Array, depths: Array) -> None:
        _, channels, size, _ = frames.shape
        spheres = [Sphere(centres[:, k], radius, size) for k, radius in enumerate(self.radii)]
        ambient, direct, across = _walls(size)
        grey = ambient + direct * _lit(across, spheres)
        frames[:] = grey[:, None] * levels(_WALL_TINT, channels)[:, None, None] + 0.5
        may_hide, may_shade = _neighbours(centres, self.radii, size)
        for k, sphere in enumerate(spheres):
            x, y = sphere.window()
            alpha = sphere.coverage(x, y)
            hiding = may_hide[:, k, :k] & (depths[:, :k] < depths[:, k, None])
            for other in np.flatnonzero(hiding.any(axis=0)).tolist():
                at = hiding[:, other]
                nearer = Sphere(centres[at, other], self.radii[other], size)
                alpha[at] *= 1 - nearer.coverage(x[at], y[at])
            shading = np.flatnonzero(may_shade[:, k].any(axis=0)).tolist()
            diffuse, gloss = _shade(sphere, x, y, [spheres[n] for n in shading if n != k])
            ink = diffuse[..., None] * levels(self.colours[k], channels) + 255 * gloss[..., None]
            paint(frames, x, y, alpha, np.minimum(ink, 255))


def _neighbours(centres: Array, radii: Array, size: int) -> tuple[Array, Array]:
    """(T, K, K) twice: whether each sphere is near enough to be hidden, or shaded, by another."""
    reach = radii + 2 / size  # with its soft edge
    far = np.linalg.norm(centres, axis=2)
    directions, widths = centres / far[..., None], np.arcsin(reach / far)
    angles = np.arccos((directions @ directions.swapaxes(1, 2)).clip(-1, 1))
    across, height = centres @ _ACROSS_LIGHT, centres @ _TO_LIGHT
    gaps = np.linalg.norm(across[:, :, None] - across[:, None], axis=3)
    is_higher = height[:, None] > (height - reach)[:, :, None]
    return (
        angles < widths[:, :, None] + widths[:, None],
        is_higher & (gaps < reach[:, None] + radii + _PENUMBRA / 2),
    )


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1] + a[..., 2] * b[..., 2])


def _rays(x: Array, y: Array, size: int) -> Array:
    x, y = np.broadcast_arrays(x / size - 0.5, y / size - 0.5)
    rays = np.stack([x, y, np.full_like(x, _DISTANCE)], axis=-1)
    return np.asarray(rays / np.sqrt(_dot(rays, rays))[..., None])


def _lit(across: Array, spheres: Sequence[Sphere], points: Array | None = None) -> Array:
    """The share of light at points that lie at `across`, (2, ...), as the light sees them."""
    lit = np.ones((), np.float32)
    for sphere in spheres:
        centre = sphere.centre.astype(np.float32)
        u, v = (centre @ _ACROSS_LIGHT).T[..., None, None]
        distance = np.sqrt((across[0] - u) ** 2 + (across[1] - v) ** 2)
        shadow = ramp((float(sphere.radius) - distance) / _PENUMBRA)
        if points is not None:
            shadow *= _dot(centre[:, None, None] - points, _TO_LIGHT) > 0
        lit = lit * (1 - shadow)
    return lit


def _shade(sphere: Sphere, x: Array, y: Array, others: Sequence[Sphere]) -> tuple[Array, Array]:
    rays, along, miss = sphere.trace(x, y)
    radius = float(sphere.radius)
    points = rays * (along - np.sqrt(np.maximum(radius**2 - miss**2, 0)))[..., None]
    normals = points - sphere.centre[:, None, None].astype(np.float32)
    normals /= np.maximum(miss, radius)[..., None]
    lit = _lit(np.moveaxis(points @ _ACROSS_LIGHT, -1, 0), others, points)
    halfway = _TO_LIGHT - rays
    gloss = np.clip(_dot(normals, halfway) / np.sqrt(_dot(halfway, halfway)), 0.5, 1) ** 40
    # Light from the eye's side keeps every part of a ball brighter than the walls.
    fill = 0.45 + 0.15 * np.abs(_dot(normals, rays))
    return fill + 0.4 * np.maximum(_dot(normals, _TO_LIGHT), 0) * lit, 0.35 * gloss * lit


@functools.lru_cache(maxsize=2)
def _walls(size: int) -> tuple[Array, Array, Array]:
    """Each pixel's ambient and direct light, and its place as the light sees it."""
    samples = max(1, 512 // size)
    line = (np.arange(size * samples, dtype=np.float32) + 0.5) / samples
    rays = _rays(line, line[:, None], size)
    reach = np.array([0.5, 0.5, _DISTANCE + 1], np.float32) / np.maximum(np.abs(rays), 1e-9)
    wall, points = reach.argmin(axis=-1), rays * reach.min(axis=-1, keepdims=True)
    facing = np.take_along_axis(-np.sign(rays) * _TO_LIGHT, wall[..., None], axis=-1)[..., 0]
    tiles = np.floor((points[..., 0] + 0.5) * 4) + np.floor((points[..., 2] - _DISTANCE) * 4)
    floor = (wall == 1) & (rays[..., 1] > 0)
    albedo = np.where(floor & (tiles % 2 == 0), 0.8, 1.0) * (
        1 - 0.15 * (points[..., 2] - _DISTANCE)
    )
    ambient = np.array([0.13, 0.1, 0.12])[wall] * albedo
    across = np.moveaxis(points @ _ACROSS_LIGHT, -1, 0)
    planes = [ambient, 0.24 * np.maximum(facing, 0) * albedo, *across]
    means = np.array(planes, np.float32).reshape(4, size, samples, size, samples).mean(axis=(2, 4))
    return means[0], means[1], means[2:]
