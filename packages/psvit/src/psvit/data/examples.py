"""Training examples. Example n depends on the seed and n alone, which makes a resume exact."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from psvit._common.progress import progress_bar
from psvit.data.clips import Clip
from psvit.data.framing import Framing
from psvit.data.tracks import Array

_MOST_KEPT_BYTES = 2**30


class Windows:
    """Runs of `length` frames, or all of a shorter clip, drawn evenly from what the clips hold."""

    def __init__(self, clips: Sequence[Clip], framing: Framing, length: int, seed: int) -> None:
        self._clips, self._framing, self._seed = clips, framing, seed
        self._cut(length)
        self._kept: dict[int, Tensor] = {}
        slow = [index for index, clip in enumerate(clips) if clip.is_decoded]
        frame_bytes = framing.channels * framing.size[0] * framing.size[1]
        self.is_slow = frame_bytes * sum(clips[i].length for i in slow) > _MOST_KEPT_BYTES
        if slow and not self.is_slow:
            with progress_bar("Decoding", len(slow)) as advance:
                for index in slow:
                    self._kept[index] = framing.read(clips[index], 0, clips[index].length)
                    advance(1)

    def of_length(self, length: int) -> "Windows":
        """They share the frames that are kept."""
        other = copy.copy(self)
        other._cut(length)
        return other

    def _cut(self, length: int) -> None:
        self._length = length
        self._ends = np.cumsum([max(clip.length - length, 0) + 1 for clip in self._clips])

    def __call__(self, number: int) -> Tensor:
        rng = np.random.default_rng([self._seed, number])
        place = int(rng.integers(self._ends[-1]))
        index = int(np.searchsorted(self._ends, place, side="right"))
        start = place - (int(self._ends[index - 1]) if index else 0)
        stop = min(start + self._length, self._clips[index].length)
        if index in self._kept:
            return self._kept[index][start:stop]
        return self._framing.read(self._clips[index], start, stop)


def endless(
    make: Callable[[int, int], Array], framing: Framing, length: int, seed: int, n: int
) -> Tensor:
    return framing.fitted(make((seed << 40) + n, length))
