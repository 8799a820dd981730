"""A pendulum, let go from rest."""

import math
from dataclasses import dataclass

import numpy as np

from simdata.arrays import drift, pairs
from simdata.dynamics.runge_kutta import integrate
from simdata.ranges import NOT_NEGATIVE, POSITIVE, Range
from simdata.rendering.flat import Scene
from simdata.rendering.painting import Body, Prop
from simdata.rendering.shapes import Disc, Line
from simdata.system import Motion, Parameters, System, Trial

_SIDE = 2.4


@dataclass(frozen=True, kw_only=True)
class Pendulum(System):
    name = "pendulum"
    ranges = {
        "gravity": Range(0, 6, ood=(6, 10), limits=NOT_NEGATIVE),
        "angle": Range(-2.6, 2.6),
        "length": Range(0.6, 1.0, limits=(0.01, _SIDE / 2)),
        "mass": Range(0.5, 2, limits=POSITIVE),
        "radius": Range(0.1, 0.16, limits=(0.001, _SIDE / 2)),
    }
    state_names = ("angle", "angular_velocity")

    frame_interval: float = 0.05
    substeps: int = 2

    def accepts(self, parameters: Parameters) -> bool:
        return parameters["length"] + parameters["radius"] <= _SIDE / 2

    def simulate(self, trial: Trial) -> Motion:
        stiffness = trial.parameters["gravity"] / trial.parameters["length"]
        angle, spin = integrate(
            lambda angle, _: -stiffness * math.sin(angle),
            trial.parameters["angle"],
            0.0,
            frames=trial.frames,
            frame_interval=self.frame_interval,
            substeps=self.substeps,
        )
        energy = spin**2 / 2 + 2 * stiffness * np.sin(angle / 2) ** 2
        return Motion(np.stack([angle, spin], axis=1), {"energy": drift(energy, energy[0])})

    def scene(self, parameters: Parameters, motion: Motion) -> Scene:
        angle, spin = motion.state.T
        bob = -1j * parameters["length"] * np.exp(1j * angle)
        items: list[Prop | Body] = [
            Prop(Disc((0, 0), 0.04)),
            Prop(Line((0, 0), pairs(bob), 0.03)),
            Body(Disc(pairs(bob), parameters["radius"]), pairs(1j * spin * bob), (1, 0.62, 0.15)),
        ]
        return Scene(items, _SIDE)
