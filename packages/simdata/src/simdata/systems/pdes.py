"""Partial differential equations on the unit square: waves, reaction-diffusion and a fluid.

Each state is a sine or cosine series, (T, ..., M, M), with y down.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simdata._common.errors import InputError
from simdata.clip import Array, Clip, VideoFormat, empty_clip
from simdata.scene import levels
from simdata.solvers import Basis, basis, damped_step, drift, transform, unresolved
from simdata.system import NOT_NEGATIVE, POSITIVE, Motion, Parameters, Range, System, Trial
from simdata.systems.balls import scatter

_BLOCK_PIXELS = 2**18
_WAVE_COLOURS = (
    (0.02, 0.19, 0.42),
    (0.3, 0.6, 0.8),
    (0.97, 0.97, 0.96),
    (0.9, 0.45, 0.3),
    (0.45, 0, 0.1),
)
_WAVE_CONTRAST = 3.0
_DIFFUSIVITIES = np.array([4e-5, 2e-5])[:, None, None]
_V_SHADES = ((0.02, 0.02, 0.1), (0.3, 0.07, 0.45), (0.75, 0.2, 0.4), (1, 0.55, 0.2), (1, 0.97, 0.7))
_BRIGHTEST_V = 0.42
_DYES = ((1.0, 0.45, 0.1), (0.1, 0.6, 1.0), (0.35, 1.0, 0.3))
_STIRRED_MODES = 3
_OPACITY = 3.0
# The series rings faintly about sharp filaments. Pictures show no dye below this.
_FAINTEST = 0.01
# The largest product of step, wavenumber and speed. Runge-Kutta is stable up to 2.8.
_COURANT = 2.0
_MOST_SUBSTEPS = 200


class _Pde(System):
    @abstractmethod
    def fields(self, grid: Basis, series: Array) -> Array:
        """Some frames of the state as (T, C, H, W) numbers."""

    @abstractmethod
    def picture(self, grid: Basis, series: Array, channels: int) -> Array:
        """Likewise, as brightness from 0 to 1."""

    def ground_truth(self, frames: Array, series: Array, video: VideoFormat) -> Clip:
        return empty_clip(frames)

    def scene(self, parameters: Parameters, motion: Motion) -> "_FieldScene":
        return _FieldScene(self, motion.state)


@dataclass(frozen=True, eq=False)
class _FieldScene:
    """Each pixel is the mean of the fields over its cell."""

    pde: _Pde
    series: Array

    def render(self, video: VideoFormat) -> Clip:
        grid = basis(self.series.shape[-1], video.size, averaged=True)
        shape = (video.frames, video.channels, video.size, video.size)
        frames = np.empty(shape, np.float32 if video.fields else np.uint8)
        block = max(1, _BLOCK_PIXELS // video.size**2)
        for start in range(0, video.frames, block):
            part = slice(start, start + block)
            if video.fields:
                frames[part] = self.pde.fields(grid, self.series[part])
            else:
                picture = self.pde.picture(grid, self.series[part], video.channels)
                frames[part] = np.clip(picture, 0, 1) * 255 + 0.5
        if video.fields:
            return empty_clip(frames)
        return self.pde.ground_truth(frames, self.series, video)


def _colour_mapped(values: Array, stops: Sequence[Sequence[float]], channels: int) -> Array:
    """(T, H, W) from 0 to 1 as (T, C, H, W), through evenly spaced colours."""
    if channels == 1:
        return values[:, None]
    places = np.linspace(0, 1, len(stops))
    return np.stack([np.interp(values, places, shades) for shades in np.transpose(stops)], axis=1)


@dataclass(frozen=True, kw_only=True)
class Wave(_Pde):
    """A square membrane with fixed edges, let go from a few bumps."""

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
        return self.evolve(transform(grid.to_sin, np.sum(bumps, axis=0)), trial)

    def evolve(self, start: Array, trial: Trial) -> Motion:
        """Each sine mode is a harmonic oscillator, so there is no error in time."""
        grid = basis(self.modes, 2 * self.modes)
        frequency = trial.parameters["speed"] * np.sqrt(-grid.laplacian)
        phase = frequency * self.frame_interval * np.arange(trial.frames)[:, None, None]
        height, rate = start * np.cos(phase), -start * frequency * np.sin(phase)
        energy = (rate**2 + (frequency * height) ** 2).sum(axis=(1, 2))
        errors = {"energy": drift(energy, energy[0]), "resolution": unresolved(start[None])}
        return Motion(np.stack([height, rate], axis=1), errors)

    def fields(self, grid: Basis, series: Array) -> Array:
        return transform(grid.sin, series)

    def picture(self, grid: Basis, series: Array, channels: int) -> Array:
        shade = 0.5 + 0.5 * np.tanh(_WAVE_CONTRAST * transform(grid.sin, series[:, 0]))
        return _colour_mapped(shade, _WAVE_COLOURS, channels)


@dataclass(frozen=True, kw_only=True)
class GrayScott(_Pde):
    """Reaction and diffusion in a closed dish: u + 2v -> 3v, with u fed and v killed."""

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
        seeds = int(trial.parameters["seeds"])
        places = trial.rng.uniform((0.1, 0.1, 0.04), (0.9, 0.9, 0.07), (seeds, 3))
        seeded = 1 - np.prod([1 - grid.bump(x, y, r, power=2) for x, y, r in places], axis=0)
        start = transform(grid.to_cos, np.array([1 - seeded / 2, seeded / 4]))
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

    def fields(self, grid: Basis, series: Array) -> Array:
        return transform(grid.cos, series)

    def picture(self, grid: Basis, series: Array, channels: int) -> Array:
        return _colour_mapped(transform(grid.cos, series[:, 1]) / _BRIGHTEST_V, _V_SHADES, channels)


@dataclass(frozen=True, kw_only=True)
class Fluid(_Pde):
    """Blobs of dye in a stirred box with free-slip walls: incompressible Navier-Stokes.

    The state is (1 + K, M, M): the vorticity's sine series, then each dye's cosine series.
    `speed` is the root mean square of the first frame's random flow.
    """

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

    @property
    def grid(self) -> Basis:
        """Three cells for two modes leave no aliasing in a product."""
        return basis(self.modes, math.ceil(1.5 * self.modes))

    def simulate(self, trial: Trial) -> Motion:
        grid, radius = self.grid, trial.parameters["radius"]
        start = np.zeros((1 + self.blobs, self.modes, self.modes))
        stirred = slice(1, 1 + _STIRRED_MODES)
        start[0, stirred, stirred] = trial.rng.normal(size=(_STIRRED_MODES, _STIRRED_MODES))
        start[0] *= trial.parameters["speed"] / np.sqrt(2 * _kinetic_energy(grid, start[0]))
        for k, (x, y) in enumerate(scatter(np.full(self.blobs, 1.4 * radius), 2, trial.rng)):
            start[1 + k] = transform(grid.to_cos, grid.bump(x, y, radius, power=3))
        return self.evolve(start, trial)

    def evolve(self, start: Array, trial: Trial) -> Motion:
        """Without `substeps`, each frame takes as many as its fastest current needs."""
        grid, viscosity = self.grid, trial.parameters["viscosity"]
        spreading = np.array([viscosity] + [self.diffusivity] * (len(start) - 1))[:, None, None]

        def advection(state: Array) -> Array:
            u, v = _velocity(grid, state[0])
            rate = np.empty_like(state)
            for part, values, slopes, inverse in (
                (slice(0, 1), grid.sin, grid.sin_slope, grid.to_sin),
                (slice(1, None), grid.cos, grid.cos_slope, grid.to_cos),
            ):
                carried = u * transform(values, state[part], slopes)
                carried += v * transform(slopes, state[part], values)
                rate[part] = -transform(inverse, carried)
            return rate

        state, states, dissipated, heat = start, [start], 0.0, [0.0]
        for _ in range(trial.frames - 1):
            steps = self.substeps or _stable_substeps(grid, state[0], self.frame_interval)
            dt = self.frame_interval / steps
            decay = np.exp(spreading * grid.laplacian * dt / 2)
            for _ in range(steps):
                before, state = state, damped_step(advection, decay, state, dt)
                dissipated += viscosity * dt * _mean_enstrophy(before[0], state[0])
            states.append(state)
            heat.append(dissipated)
        history = np.array(states)
        energy, dye = _kinetic_energy(grid, history[:, 0]), history[:, 1:, 0, 0].sum(axis=1)
        errors = {
            "energy": drift(energy + heat, energy[0]),
            "dye": drift(dye, dye[0]),
            "resolution": unresolved(history[:, 0]),
        }
        return Motion(history, errors)

    def fields(self, grid: Basis, series: Array) -> Array:
        dye = transform(grid.cos, series[:, 1:].sum(axis=1))
        return np.stack([*_velocity(grid, series[:, 0]), dye], axis=1)

    def picture(self, grid: Basis, series: Array, channels: int) -> Array:
        inks = levels(_DYES[: series.shape[1] - 1], channels) / 255
        dye = transform(grid.cos, np.einsum("tkyx,kc->tcyx", series[:, 1:], inks))
        # Saturating, as real dye does, keeps thin filaments visible.
        return np.asarray(np.expm1(-_OPACITY * (dye - _FAINTEST)) / np.expm1(-_OPACITY))

    def ground_truth(self, frames: Array, series: Array, video: VideoFormat) -> Clip:
        """Each blob is a body: its dye's centroid, and a disc of the same spread."""
        grid, clip = self.grid, empty_clip(frames, self.blobs)
        for frame, state in enumerate(series):
            dye = transform(grid.cos, state[1:])
            dye /= dye.sum(axis=(1, 2), keepdims=True)
            marginals = np.stack([dye.sum(axis=1), dye.sum(axis=2)], axis=1)  # (K, 2, cells)
            centre = marginals @ grid.centres
            half = 2 * np.sqrt(np.maximum(marginals @ grid.centres**2 - centre**2, 0))
            carried = np.einsum("kyx,dyx->kd", dye, _velocity(grid, state[0]))
            clip.positions[frame] = video.size * centre
            clip.velocities[frame] = video.size * video.frame_interval * carried
            clip.radii[frame] = video.size * np.sqrt((half**2).mean(axis=1))
            low, high = np.maximum(centre - half, 0), np.minimum(centre + half, 1)
            clip.boxes[frame] = video.size * np.hstack([low, high - low])
        clip.visible[:] = 1
        return clip


def _stream_function(grid: Basis, vorticity: Array) -> Array:
    return vorticity / np.maximum(-grid.laplacian, 1.0)


def _velocity(grid: Basis, vorticity: Array) -> tuple[Array, Array]:
    stream = _stream_function(grid, vorticity)
    return transform(grid.sin_slope, stream, grid.sin), -transform(grid.sin, stream, grid.sin_slope)


def _kinetic_energy(grid: Basis, vorticity: Array) -> Array:
    return np.asarray((vorticity * _stream_function(grid, vorticity)).sum(axis=(-2, -1)) / 8)


def _mean_enstrophy(before: Array, after: Array) -> float:
    """Over a step. The logarithmic mean is exact for pure decay, however fast."""
    first, last = float((before**2).sum() / 4), float((after**2).sum() / 4)
    if min(first, last) == 0 or math.isclose(first, last):
        return last
    return (first - last) / math.log(first / last)


def _stable_substeps(grid: Basis, vorticity: Array, interval: float) -> int:
    u, v = _velocity(grid, vorticity)
    courant = (np.abs(u) + np.abs(v)).max() * grid.wavenumbers[-1] * interval
    return int(np.clip(math.ceil(courant / _COURANT), 1, _MOST_SUBSTEPS))
