"""A square membrane with fixed edges, let go from a few bumps."""

from dataclasses import dataclass

import numpy as np

from simdata.arrays import Array, drift
from simdata.dynamics.spectral import Basis, basis, transform, unresolved
from simdata.ranges import POSITIVE, Range
from simdata.rendering.fields import FieldScene, colour_mapped
from simdata.system import Motion, Parameters, System, Trial

_COLOURS = (
    (0.02, 0.19, 0.42),
    (0.3, 0.6, 0.8),
    (0.97, 0.97, 0.96),
    (0.9, 0.45, 0.3),
    (0.45, 0, 0.1),
)
_CONTRAST = 3.0


@dataclass(frozen=True, kw_only=True)
class Wave(System):
    name = "wave"
    ranges = {
        "speed": Range(0.2, 0.6, ood=(0.6, 0.9), limits=POSITIVE),
        "bumps": Range(1, 3, limits=(1, 32), whole=True),
        "radius": Range(0.05, 0.08, limits=(0.005, 0.15)),
    }
    field_names = ("height", "height_rate")

    modes: int = 48

    def simulate(self, trial: Trial) -> Motion:
        grid, rng = basis(self.modes, 2 * self.modes), trial.rng
        radius = trial.parameters["radius"]
        places = rng.uniform(3 * radius, 1 - 3 * radius, (int(trial.parameters["bumps"]), 2))
        bumps = [rng.choice([-1, 1]) * grid.bump(x, y, radius) for x, y in places]
        return self.release(transform(grid.to_sin, np.sum(bumps, axis=0)), trial)

    def release(self, start: Array, trial: Trial) -> Motion:
        """Each sine mode is a harmonic oscillator, so there is no error in time."""
        grid = basis(self.modes, 2 * self.modes)
        frequency = trial.parameters["speed"] * np.sqrt(-grid.laplacian)
        phase = frequency * self.frame_interval * np.arange(trial.frames)[:, None, None]
        height, rate = start * np.cos(phase), -start * frequency * np.sin(phase)
        energy = (rate**2 + (frequency * height) ** 2).sum(axis=(1, 2))
        errors = {"energy": drift(energy, energy[0]), "resolution": unresolved(start[None])}
        return Motion(np.stack([height, rate], axis=1), errors)

    def scene(self, parameters: Parameters, motion: Motion) -> FieldScene:
        return FieldScene(motion.state, _fields, _picture)


def _fields(grid: Basis, series: Array) -> Array:
    return transform(grid.sin, series)


def _picture(grid: Basis, series: Array, channels: int) -> Array:
    shade = 0.5 + 0.5 * np.tanh(_CONTRAST * transform(grid.sin, series[:, 0]))
    return colour_mapped(shade, _COLOURS, channels)
