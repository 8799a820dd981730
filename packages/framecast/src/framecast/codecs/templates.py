"""Reading a frame by matching it to the vocabulary's own pictures.

An unsure model draws a blend of words, and the word nearest to a blend is the most average one,
not the likeliest. So the nearest few are unmixed by least squares, and the heaviest wins.
"""

import functools
from collections.abc import Sequence

import numpy as np

from framecast.codecs import glyphs
from framecast.codecs.base import Array, Floats

_CANDIDATES = 16
_RIDGE = 1e-4
# A frame is unreadable if its words weigh too little, tie, or leave too much of it unexplained.
_LEAST_INK, _LEAST_MARGIN, _MOST_UNEXPLAINED = 0.3, 0.005, 0.4


class Templates:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = words
        self.pictures = np.array([glyphs.drawn(word) for word in words], np.float32) / 255
        self._flat = self.pictures.reshape(len(words), -1)
        self._gram = self._flat @ self._flat.T

    def read(self, frames: Floats) -> list[str | None]:
        best, is_clear = self.match(frames)
        return [self.words[i] if clear else None for i, clear in zip(best, is_clear, strict=True)]

    def match(self, frames: Floats) -> tuple[Array, Array]:
        """For (N, 3, H, W): each frame's heaviest word, and whether it is readable."""
        grey = np.full(3, 1 / 3, np.float32) @ frames.reshape(len(frames), 3, -1)
        overlaps, power = grey @ self._flat.T, np.einsum("np,np->n", grey, grey)
        near = np.argsort(self._gram.diagonal() - 2 * overlaps, axis=1)[:, :_CANDIDATES]
        gram, overlaps = (
            self._gram[near[:, :, None], near[:, None]],
            np.take_along_axis(overlaps, near, 1),
        )
        gram = gram * (1 + _RIDGE * np.eye(near.shape[1]))
        weights = np.linalg.solve(gram, overlaps[..., None])[..., 0]
        ranked = np.sort(np.pad(weights, ((0, 0), (1, 0))), axis=1)
        is_clear = (
            (weights.sum(axis=1) > _LEAST_INK)
            & (ranked[:, -1] - ranked[:, -2] > _LEAST_MARGIN)
            & ((weights * overlaps).sum(axis=1) > (1 - _MOST_UNEXPLAINED) * power)
        )
        return near[np.arange(len(near)), weights.argmax(axis=1)], is_clear


@functools.lru_cache(maxsize=8)
def templates(words: tuple[str, ...]) -> Templates:
    return Templates(words)
