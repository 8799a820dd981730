"""A point mass that slides on the curve y = 3 + x²(x² - 7)/6, flies off it and bounces."""

import math
from dataclasses import dataclass

import numpy as np

from simdata.arrays import Array
from simdata.dynamics.runge_kutta import Value, step

# Bounces shrink without end. One that would rise less than this ends the flight.
_LOWEST_BOUNCE = 1e-5
_LONGEST_STEP = 0.045
_MOST_SUBSTEPS = 1000


def height(x: Value) -> Value:
    return 3 + x * x * (x * x - 7) / 6


def slope(x: Value) -> Value:
    return x * (2 * x * x - 7) / 3


def _bend(x: float) -> float:
    return 2 * x * x - 7 / 3


@dataclass
class Rider:
    gravity: float
    restitution: float
    x: float
    vx: float = 0.0
    lost_energy: float = 0.0
    landings: int = 0
    # In flight: the height, the upward speed, and the time left to the landing.
    flight: tuple[float, float, float] | None = None

    def state(self) -> tuple[float, float, float, float, float]:
        """x, y, vx, vy, and 1 in flight."""
        if self.flight:
            return self.x, self.flight[0], self.vx, self.flight[1], 1.0
        return self.x, height(self.x), self.vx, slope(self.x) * self.vx, 0.0

    def substeps(self, interval: float) -> int:
        """Enough for the fastest that it can go. The valleys lie above 0.5."""
        fastest = math.sqrt(2 * self.gravity * (height(self.x) - 0.5) + self.vx**2)
        return min(1 + int(fastest * interval / _LONGEST_STEP), _MOST_SUBSTEPS)

    def advance(self, dt: float) -> None:
        while dt > 0:
            dt -= self._fly(dt, *self.flight) if self.flight else self._slide(dt)

    def _acceleration(self, x: float, vx: float) -> float:
        rise = x * (2 * x * x - 7) / 3
        return -rise * (self.gravity + (2 * x * x - 7 / 3) * vx * vx) / (1 + rise * rise)

    def _support(self, x: float, vx: float) -> float:
        """Has the sign of the track's normal force: g cos(slope) - v²/r on a crest."""
        return self.gravity + _bend(x) * vx * vx

    def _slide(self, dt: float) -> float:
        x, vx = step(self._acceleration, self.x, self.vx, dt)
        if not abs(x) < 1e3:
            raise OverflowError
        if self._support(x, vx) >= 0:
            self.x, self.vx = x, vx
            return dt
        early, late = 0.0, dt
        for _ in range(50):
            middle = (early + late) / 2
            held = self._support(*step(self._acceleration, self.x, self.vx, middle)) >= 0
            early, late = (middle, late) if held else (early, middle)
        self.x, self.vx = step(self._acceleration, self.x, self.vx, late)
        self._launch(0.0)
        return late

    def _launch(self, rise: float) -> None:
        """Leave the track, gaining on it at the rate `rise`."""
        x, vx = self.x, self.vx
        # The height above the track is a quartic in time. This is that quartic over t.
        roots = np.roots([-(vx**4) / 6, -2 * x * vx**3 / 3, -self._support(x, vx) / 2, rise])
        landings = [root.real for root in roots.tolist() if root.imag == 0 and root.real > 0]
        self.flight = (height(x), slope(x) * vx + rise, min(landings, default=0.0))

    def _fly(self, dt: float, y: float, vy: float, remaining: float) -> float:
        dt = min(dt, remaining)
        self.x += self.vx * dt
        y, vy = y + (vy - self.gravity * dt / 2) * dt, vy - self.gravity * dt
        self.flight = (y, vy, remaining - dt)
        if dt == remaining:
            self._land(vy)
        return dt

    def _land(self, vy: float) -> None:
        rise = slope(self.x)
        length = math.hypot(1, rise)
        inward = (rise * self.vx - vy) / length
        outward = self.restitution * inward
        if outward <= 0 or outward**2 < 2 * self.gravity * _LOWEST_BOUNCE:
            outward = 0.0
        self.vx -= (inward + outward) * rise / length
        self.lost_energy += (inward**2 - outward**2) / 2
        self.landings += 1
        self.flight = None
        if outward or self._support(self.x, self.vx) < 0:
            self._launch(outward * length)


def ride(rider: Rider, frames: int, interval: float, substeps: int) -> tuple[Array, Array, Array]:
    """At each frame: the state, the energy lost so far, and whether it landed since the last."""
    rows = [(*rider.state(), rider.lost_energy, rider.landings)]
    for _ in range(frames - 1):
        for _ in range(substeps):
            rider.advance(interval / substeps)
        rows.append((*rider.state(), rider.lost_energy, rider.landings))
    table = np.array(rows)
    return table[:, :5], table[:, 5], np.diff(table[:, 6], prepend=0) > 0
