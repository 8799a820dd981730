"""Fourth-order Runge-Kutta steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from simdata.arrays import Array

# A float, a complex number or an array. Plain numbers are ten times faster than small arrays.
Value = Any
Acceleration = Callable[[Value, Value], Value]


def step(acceleration: Acceleration, x: Value, v: Value, dt: float) -> tuple[Value, Value]:
    half = dt / 2
    a1 = acceleration(x, v)
    v2 = v + half * a1
    a2 = acceleration(x + half * v, v2)
    v3 = v + half * a2
    a3 = acceleration(x + half * v2, v3)
    v4 = v + dt * a3
    a4 = acceleration(x + dt * v3, v4)
    return x + dt / 6 * (v + 2 * (v2 + v3) + v4), v + dt / 6 * (a1 + 2 * (a2 + a3) + a4)


def integrate(
    acceleration: Acceleration,
    position: Value,
    velocity: Value,
    *,
    frames: int,
    frame_interval: float,
    substeps: int = 8,
) -> tuple[Array, Array]:
    """Solve x'' = acceleration(x, x'), and return x and x' at each frame."""
    dt = frame_interval / substeps
    positions, velocities = [position], [velocity]
    for _ in range(frames - 1):
        for _ in range(substeps):
            position, velocity = step(acceleration, position, velocity, dt)
        positions.append(position)
        velocities.append(velocity)
    return np.array(positions), np.array(velocities)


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
