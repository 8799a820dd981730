"""Sine and cosine series on the unit square. Arrays are (..., y, x), and y points down.

At these sizes a matrix product is faster than an FFT, and it evaluates a series on any grid.
"""

import functools
from dataclasses import dataclass

import numpy as np

from simdata.arrays import Array


@dataclass(frozen=True, eq=False)
class Basis:
    """Modes 0..M-1 at the centres of P cells. Each matrix is (P, M)."""

    centres: Array
    wavenumbers: Array
    sin: Array
    cos: Array

    @functools.cached_property
    def laplacian(self) -> Array:
        return np.asarray(-np.add.outer(self.wavenumbers**2, self.wavenumbers**2))

    @functools.cached_property
    def sin_slope(self) -> Array:
        return np.asarray(self.cos * self.wavenumbers)

    @functools.cached_property
    def cos_slope(self) -> Array:
        return np.asarray(-self.sin * self.wavenumbers)

    @functools.cached_property
    def to_sin(self) -> Array:
        return np.ascontiguousarray(self.sin.T * 2 / len(self.centres))

    @functools.cached_property
    def to_cos(self) -> Array:
        weights = np.where(self.wavenumbers == 0, 1, 2) / len(self.centres)
        return np.ascontiguousarray((self.cos * weights).T)

    def bump(self, x: float, y: float, radius: float, power: float = 1) -> Array:
        """A Gaussian, which a higher `power` flattens towards a disc."""
        squared = np.add.outer((self.centres - y) ** 2, (self.centres - x) ** 2)
        return np.exp(-((squared / radius**2) ** power))


def transform(rows: Array, values: Array, columns: Array | None = None) -> Array:
    """Apply one matrix along y and another, or the same, along x."""
    return np.asarray(rows @ values @ (rows if columns is None else columns).T)


@functools.lru_cache(maxsize=8)
def basis(modes: int, cells: int, *, averaged: bool = False) -> Basis:
    """`averaged` gives each cell's mean instead of the value at its centre."""
    centres = (np.arange(cells) + 0.5) / cells
    wavenumbers = np.pi * np.arange(modes)
    phases = np.outer(centres, wavenumbers)
    weights = np.sinc(np.arange(modes) / (2 * cells)) if averaged else 1
    return Basis(centres, wavenumbers, np.sin(phases) * weights, np.cos(phases) * weights)


def unresolved(series: Array) -> float:
    """The largest share of a frame's power that lies in the top tenth of the modes."""
    power = series.reshape(len(series), -1, *series.shape[-2:]) ** 2
    resolved = int(0.9 * series.shape[-1])
    total = power.sum(axis=(1, 2, 3))
    tail = total - power[..., :resolved, :resolved].sum(axis=(1, 2, 3))
    return float((tail / np.maximum(total, 1e-300)).max())
