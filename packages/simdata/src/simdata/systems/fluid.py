"""Blobs of dye in a stirred tank."""

from dataclasses import dataclass

import numpy as np

from simdata._common.errors import InputError
from simdata.arrays import Array
from simdata.clip import Clip, Film
from simdata.dynamics.hard_spheres import scatter
from simdata.dynamics.navier_stokes import flow, grid_for, kinetic_energy, velocity
from simdata.dynamics.spectral import Basis, transform
from simdata.ranges import NOT_NEGATIVE, POSITIVE, Range
from simdata.rendering.fields import FieldScene
from simdata.rendering.painting import levels
from simdata.system import Motion, Parameters, System, Trial

_DYES = ((1.0, 0.45, 0.1), (0.1, 0.6, 1.0), (0.35, 1.0, 0.3))
_STIRRED_MODES = 3
_OPACITY = 3.0
# The series rings faintly about sharp filaments. Pictures show no dye below this.
_FAINTEST = 0.01


@dataclass(frozen=True, kw_only=True)
class Fluid(System):
    """`speed` is the root mean square of the first frame's random flow."""

    name = "fluid"
    ranges = {
        "viscosity": Range(0.001, 0.004, ood=(0.004, 0.008), limits=POSITIVE),
        "speed": Range(0.2, 0.3, limits=NOT_NEGATIVE),
        "radius": Range(0.08, 0.12, limits=(0.03, 0.15)),
    }
    field_names = ("velocity_x", "velocity_y", "dye")

    frame_interval: float = 0.05
    substeps: int | None = None
    modes: int = 48
    diffusivity: float = 2e-4
    blobs: int = 3

    def __post_init__(self) -> None:
        if self.diffusivity < 0 or not 1 <= self.blobs <= len(_DYES):
            raise InputError(f"diffusivity must be 0 or more, and blobs from 1 to {len(_DYES)}.")

    def simulate(self, trial: Trial) -> Motion:
        grid, radius = grid_for(self.modes), trial.parameters["radius"]
        start = np.zeros((1 + self.blobs, self.modes, self.modes))
        stirred = slice(1, 1 + _STIRRED_MODES)
        start[0, stirred, stirred] = trial.rng.normal(size=(_STIRRED_MODES, _STIRRED_MODES))
        start[0] *= trial.parameters["speed"] / np.sqrt(2 * kinetic_energy(grid, start[0]))
        for k, (x, y) in enumerate(scatter(np.full(self.blobs, 1.4 * radius), 2, trial.rng)):
            start[1 + k] = transform(grid.to_cos, grid.bump(x, y, radius, power=3))
        series, errors = flow(
            start,
            viscosity=trial.parameters["viscosity"],
            diffusivity=self.diffusivity,
            frames=trial.frames,
            frame_interval=self.frame_interval,
            substeps=self.substeps,
        )
        return Motion(series, errors)

    def scene(self, parameters: Parameters, motion: Motion) -> FieldScene:
        return _Tank(motion.state, _fields, _picture)


class _Tank(FieldScene):
    """In pictures each blob is a body: its dye's centroid, and a disc of the same spread."""

    def render(self, film: Film) -> Clip:
        clip = super().render(film)
        if film.fields:
            return clip
        grid = grid_for(self.series.shape[-1])
        clip = Clip.empty(clip.frames, self.series.shape[1] - 1)
        for frame, state in enumerate(self.series):
            dye = transform(grid.cos, state[1:])
            dye /= dye.sum(axis=(1, 2), keepdims=True)
            marginals = np.stack([dye.sum(axis=1), dye.sum(axis=2)], axis=1)  # (K, 2, cells)
            centre = marginals @ grid.centres
            half = 2 * np.sqrt(np.maximum(marginals @ grid.centres**2 - centre**2, 0))
            carried = np.einsum("kyx,dyx->kd", dye, velocity(grid, state[0]))
            clip.positions[frame] = film.size * centre
            clip.velocities[frame] = film.size * film.frame_interval * carried
            clip.radii[frame] = film.size * np.sqrt((half**2).mean(axis=1))
            low, high = np.maximum(centre - half, 0), np.minimum(centre + half, 1)
            clip.boxes[frame] = film.size * np.hstack([low, high - low])
        clip.visible[:] = 1
        return clip


def _fields(grid: Basis, series: Array) -> Array:
    dye = transform(grid.cos, series[:, 1:].sum(axis=1))
    return np.stack([*velocity(grid, series[:, 0]), dye], axis=1)


def _picture(grid: Basis, series: Array, channels: int) -> Array:
    inks = levels(_DYES[: series.shape[1] - 1], channels) / 255
    dye = transform(grid.cos, np.einsum("tkyx,kc->tcyx", series[:, 1:], inks))
    # Saturating, as real dye does, keeps thin filaments visible.
    return np.asarray(np.expm1(-_OPACITY * (dye - _FAINTEST)) / np.expm1(-_OPACITY))
