"""Counting stretches of tokens by hash. The hashes are unkeyed: they must never leave memory."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from memguard.example import Ids

Hashes = NDArray[np.uint64]

_WEIGHTS = np.random.default_rng(0).integers(2**63, size=64, dtype=np.uint64) * 2 + 1


def window_hashes(ids: Ids, size: int) -> Hashes:
    """One hash for each stretch of `size` tokens, by its first position."""
    if len(ids) < size:
        return np.zeros(0, np.uint64)
    hashes: Hashes = sliding_window_view(ids.astype(np.uint64) + 1, size) @ _WEIGHTS[:size]
    return hashes


class WindowCounts:
    """How often each of a fixed set of hashes occurs in a stream."""

    def __init__(self, wanted: Iterable[Hashes]) -> None:
        self._hashes = np.unique(np.concatenate([np.zeros(1, np.uint64), *wanted]))
        self._counts = np.zeros(len(self._hashes), np.int64)

    def add(self, hashes: Hashes) -> None:
        """Count one record. A hash counts once, however often the record holds it."""
        slots = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        self._counts[slots[self._hashes[slots] == hashes]] += 1

    def __getitem__(self, hashes: Hashes) -> Ids:
        return self._counts[np.searchsorted(self._hashes, hashes)]
