"""How closely heads follow the true state: where objects are, their speed, and collisions.

N clips    T frames    P patches    H heads    R pairings of a clip's attention with a state
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from psvit.data.tracks import Array, Tracks

SHUFFLES = 20
# A head has nothing to go by until it has seen some motion.
SKIPPED_FRAMES = 2


class _Correlation:
    """Pearson's, gathered clip by clip, of each head's signal with each pairing's state."""

    def __init__(self) -> None:
        self._count, self._sums = 0, torch.zeros((), dtype=torch.float64)

    def add(self, signal: Tensor, state: Tensor) -> None:
        """(H, ...) and (R, ...)."""
        x, y = signal.flatten(1).double(), state.flatten(1).double()
        sums = x.sum(1), x.square().sum(1), y.sum(1, True), y.square().sum(1, True), y @ x.T
        self._sums = self._sums + torch.stack(torch.broadcast_tensors(*sums))
        self._count += x.shape[1]

    def value(self) -> Tensor | None:
        """(R, H), with 0 for a head that never varies. None if the state never does."""
        x, xx, y, yy, xy = self._sums / self._count
        signal, state = xx - x * x, yy - y * y
        if not (state > 1e-9 * yy).all():
            return None
        return torch.where(signal > 1e-9 * xx, (xy - x * y) / (signal * state).sqrt(), 0)


class Following:
    """Pairing 0 is each clip with its own state. The others give it another clip's.

    Those keep what all clips share, such as where objects tend to be and when they are fast.
    """

    def __init__(self, tracks: Sequence[Tracks], size: tuple[int, int], seed: int) -> None:
        self._tracks, self._size, count = tracks, size, len(tracks)
        order = np.random.default_rng(seed).permutation(count)
        shifts = np.arange(min(SHUFFLES + 1, count))
        self._partners = order[(np.argsort(order)[:, None] + shifts) % count]  # (N, R)
        self._events = {"speed": torch.stack([_speed(track) for track in tracks])}
        if all(track.collisions is not None for track in tracks):
            self._events["collisions"] = torch.stack([_collided(track) for track in tracks])
        self._covers: dict[tuple[int, int], Tensor] = {}
        self._found: dict[Hashable, dict[str, _Correlation]] = defaultdict(
            lambda: defaultdict(_Correlation)
        )

    def add(self, key: Hashable, clip: int, signal: Tensor, grid: tuple[int, int]) -> None:
        """`signal` is (H, T, P). For speed and collisions it is taken at the clip's objects."""
        if grid not in self._covers:
            self._covers[grid] = torch.stack([cover(t, self._size, grid) for t in self._tracks])
        partners, late = self._partners[clip], slice(SKIPPED_FRAMES, None)
        covers, signal = self._covers[grid][partners, late], signal[:, late]
        if grid != (1, 1):  # which tells no place from another
            self._found[key]["objects"].add(signal, covers)
        at_objects = (signal * covers[0]).sum(dim=2) / covers[0].sum(dim=1).clamp(min=1e-9)
        for name, events in self._events.items():
            self._found[key][name].add(at_objects, events[partners, late])

    def scores(self, key: Hashable, head: int) -> dict[str, dict[str, float]]:
        """By state: the correlation, and the largest in size that any shuffle gave."""
        values = {name: found.value() for name, found in self._found[key].items()}
        return {
            name: {"correlation": float(r[0, head]), "shuffled": float(r[1:, head].abs().max())}
            for name, r in values.items()
            if r is not None
        }


def cover(track: Tracks, size: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """(T, P): the share of each patch that the moving objects' boxes cover."""
    x, y, w, h = np.nan_to_num(track.boxes * track.shown[..., None]).transpose(2, 0, 1)
    rows, columns = _overlaps(y, h, size[0], grid[0]), _overlaps(x, w, size[1], grid[1])
    shares = np.einsum("tkr,tkc->trc", rows, columns).reshape(len(rows), math.prod(grid))
    return torch.tensor(shares.clip(0, 1), dtype=torch.float32)


def _overlaps(start: Array, length: Array, side: int, parts: int) -> Array:
    edges = np.linspace(0, side, parts + 1)
    within = edges.clip(start[..., None], (start + length)[..., None])
    return np.asarray(np.diff(within) * parts / side)


def _speed(track: Tracks) -> Tensor:
    """(T,): the fastest object's, since the frame before."""
    steps = np.diff(track.positions, axis=0, prepend=track.positions[:1])
    return torch.tensor(np.nan_to_num(np.linalg.norm(steps, axis=2)).max(axis=1, initial=0))


def _collided(track: Tracks) -> Tensor:
    """(T,): whether something hit just before this frame, or will before the next."""
    hits = np.asarray(track.collisions).sum(axis=1) > 0
    return torch.tensor(hits | np.append(hits[1:], False))
