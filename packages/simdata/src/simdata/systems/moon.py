"""A moon in orbit about a fixed body, with G = 1."""

import cmath
import math
from dataclasses import dataclass

import numpy as np

from simdata.arrays import drift, pairs
from simdata.dynamics.runge_kutta import integrate
from simdata.ranges import POSITIVE, Range
from simdata.rendering.flat import Scene
from simdata.rendering.painting import Body
from simdata.rendering.shapes import Disc
from simdata.system import Motion, Parameters, System, Trial

_SIDE = 20.0
_CLEARANCE = 0.3


@dataclass(frozen=True, kw_only=True)
class Moon(System):
    """`speed` is a share of the circular orbit's. An orbit's shape, and so whether it crashes or
    leaves the frame, then has nothing to do with the mass, which only sets its pace."""

    name = "moon"
    ranges = {
        "mass": Range(72, 200, ood=(200, 300), limits=POSITIVE),
        "speed": Range(0.75, 1.2, limits=(0.01, 1.41)),
        "distance": Range(4, 8.5, limits=(0.1, _SIDE / 2)),
        "angle": Range(-math.pi, math.pi),
        "moon_radius": Range(0.75, 1.1, limits=POSITIVE),
        "planet_radius": Range(1.3, 2.0, limits=POSITIVE),
    }
    state_names = ("x", "y", "vx", "vy")

    frame_interval: float = 0.08
    substeps: int = 4

    def accepts(self, parameters: Parameters) -> bool:
        distance, squared = parameters["distance"], parameters["speed"] ** 2
        nearest, farthest = sorted([distance, distance * squared / (2 - squared)])
        margin = parameters["moon_radius"] + _CLEARANCE
        return nearest - margin > parameters["planet_radius"] and farthest + margin < _SIDE / 2

    def simulate(self, trial: Trial) -> Motion:
        mass, distance = trial.parameters["mass"], trial.parameters["distance"]
        outward = cmath.exp(1j * trial.parameters["angle"])
        position, velocity = integrate(
            lambda position, _: position * (-mass / abs(position) ** 3),
            distance * outward,
            1j * outward * trial.parameters["speed"] * math.sqrt(mass / distance),
            frames=trial.frames,
            frame_interval=self.frame_interval,
            substeps=self.substeps,
        )
        energy = np.abs(velocity) ** 2 / 2 - mass / np.abs(position)
        spin = (position.conj() * velocity).imag
        errors = {"energy": drift(energy, -energy[0]), "angular_momentum": drift(spin, spin[0])}
        return Motion(np.hstack([pairs(position), pairs(velocity)]), errors)

    def scene(self, parameters: Parameters, motion: Motion) -> Scene:
        planet = Body(Disc((0, 0), parameters["planet_radius"]), colour=(0.14, 0.28, 0.5))
        moon = Disc(motion.state[:, :2], parameters["moon_radius"])
        return Scene([planet, Body(moon, motion.state[:, 2:], (1, 0.96, 0.82))], _SIDE)
