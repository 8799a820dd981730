"""Elastic balls in a unit box, in the plane and in space."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from simdata._common.errors import InputError
from simdata.dynamics.hard_spheres import fly, scatter
from simdata.ranges import NOT_NEGATIVE, Range
from simdata.rendering.flat import Scene
from simdata.rendering.painting import PALETTE, Body
from simdata.rendering.room import Room
from simdata.rendering.shapes import Disc, Polygon
from simdata.system import Motion, Parameters, System, Trial
from simdata.systems.questions import SceneObject, describe_scene

_COLOURS = tuple(PALETTE)
_SHAPES = ("circle", "square", "triangle")
_CORNERS = (None, 4, 3)
_COUNT = Range(1, 3, limits=(1, 32), whole=True)
_RADIUS_LIMITS = (0.005, 0.3)
_STILL_SHARE = 0.25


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

    def launch(self, trial: Trial, still_share: float = 0.0) -> Motion:
        rng, count = trial.rng, int(trial.parameters["count"])
        sizes, paces = 1 + self.variation * rng.uniform(-1, 1, (2, count))
        radii = trial.parameters["radius"] * sizes
        speeds = trial.parameters["speed"] * paces * (rng.random(count) >= still_share)
        headings = rng.normal(size=(count, self.dimensions))
        velocities = headings * (speeds / np.linalg.norm(headings, axis=1))[:, None]
        times = np.arange(trial.frames) * self.frame_interval
        flight = fly(scatter(radii, self.dimensions, rng), velocities, radii, times)
        sizes = np.broadcast_to(radii[:, None], (trial.frames, count, 1))
        extras = {
            "colour": np.resize(rng.permutation(len(_COLOURS)), count),
            "shape": rng.integers(len(_SHAPES), size=count),
            "wall_hits": flight.wall_hits,
            "ball_hits": flight.ball_hits,
        }
        state = np.concatenate([flight.positions, flight.velocities, sizes], axis=2)
        return Motion(state, flight.errors, flight.wall_hits | flight.ball_hits, extras)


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
    attribute_names = {"colour": _COLOURS}

    def simulate(self, trial: Trial) -> Motion:
        return self.launch(trial)

    def scene(self, parameters: Parameters, motion: Motion) -> Room:
        state, codes = motion.state, motion.extras["colour"].tolist()
        colours = [PALETTE[_COLOURS[code]] for code in codes]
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
    attribute_names = {"colour": _COLOURS, "shape": _SHAPES}

    shapes: bool = False
    labels: bool = False

    @property
    def needs_colour(self) -> bool:
        return self.labels

    def simulate(self, trial: Trial) -> Motion:
        return self.launch(trial, _STILL_SHARE if self.labels else 0.0)

    def scene(self, parameters: Parameters, motion: Motion) -> Scene:
        bodies = []
        for k, state in enumerate(motion.state.transpose(1, 0, 2)):
            colour = int(motion.extras["colour"][k])
            kind = int(motion.extras["shape"][k]) if self.shapes or self.labels else 0
            place, corners = (state[:, :2], state[0, 4]), _CORNERS[kind]
            shape = Polygon(*place, corners) if corners else Disc(*place)
            attributes = {"colour": colour, "shape": kind}
            bodies.append(Body(shape, state[:, 2:4], PALETTE[_COLOURS[colour]], attributes))
        return Scene(bodies, side=1, centre=(0.5, 0.5))

    def describe(self, motion: Motion, rng: np.random.Generator) -> dict[str, Any] | None:
        if not self.labels:
            return None
        objects = [
            SceneObject(
                colour=_COLOURS[motion.extras["colour"][k]],
                shape=_SHAPES[motion.extras["shape"][k]],
                velocity=(float(state[2]), float(state[3])),
                hits_wall=bool(motion.extras["wall_hits"][:, k].any()),
                hits_object=bool(motion.extras["ball_hits"][:, k].any()),
            )
            for k, state in enumerate(motion.state[0])
        ]
        return describe_scene(objects, _COLOURS, _SHAPES, rng)
