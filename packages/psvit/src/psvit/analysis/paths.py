"""Fitting a parameter to an object's path, with no model of video and no law of motion.

A small network learns it from short stretches of the true paths of the train split.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from psvit.analysis import probes
from psvit.data.tracks import Array, Tracks
from psvit.scoring.tracking import Tracker

STRETCH = 12
_STEPS, _CHUNK_CLIPS = 4000, 256
# In pixels. A path that is tracked in a rollout is rougher than a true one.
_ROUGHNESS = 0.05


class PathFitter:
    def __init__(
        self,
        train: tuple[Sequence[Array], Tensor],
        val: tuple[Sequence[Array], Tensor],
        seed: int,
    ) -> None:
        """Each is paths of (T, 2), which have a whole stretch, and their targets."""
        chunks = (_chunks(*part, seed) for part in (train, val))
        self._network = probes.fit_mlp(next(chunks), next(chunks), seed, _STEPS)

    def __call__(self, path: Array) -> float:
        """The median over the path's stretches, or NaN if none is whole."""
        return float(self._network(_stretches(path)).median()) if has_stretch(path) else np.nan


def has_stretch(path: Array) -> bool:
    return len(path) >= STRETCH and len(_stretches(path)) > 0


def tracked(truth: Array, tracks: Tracks, predicted: Array) -> Array:
    """(steps, 2): the first object, followed from its last true place. NaN where it is lost."""
    tracker, context = Tracker(truth, tracks), len(truth) - len(predicted)
    path, last = np.full((len(predicted), 2), np.nan), tracks.positions[context - 1, 0]
    for step, frame in enumerate(predicted):
        if len(found := tracker.find(frame, context + step)):
            path[step] = last = found[np.linalg.norm(found - last, axis=1).argmin()]
    return path


def _stretches(path: Array) -> Tensor:
    """For each stretch that is whole, the terms of a cubic in time through each coordinate."""
    windows = np.lib.stride_tricks.sliding_window_view(path, STRETCH, axis=0)
    basis = np.polynomial.legendre.legvander(np.linspace(-1, 1, STRETCH), 3)
    terms = (windows @ np.linalg.pinv(basis).T).reshape(len(windows), -1)
    return torch.tensor(terms[np.isfinite(terms).all(axis=1)], dtype=torch.float32)


def _chunks(paths: Sequence[Array], targets: Tensor, seed: int) -> probes.Chunks:
    def read() -> Iterator[tuple[Tensor, Tensor]]:
        rng = np.random.default_rng(seed)
        for first in range(0, len(paths), _CHUNK_CLIPS):
            part = slice(first, first + _CHUNK_CLIPS)
            rows = [_stretches(rng.normal(path, _ROUGHNESS)) for path in paths[part]]
            yield torch.cat(rows), targets[part].repeat_interleave(torch.tensor([*map(len, rows)]))

    return read
