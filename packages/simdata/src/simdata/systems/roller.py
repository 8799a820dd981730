"""A ball let go on a track with two valleys."""

from dataclasses import dataclass

import numpy as np

from simdata._common.errors import InputError
from simdata.arrays import drift, pairs
from simdata.dynamics.track import Rider, height, ride, slope
from simdata.ranges import NOT_NEGATIVE, Range
from simdata.rendering.flat import Scene
from simdata.rendering.painting import Body, Prop
from simdata.rendering.shapes import Curve, Disc
from simdata.system import Motion, Parameters, System, Trial

_RADIUS = 0.32
_RAIL_WIDTH = 0.1


@dataclass(frozen=True, kw_only=True)
class Roller(System):
    name = "roller"
    ranges = {
        "gravity": Range(0, 100, ood=(100, 150), limits=NOT_NEGATIVE),
        "start": Range(-3, 3, limits=(-3, 3)),
    }
    state_names = ("x", "y", "vx", "vy", "in_flight")

    frame_interval: float = 0.025
    substeps: int | None = None
    restitution: float = 0.8

    def __post_init__(self) -> None:
        if not 0 <= self.restitution <= 1:
            raise InputError(f"restitution must lie within 0:1, not {self.restitution}.")

    def simulate(self, trial: Trial) -> Motion:
        gravity = trial.parameters["gravity"]
        rider = Rider(gravity, self.restitution, trial.parameters["start"])
        substeps = self.substeps or rider.substeps(self.frame_interval)
        state, lost, landed = ride(rider, trial.frames, self.frame_interval, substeps)
        energy = (state[:, 2:4] ** 2).sum(axis=1) / 2 + gravity * state[:, 1] + lost
        return Motion(state, {"energy": drift(energy, energy[0])}, landed[:, None])

    def scene(self, parameters: Parameters, motion: Motion) -> Scene:
        # The law holds for the ball's centre, so the rail is drawn a radius below the curve.
        x = np.linspace(-3.03, 3.03, 161)
        tangent = 1 + 1j * slope(x)
        rail = x + 1j * height(x) - 1j * tangent / np.abs(tangent) * (_RADIUS + _RAIL_WIDTH / 2)
        ball = Body(Disc(motion.state[:, :2], _RADIUS), motion.state[:, 2:4], (1, 0.36, 0.3))
        return Scene([Prop(Curve(pairs(rail), _RAIL_WIDTH)), ball], side=7.2, centre=(0, 3.5))
