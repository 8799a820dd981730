"""Incompressible flow in a unit box with free-slip walls, carrying dyes.

The state is (1 + K, M, M): the vorticity's sine series, then each dye's cosine series.
"""

import math

import numpy as np

from simdata.arrays import Array, drift
from simdata.dynamics.runge_kutta import damped_step
from simdata.dynamics.spectral import Basis, basis, transform, unresolved

# The largest product of step, wavenumber and speed. Runge-Kutta is stable up to 2.8.
_COURANT = 2.0
_MOST_SUBSTEPS = 200


def grid_for(modes: int) -> Basis:
    """Three cells for two modes leave no aliasing in a product."""
    return basis(modes, math.ceil(1.5 * modes))


def stream_function(grid: Basis, vorticity: Array) -> Array:
    return vorticity / np.maximum(-grid.laplacian, 1.0)


def velocity(grid: Basis, vorticity: Array) -> tuple[Array, Array]:
    stream = stream_function(grid, vorticity)
    return transform(grid.sin_slope, stream, grid.sin), -transform(grid.sin, stream, grid.sin_slope)


def kinetic_energy(grid: Basis, vorticity: Array) -> Array:
    return np.asarray((vorticity * stream_function(grid, vorticity)).sum(axis=(-2, -1)) / 8)


def flow(
    start: Array,
    *,
    viscosity: float,
    diffusivity: float,
    frames: int,
    frame_interval: float,
    substeps: int | None,
) -> tuple[Array, dict[str, float]]:
    """Without `substeps`, each frame takes as many as its fastest current needs."""
    grid = grid_for(start.shape[-1])
    spreading = np.array([viscosity] + [diffusivity] * (len(start) - 1))[:, None, None]

    def advection(state: Array) -> Array:
        u, v = velocity(grid, state[0])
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
    for _ in range(frames - 1):
        steps = substeps or _stable_substeps(grid, state[0], frame_interval)
        dt = frame_interval / steps
        decay = np.exp(spreading * grid.laplacian * dt / 2)
        for _ in range(steps):
            before, state = state, damped_step(advection, decay, state, dt)
            dissipated += viscosity * dt * _mean_enstrophy(before[0], state[0])
        states.append(state)
        heat.append(dissipated)
    history = np.array(states)
    energy, dye = kinetic_energy(grid, history[:, 0]), history[:, 1:, 0, 0].sum(axis=1)
    return history, {
        "energy": drift(energy + heat, energy[0]),
        "dye": drift(dye, dye[0]),
        "resolution": unresolved(history[:, 0]),
    }


def _mean_enstrophy(before: Array, after: Array) -> float:
    """Over a step. The logarithmic mean is exact for pure decay, however fast."""
    first, last = float((before**2).sum() / 4), float((after**2).sum() / 4)
    if min(first, last) == 0 or math.isclose(first, last):
        return last
    return (first - last) / math.log(first / last)


def _stable_substeps(grid: Basis, vorticity: Array, interval: float) -> int:
    u, v = velocity(grid, vorticity)
    courant = (np.abs(u) + np.abs(v)).max() * grid.wavenumbers[-1] * interval
    return int(np.clip(math.ceil(courant / _COURANT), 1, _MOST_SUBSTEPS))
