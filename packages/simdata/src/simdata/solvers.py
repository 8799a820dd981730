"""Numerical methods: fourth-order Runge-Kutta in time, and sine and cosine series in space."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from simdata.clip import Array

# A float, a complex number or an array. Plain numbers are ten times faster than small arrays.
Value = Any
Acceleration = Callable[[Value, Value], Value]


def integrate(
    acceleration: Acceleration,
    position: Value,
    velocity: Value,
    *,
    frames: int,
    frame_interval: float,
    substeps: int = 8,
) -> tuple[Array, Array]:
    """Solve x'' = acceleration(x, x') by fourth-order Runge-Kutta.

    Args:
        acceleration: A function of x and x', which are floats, complex numbers or arrays.
        position: x at the first frame.
        velocity: x' at the first frame.
        frames: How many frames to return, counting the first.
        frame_interval: The time from one frame to the next.
        substeps: The steps taken in that time.

    Returns:
        x and x' at each frame, along a new first axis.
    """
    dt = frame_interval / substeps
    positions, velocities = [position], [velocity]
    for _ in range(frames - 1):
        for _ in range(substeps):
            position, velocity = rk4_step(acceleration, position, velocity, dt)
        positions.append(position)
        velocities.append(velocity)
    return np.array(positions), np.array(velocities)


def rk4_step(acceleration: Acceleration, x: Value, v: Value, dt: float) -> tuple[Value, Value]:
    half = dt / 2
    a1 = acceleration(x, v)
    v2 = v + half * a1
    a2 = acceleration(x + half * v, v2)
    v3 = v + half * a2
    a3 = acceleration(x + half * v2, v3)
    v4 = v + dt * a3
    a4 = acceleration(x + dt * v3, v4)
    return x + dt / 6 * (v + 2 * (v2 + v3) + v4), v + dt / 6 * (a1 + 2 * (a2 + a3) + a4)


def damped_step(rate: Callable[[Array], Array], decay: Array, y: Array, dt: float) -> Array:
    """A step of y' = Ly + rate(y), given `decay` = exp(L dt / 2).

    The integrating factor solves diffusion exactly, so that it puts no limit on the step.
    """
    k1 = rate(y)
    halfway = decay * y
    k1 *= decay
    k2 = rate(halfway + dt / 2 * k1)
    k3 = rate(halfway + dt / 2 * k2)
    k4 = rate(decay * (halfway + dt * k3))
    return np.asarray(decay * (halfway + dt / 6 * (k1 + 2 * (k2 + k3))) + dt / 6 * k4)


def drift(quantity: Array, scale: float) -> float:
    """How far a conserved quantity strays from its first value, as a share of `scale`."""
    return float(np.abs(quantity - quantity[0]).max() / (scale or 1.0))


class Basis:
    """Sine and cosine modes 0..M-1 on P cells of the unit interval. `sin` and `cos` are (P, M).

    At these sizes a matrix product is faster than an FFT, and it evaluates a series on any grid.
    `averaged` gives each cell's mean instead of the value at its centre.
    """

    def __init__(self, modes: int, cells: int, *, averaged: bool = False) -> None:
        self.centres = (np.arange(cells) + 0.5) / cells
        self.wavenumbers = k = np.pi * np.arange(modes)
        phases = np.outer(self.centres, k)
        weights = np.sinc(np.arange(modes) / (2 * cells)) if averaged else 1
        self.sin, self.cos = np.sin(phases) * weights, np.cos(phases) * weights
        self.sin_slope, self.cos_slope = self.cos * k, -self.sin * k
        self.to_sin = np.ascontiguousarray(self.sin.T * 2 / cells)
        self.to_cos = np.ascontiguousarray((self.cos * (np.where(k == 0, 1, 2) / cells)).T)
        self.laplacian = -np.add.outer(k**2, k**2)

    def bump(self, x: float, y: float, radius: float, power: float = 1) -> Array:
        """A Gaussian, which a higher `power` flattens towards a disc."""
        squared = np.add.outer((self.centres - y) ** 2, (self.centres - x) ** 2)
        return np.exp(-((squared / radius**2) ** power))


basis = functools.lru_cache(maxsize=8)(Basis)


def transform(rows: Array, values: Array, columns: Array | None = None) -> Array:
    """Apply one matrix along y and another, or the same, along x. `values` is (..., y, x)."""
    return np.asarray(rows @ values @ (rows if columns is None else columns).T)


def unresolved(series: Array) -> float:
    """The largest share of a frame's power that lies in the top tenth of the modes."""
    power = series.reshape(len(series), -1, *series.shape[-2:]) ** 2
    resolved = int(0.9 * series.shape[-1])
    total = power.sum(axis=(1, 2, 3))
    tail = total - power[..., :resolved, :resolved].sum(axis=(1, 2, 3))
    return float((tail / np.maximum(total, 1e-300)).max())
