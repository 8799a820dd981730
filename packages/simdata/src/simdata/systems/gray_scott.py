"""Reaction and diffusion in a closed dish: u + 2v -> 3v, with u fed and v killed."""

from dataclasses import dataclass

import numpy as np

from simdata.arrays import Array, drift
from simdata.dynamics.runge_kutta import damped_step
from simdata.dynamics.spectral import Basis, basis, transform, unresolved
from simdata.ranges import Range
from simdata.rendering.fields import FieldScene, colour_mapped
from simdata.system import Motion, Parameters, System, Trial

_DIFFUSIVITIES = np.array([4e-5, 2e-5])[:, None, None]
_COLOURS = ((0.02, 0.02, 0.1), (0.3, 0.07, 0.45), (0.75, 0.2, 0.4), (1, 0.55, 0.2), (1, 0.97, 0.7))
_BRIGHTEST = 0.42


@dataclass(frozen=True, kw_only=True)
class GrayScott(System):
    name = "gray-scott"
    ranges = {
        "feed": Range(0.028, 0.042, ood=(0.042, 0.054), limits=(0, 1)),
        "kill": Range(0.057, 0.062, ood=(0.062, 0.064), limits=(0, 1)),
        "seeds": Range(3, 8, limits=(1, 64), whole=True),
    }
    field_names = ("u", "v")

    frame_interval: float = 24.0
    substeps: int = 8
    modes: int = 64

    def simulate(self, trial: Trial) -> Motion:
        grid = basis(self.modes, 3 * self.modes // 2)
        places = trial.rng.uniform(
            (0.1, 0.1, 0.04), (0.9, 0.9, 0.07), (int(trial.parameters["seeds"]), 3)
        )
        seeded = 1 - np.prod([1 - grid.bump(x, y, r, power=2) for x, y, r in places], axis=0)
        return self.react(transform(grid.to_cos, np.array([1 - seeded / 2, seeded / 4])), trial)

    def react(self, start: Array, trial: Trial) -> Motion:
        grid = basis(self.modes, 3 * self.modes // 2)
        feed, dt = trial.parameters["feed"], self.frame_interval / self.substeps
        removal = np.array([feed, feed + trial.parameters["kill"]])
        decay = np.exp(_DIFFUSIVITIES * grid.laplacian * dt / 2)

        def reaction(state: Array) -> Array:
            u, v = transform(grid.cos, state)
            converted = transform(grid.to_cos, u * v * v)
            rate: Array = -removal[:, None, None] * state
            rate[0] -= converted
            rate[1] += converted
            rate[0, 0, 0] += feed
            return rate

        state, states, means = start, [start], [start[:, 0, 0].copy()]
        for _ in range(trial.frames - 1):
            for _ in range(self.substeps):
                state = damped_step(reaction, decay, state, dt)
                means.append(state[:, 0, 0].copy())
            states.append(state)
        # The reaction keeps u + v, so the total changes only by what is fed and removed.
        inflow = feed - np.array(means) @ removal
        balance = np.sum(means, axis=1) - dt * (np.cumsum(inflow) - inflow / 2)
        series = np.array(states)
        return Motion(series, {"mass": drift(balance, 1), "resolution": unresolved(series)})

    def scene(self, parameters: Parameters, motion: Motion) -> FieldScene:
        return FieldScene(motion.state, _fields, _picture)


def _fields(grid: Basis, series: Array) -> Array:
    return transform(grid.cos, series)


def _picture(grid: Basis, series: Array, channels: int) -> Array:
    return colour_mapped(transform(grid.cos, series[:, 1]) / _BRIGHTEST, _COLOURS, channels)
