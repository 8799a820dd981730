"""The order of training examples. Example n depends on the seed and n alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from framecast.clips import Clips
from framecast.codecs.base import Array

# Clips of like length share a batch, within a pool of this many, so that little is padding.
_POOL_BATCHES = 64
# Lengths this far apart still mix: a batch of one exact length may hold one kind of question only.
_LENGTH_SLACK = 1.3


class Lessons:
    """The tasks take turns, a batch each."""

    def __init__(
        self, sets: Sequence[Clips], batch_size: int, seed: int, *, whole_loss: bool
    ) -> None:
        self._sets, self._batch_size, self._seed = sets, batch_size, seed
        self._whole_loss = whole_loss
        self._epochs: dict[int, tuple[int, Array]] = {}

    def __call__(self, number: int) -> dict[str, Tensor]:
        step, row = divmod(number, self._batch_size)
        turn, task = divmod(step, len(self._sets))
        clips = self._sets[task]
        epoch, batch = divmod(turn, math.ceil(len(clips) / self._batch_size))
        index = int(self._batches(task, epoch)[batch, row])
        clip = clips.whole(index, np.random.default_rng([self._seed, number]))
        mask = np.zeros(len(clip["frames"]), np.float32)
        mask[1 if self._whole_loss else clips.lengths[index, 0] :] = 1
        return {name: torch.from_numpy(x) for name, x in {**clip, "loss_mask": mask}.items()}

    def _batches(self, task: int, epoch: int) -> Array:
        if task not in self._epochs or self._epochs[task][0] != epoch:
            rng, size = np.random.default_rng([self._seed, task, epoch]), self._batch_size
            lengths = self._sets[task].lengths[:, 0]
            order = np.resize(rng.permutation(len(lengths)), size * math.ceil(len(lengths) / size))
            pools = np.arange(len(order)) // (size * _POOL_BATCHES)
            blurred = lengths[order] * rng.uniform(1, _LENGTH_SLACK, len(order))
            order = order[np.lexsort((blurred, pools))]
            self._epochs[task] = epoch, rng.permutation(order.reshape(-1, size))
        return self._epochs[task][1]
