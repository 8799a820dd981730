"""Elastic balls in a unit box, in 2D and 3D, moved exactly from one contact to the next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from simdata._common.errors import InputError
from simdata.clip import Array
from simdata.raytracing import Room
from simdata.scene import PALETTE, Body, Scene
from simdata.shapes import Disc, Polygon
from simdata.solvers import drift
from simdata.system import NOT_NEGATIVE, Motion, Parameters, Range, System, Trial
from simdata.systems.questions import COLOURS, SHAPES, SceneObject, describe_scene

_CORNERS = (None, 4, 3)  # of each of SHAPES
_COUNT = Range(1, 3, limits=(1, 32), whole=True)
_RADIUS_LIMITS = (0.005, 0.3)
_MOST_CONTACTS_A_FRAME = 1000
_PLACEMENTS = 2000
_FEW_PAIRS = 15  # are quicker to try than to sift


@dataclass(frozen=True, kw_only=True)
class _Balls(System):
    """Each ball's radius and speed lie within `variation` of the clip's."""

    dimensions: ClassVar[int]

    variation: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.variation <= 0.5:
            raise InputError(f"variation must lie within 0:0.5, not {self.variation}.")

    def most_bodies(self, ranges: Mapping[str, Range]) -> int:
        return int(ranges["count"].highest)

    def simulate(self, trial: Trial) -> Motion:
        return self.launch(trial, still_share=0.0)

    def launch(self, trial: Trial, still_share: float) -> Motion:
        rng, count = trial.rng, int(trial.parameters["count"])
        sizes, paces = 1 + self.variation * rng.uniform(-1, 1, (2, count))
        radii = trial.parameters["radius"] * sizes
        speeds = trial.parameters["speed"] * paces * (rng.random(count) >= still_share)
        headings = rng.normal(size=(count, self.dimensions))
        velocities = headings * (speeds / np.linalg.norm(headings, axis=1))[:, None]
        times = np.arange(trial.frames) * self.frame_interval
        flight = fly(scatter(radii, self.dimensions, rng), velocities, radii, times)
        sizes = np.broadcast_to(radii[:, None], (trial.frames, count, 1))
        colours = np.resize(rng.permutation(len(COLOURS)), count)
        shapes = rng.integers(len(SHAPES), size=count)
        extras = {**flight.extras, "colour": colours, "shape": shapes}
        return replace(flight, state=np.concatenate([flight.state, sizes], axis=2), extras=extras)


@dataclass(frozen=True, kw_only=True)
class Balls3D(_Balls):
    name = "balls3d"
    dimensions = 3
    ranges = {
        "count": _COUNT,
        "radius": Range(0.11, 0.15, limits=_RADIUS_LIMITS),
        "speed": Range(0.6, 0.9, limits=NOT_NEGATIVE),
    }
    state_names = ("x", "y", "z", "vx", "vy", "vz", "radius")
    attribute_names = {"colour": COLOURS}

    def scene(self, parameters: Parameters, motion: Motion) -> Room:
        state, codes = motion.state, motion.extras["colour"].tolist()
        colours = [PALETTE[COLOURS[code]] for code in codes]
        attributes = [{"colour": code} for code in codes]
        return Room(state[..., :3], state[..., 3:6], state[0, :, 6], colours, attributes)


@dataclass(frozen=True, kw_only=True)
class Balls2D(_Balls):
    """A square or a triangle collides as the circle through its corners."""

    name = "balls2d"
    dimensions = 2
    ranges = {
        "count": _COUNT,
        "radius": Range(0.07, 0.1, limits=_RADIUS_LIMITS),
        "speed": Range(0.3, 0.6, limits=NOT_NEGATIVE),
    }
    state_names = ("x", "y", "vx", "vy", "radius")
    attribute_names = {"colour": COLOURS, "shape": SHAPES}

    shapes: bool = False
    labels: bool = False

    @property
    def needs_colour(self) -> bool:
        return self.labels

    def simulate(self, trial: Trial) -> Motion:
        return self.launch(trial, still_share=0.25 if self.labels else 0.0)

    def scene(self, parameters: Parameters, motion: Motion) -> Scene:
        bodies = []
        for k, state in enumerate(motion.state.transpose(1, 0, 2)):
            colour = int(motion.extras["colour"][k])
            kind = int(motion.extras["shape"][k]) if self.shapes or self.labels else 0
            place, corners = (state[:, :2], state[0, 4]), _CORNERS[kind]
            shape = Polygon(*place, corners) if corners else Disc(*place)
            attributes = {"colour": colour, "shape": kind}
            bodies.append(Body(shape, state[:, 2:4], PALETTE[COLOURS[colour]], attributes))
        return Scene(bodies, side=1, centre=(0.5, 0.5))

    def describe(self, motion: Motion, rng: np.random.Generator) -> dict[str, Any] | None:
        if not self.labels:
            return None
        objects = [
            SceneObject(
                colour=COLOURS[motion.extras["colour"][k]],
                shape=SHAPES[motion.extras["shape"][k]],
                velocity=(float(state[2]), float(state[3])),
                hits_wall=bool(motion.extras["wall_hits"][:, k].any()),
                hits_object=bool(motion.extras["ball_hits"][:, k].any()),
            )
            for k, state in enumerate(motion.state[0])
        ]
        return describe_scene(objects, rng)


def scatter(radii: Array, dimensions: int, rng: np.random.Generator) -> Array:
    """Centres at which no sphere touches a wall or another."""
    centres = np.empty((len(radii), dimensions))
    for _ in range(20):
        for k, radius in enumerate(radii):
            for _ in range(_PLACEMENTS // 20):
                centres[k] = rng.uniform(radius, 1 - radius, dimensions)
                if (np.linalg.norm(centres[:k] - centres[k], axis=1) > radii[:k] + radius).all():
                    break
            else:
                break
        else:
            return centres
    raise InputError(
        f"{len(radii)} balls of radius up to {radii.max():.2g} do not fit in the box. "
        "Lower the range of count or radius."
    )


def fly(
    positions: Array, velocities: Array, radii: Array, times: Array, *, collide: bool = True
) -> Motion:
    """The state is (T, K, 2D): positions, then velocities. Mass goes with volume.

    Without `collide`, spheres pass through each other.
    """
    x, v = positions.astype(float), velocities.astype(float)
    count, dimensions = x.shape
    masses = radii**dimensions
    pairs = np.stack(np.triu_indices(count if collide else 0, 1), axis=1)
    path, speeds = np.empty((2, len(times), count, dimensions))
    wall_hits, ball_hits = np.zeros((2, len(times), count), bool)
    from_walls, impulses = np.zeros(dimensions), np.empty((len(times), dimensions))
    now, frame, contacts = 0.0, 0, 0
    while True:
        wait, first, second, axis = _next_contact(x, v, radii, pairs)
        reached = int(np.searchsorted(times, now + wait, side="right"))
        path[frame:reached] = x + v * (times[frame:reached, None, None] - now)
        speeds[frame:reached], impulses[frame:reached] = v, from_walls
        if reached == len(times):
            break
        contacts = contacts + 1 if reached == frame else 0
        if contacts > _MOST_CONTACTS_A_FRAME:
            raise InputError(
                f"More than {_MOST_CONTACTS_A_FRAME} collisions fall between two frames. "
                "Lower the range of speed, count or radius."
            )
        x += v * wait
        now, frame = now + wait, reached
        if second is None:
            from_walls[axis] -= 2 * masses[first] * v[first, axis]
            v[first, axis] *= -1
            wall_hits[frame, first] = True
        else:
            normal = (x[first] - x[second]) / math.dist(x[first], x[second])
            impulse = 2 * normal * (normal @ (v[first] - v[second]))
            v[first] -= impulse * masses[second] / (masses[first] + masses[second])
            v[second] += impulse * masses[first] / (masses[first] + masses[second])
            ball_hits[frame, [first, second]] = True

    energy = (speeds**2).sum(axis=2) @ masses
    errors = {
        "energy": drift(energy, energy[0]),
        "momentum": drift(masses @ speeds - impulses, math.sqrt(energy[0] * masses.sum())),
    }
    hits = {"wall_hits": wall_hits, "ball_hits": ball_hits}
    return Motion(np.concatenate([path, speeds], axis=2), errors, wall_hits | ball_hits, hits)


def _next_contact(
    positions: Array, velocities: Array, sizes: Array, pairs: Array
) -> tuple[float, int, int | None, int]:
    """The wait, the sphere, and either its partner or the axis of its wall."""
    x, v, radii = positions.tolist(), velocities.tolist(), sizes.tolist()
    soonest: tuple[float, int, int | None, int] = (math.inf, 0, None, 0)
    for k, radius in enumerate(radii):
        for axis, speed in enumerate(v[k]):
            if speed:
                wait = ((1 - radius if speed > 0 else radius) - x[k][axis]) / speed
                if wait < soonest[0]:
                    soonest = (max(wait, 0.0), k, None, axis)
    if len(pairs) > _FEW_PAIRS and soonest[0] < math.inf:
        pairs = _within_reach(positions, velocities, sizes, pairs, soonest[0])
    for i, j in pairs.tolist():
        gap = [a - b for a, b in zip(x[i], x[j], strict=True)]
        closing = [a - b for a, b in zip(v[i], v[j], strict=True)]
        approach = sum(a * b for a, b in zip(gap, closing, strict=True))
        # Only a pair that approaches can collide, so that one which just did cannot stick.
        if approach < 0:
            clearance = sum(a * a for a in gap) - (radii[i] + radii[j]) ** 2
            discriminant = approach**2 - sum(a * a for a in closing) * clearance
            if discriminant > 0:
                wait = clearance / (math.sqrt(discriminant) - approach)
                if wait < soonest[0]:
                    soonest = (max(wait, 0.0), i, j, 0)
    return soonest


def _within_reach(x: Array, v: Array, radii: Array, pairs: Array, wait: float) -> Array:
    """The pairs that could touch by then, with room for rounding."""
    i, j = pairs.T
    distances, speeds = (np.linalg.norm(a[i] - a[j], axis=1) for a in (x, v))
    return np.asarray(pairs[distances - speeds * wait <= radii[i] + radii[j] + 1e-6])
