"""Elastic spheres in a unit box of any dimension, moved exactly from one contact to the next."""

import math
from dataclasses import dataclass

import numpy as np

from simdata._common.errors import InputError
from simdata.arrays import Array, drift

_MOST_CONTACTS_A_FRAME = 1000
_PLACEMENTS = 2000
_FEW_COUPLES = 15  # are quicker to try than to sift


@dataclass(frozen=True)
class Flight:
    positions: Array  # (T, K, D)
    velocities: Array  # (T, K, D)
    wall_hits: Array  # (T, K) since the frame before
    ball_hits: Array  # (T, K)
    errors: dict[str, float]


def scatter(radii: Array, dimensions: int, rng: np.random.Generator) -> Array:
    """Centres at which no sphere touches a wall or another."""
    centres = np.empty((len(radii), dimensions))
    for _ in range(20):
        for k, radius in enumerate(radii):
            for _ in range(_PLACEMENTS // 20):
                centres[k] = rng.uniform(radius, 1 - radius, dimensions)
                if (np.linalg.norm(centres[:k] - centres[k], axis=1) > radii[:k] + radius).all():
                    break
            else:
                break
        else:
            return centres
    raise InputError(
        f"{len(radii)} balls of radius up to {radii.max():.2g} do not fit in the box. "
        "Lower the range of count or radius."
    )


def fly(
    positions: Array,
    velocities: Array,
    radii: Array,
    times: Array,
    *,
    collide: bool = True,
) -> Flight:
    """Mass goes with volume. Without `collide`, spheres pass through each other."""
    x, v = positions.astype(float), velocities.astype(float)
    count, dimensions = x.shape
    masses = radii**dimensions
    couples = np.stack(np.triu_indices(count if collide else 0, 1), axis=1)
    path, speeds = np.empty((2, len(times), count, dimensions))
    wall_hits, ball_hits = np.zeros((2, len(times), count), bool)
    from_walls, impulses = np.zeros(dimensions), np.empty((len(times), dimensions))
    now, frame, contacts = 0.0, 0, 0
    while True:
        wait, first, second, axis = _next_contact(x, v, radii, couples)
        reached = int(np.searchsorted(times, now + wait, side="right"))
        path[frame:reached] = x + v * (times[frame:reached, None, None] - now)
        speeds[frame:reached], impulses[frame:reached] = v, from_walls
        if reached == len(times):
            break
        contacts = contacts + 1 if reached == frame else 0
        if contacts > _MOST_CONTACTS_A_FRAME:
            raise InputError(
                f"More than {_MOST_CONTACTS_A_FRAME} collisions fall between two frames. "
                "Lower the range of speed, count or radius."
            )
        x += v * wait
        now, frame = now + wait, reached
        if second is None:
            from_walls[axis] -= 2 * masses[first] * v[first, axis]
            v[first, axis] *= -1
            wall_hits[frame, first] = True
        else:
            normal = (x[first] - x[second]) / math.dist(x[first], x[second])
            impulse = 2 * normal * (normal @ (v[first] - v[second]))
            v[first] -= impulse * masses[second] / (masses[first] + masses[second])
            v[second] += impulse * masses[first] / (masses[first] + masses[second])
            ball_hits[frame, [first, second]] = True

    energy = (speeds**2).sum(axis=2) @ masses
    errors = {
        "energy": drift(energy, energy[0]),
        "momentum": drift(masses @ speeds - impulses, math.sqrt(energy[0] * masses.sum())),
    }
    return Flight(path, speeds, wall_hits, ball_hits, errors)


def _next_contact(
    positions: Array, velocities: Array, sizes: Array, couples: Array
) -> tuple[float, int, int | None, int]:
    """The wait, the sphere, and either its partner or the axis of its wall."""
    x, v, radii = positions.tolist(), velocities.tolist(), sizes.tolist()
    soonest: tuple[float, int, int | None, int] = (math.inf, 0, None, 0)
    for k, radius in enumerate(radii):
        for axis, speed in enumerate(v[k]):
            if speed:
                wait = ((1 - radius if speed > 0 else radius) - x[k][axis]) / speed
                if wait < soonest[0]:
                    soonest = (max(wait, 0.0), k, None, axis)
    if len(couples) > _FEW_COUPLES and soonest[0] < math.inf:
        couples = _within_reach(positions, velocities, sizes, couples, soonest[0])
    for i, j in couples.tolist():
        gap = [a - b for a, b in zip(x[i], x[j], strict=True)]
        closing = [a - b for a, b in zip(v[i], v[j], strict=True)]
        approach = sum(a * b for a, b in zip(gap, closing, strict=True))
        # Only a couple that approaches can collide, so that one which just did cannot stick.
        if approach < 0:
            clearance = sum(a * a for a in gap) - (radii[i] + radii[j]) ** 2
            discriminant = approach**2 - sum(a * a for a in closing) * clearance
            if discriminant > 0:
                wait = clearance / (math.sqrt(discriminant) - approach)
                if wait < soonest[0]:
                    soonest = (max(wait, 0.0), i, j, 0)
    return soonest


def _within_reach(x: Array, v: Array, radii: Array, couples: Array, wait: float) -> Array:
    """The couples that could touch by then, with room for rounding."""
    i, j = couples.T
    distances, speeds = (np.linalg.norm(a[i] - a[j], axis=1) for a in (x, v))
    return np.asarray(couples[distances - speeds * wait <= radii[i] + radii[j] + 1e-6])
