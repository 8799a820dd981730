"""An HDF5 file's arrays as fields: unpacked, joined into channels, or constant."""

import functools
import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from psvit.data import packing
from psvit.data.arrays import MOST_CHANNELS
from psvit.data.clips import Array, reading
from psvit.data.handles import kept_open

WELL_GROUPS = ("t0_fields", "t1_fields", "t2_fields")


@dataclass(frozen=True, eq=False)
class Stored:
    """One of a file's arrays."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any]

    @property
    def leaf(self) -> str:
        return posixpath.basename(self.name)

    @property
    def group(self) -> str:
        group = posixpath.dirname(self.name)
        return "" if group in WELL_GROUPS else group

    @property
    def is_pixels(self) -> bool:
        return self.dtype == np.uint8 and not packing.is_packed(self.attributes)

    @property
    def is_constant(self) -> bool:
        return not self.attributes.get("time_varying", True)

    def read(self, path: Path, index: Any) -> Array:
        values = self._unpacked(path, index)
        if not packing.is_packed(self.attributes):
            return values
        return packing.within(values, *packing.limits(self.attributes, self.dtype))

    def limited(self, path: Path, channels: tuple[str, ...]) -> packing.Limited:
        """Its sample is a few places along each axis before the grid."""
        leading = self.shape[: -3 if self.shape[-1] <= MOST_CHANNELS else -2]
        index = tuple(slice(None, None, max(1, side // 2)) for side in leading)
        sample = functools.partial(self._unpacked, path, index)
        limits = packing.limits(self.attributes, self.dtype)
        return packing.Limited(self.leaf, channels, limits, sample)

    def _unpacked(self, path: Path, index: Any) -> Array:
        with reading(path):
            stored = np.asarray(kept_open(path, self.name)[index])
        return packing.unpacked(stored, self.attributes)


@dataclass(frozen=True)
class Fields:
    """Arrays that read as one, in physical units. After `lead`, their components are joined."""

    path: Path
    members: tuple[Stored, ...]
    lead: tuple[int, ...] | None
    dtype = np.dtype(np.float32)

    def __call__(self) -> "Fields":
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        if self.lead is None:
            return self.members[0].shape
        return *self.lead, sum(math.prod(x.shape[len(self.lead) :]) for x in self.members)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: tuple[Any, ...]) -> Array:
        if self.lead is None:
            return self.members[0].read(self.path, index)
        parts = [array.read(self.path, index[:-1]) for array in self.members]
        return np.concatenate([part.reshape(*part.shape[:3], -1) for part in parts], axis=3)


@dataclass(frozen=True)
class Constant:
    """A field without time, for each clip or for all. The Well gives 1 to a side that is even."""

    array: Stored
    has_rows: bool
    count: int  # of its components
    grid: tuple[int, ...]

    @staticmethod
    def of(array: Stored, clips: int, grid: tuple[int, ...]) -> "Constant | None":
        shape, is_declared = array.shape, array.is_constant
        for has_rows in (True, False):
            if has_rows != array.attributes.get("sample_varying", has_rows):
                continue
            sides, rest = shape[has_rows:][:2], shape[has_rows + 2 :]
            fits = [a == b or (is_declared and a == 1) for a, b in zip(sides, grid, strict=False)]
            is_small = all(side <= MOST_CHANNELS for side in rest)
            if fits == [True, True] and is_small and (not has_rows or shape[0] == clips):
                return Constant(array, has_rows, math.prod(rest), grid)
        return None


def read_constants(path: Path, constants: Sequence[Constant], row: int) -> Array:
    planes = []
    for constant in constants:
        values = constant.array.read(path, row if constant.has_rows else ())
        values = values.reshape(*values.shape[:2], -1).transpose(2, 0, 1)
        planes.append(np.broadcast_to(values, (constant.count, *constant.grid)))
    return np.concatenate(planes)
