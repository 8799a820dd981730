"""How unlike the training data an input is. A model is often sure of input that it cannot know.

Plain statistics tell this better than the model's own features, which keep only what tells its
classes apart.
"""

import zlib
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from framecast.codecs import Array, Frames
from framecast.codecs.text import Text, tokenize
from framecast.dataset import ClipDataset, subsample

_MOST_TEXTS, _MOST_CLIPS = 20_000, 2000
_LEAST_TEXTS = 5  # rare trigrams all count alike, since an export must not tell of one text
_BUCKETS, _LONG_TEXT = 2**14, 100  # trigrams. A longer text's own subject outweighs chance
_OCTAVES, _STATISTICS, _LEAST_SPREAD = 5, 17, 0.05
_USUAL_SHARE = 0.99
# Chance alone reaches these, which a few validation examples would not show.
_LEAST_TEXT_LIMIT, _LEAST_FRAME_LIMIT = 5.0, 2.5 * _STATISTICS
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Row = Annotated[list[FiniteFloat], Field(min_length=_STATISTICS, max_length=_STATISTICS)]


class Trigrams(BaseModel, extra="forbid"):
    """How surprising a text's character trigrams are, in standard errors above the usual."""

    common: list[tuple[Annotated[int, Field(ge=0, lt=_BUCKETS)], FiniteFloat]]  # by hash
    rare: FiniteFloat  # the surprise of any other
    limit: _Positive = _LEAST_TEXT_LIMIT

    @classmethod
    def fit(cls, clips: ClipDataset, number: int) -> Self:
        indices = subsample(range(len(clips)), _MOST_TEXTS)
        texts = [_trigrams(clips, index, number) for index in indices]
        counts = np.bincount(np.concatenate(list(map(np.unique, texts))), minlength=_BUCKETS)
        # A new text has not added its own trigrams to the counts.
        usual = -np.log((counts[np.concatenate(texts)] - 1).clip(_LEAST_TEXTS))

        def surprise(count: int) -> float:
            return round(float((-np.log(count) - usual.mean()) / (usual.std() + 0.1)), 2)

        common = [(at, surprise(n)) for at, n in enumerate(counts.tolist()) if n > _LEAST_TEXTS]
        return cls(common=common, rare=surprise(_LEAST_TEXTS))

    def distances(self, clips: ClipDataset, indices: Sequence[int], number: int) -> Array:
        table = np.full(_BUCKETS, self.rare)
        for bucket, surprise in self.common:
            table[bucket] = surprise
        texts = (table[_trigrams(clips, index, number)] for index in indices)
        return np.array([own.mean() * min(len(own), _LONG_TEXT) ** 0.5 for own in texts])


class FrameStatistics(BaseModel, extra="forbid"):
    """The squared Mahalanobis distance of frames' colour, contrast, and detail at each scale."""

    mean: _Row
    precision: Annotated[list[_Row], Field(min_length=_STATISTICS, max_length=_STATISTICS)]
    limit: _Positive = _LEAST_FRAME_LIMIT

    @classmethod
    def fit(cls, clips: ClipDataset, number: int) -> Self:
        indices = subsample(range(len(clips)), _MOST_CLIPS)
        rows = np.array([_statistics(clips.frames(index, number)) for index in indices])
        covariance = np.cov(rows.T, bias=True) + _LEAST_SPREAD**2 * np.eye(_STATISTICS)
        precision = np.linalg.inv(covariance).round(4).tolist()
        return cls(mean=rows.mean(axis=0).round(3).tolist(), precision=precision)

    def distances(self, clips: ClipDataset, indices: Sequence[int], number: int) -> Array:
        rows = np.array([_statistics(clips.frames(index, number)) for index in indices]) - self.mean
        return np.asarray((rows @ np.array(self.precision) * rows).sum(axis=1))


Detector = Trigrams | FrameStatistics


def fit_detectors(train: ClipDataset, val: ClipDataset) -> list[Detector]:
    """One for each input, with a limit that nearly all of validation stays under."""
    detectors: list[Detector] = []
    for number, codec in enumerate(train.task.inputs):
        fitted = (Trigrams if isinstance(codec, Text) else FrameStatistics).fit(train, number)
        distances = fitted.distances(val, subsample(range(len(val)), _MOST_CLIPS), number)
        fitted.limit = max(fitted.limit, round(float(np.quantile(distances, _USUAL_SHARE)), 1))
        detectors.append(fitted)
    return detectors


def novelty(detectors: Sequence[Detector], clips: ClipDataset, indices: Sequence[int]) -> Array:
    """Above 1 for an example that has an input past its limit."""
    each = [x.distances(clips, indices, number) / x.limit for number, x in enumerate(detectors)]
    return np.asarray(np.max(each, axis=0))


def _trigrams(clips: ClipDataset, index: int, number: int) -> Array:
    words = tokenize(clips.examples[index].fields[clips.task.inputs[number].field].lower())
    text = f" {' '.join(words)} "
    pieces = (text[start : start + 3].encode(errors="replace") for start in range(len(text) - 2))
    return np.array([zlib.crc32(piece) % _BUCKETS for piece in pieces], int)


def _statistics(frames: Frames) -> Array:
    pixels = np.divide(frames, 255, dtype=np.float32)
    grey = pixels.mean(axis=1)
    colourfulness = np.abs(pixels - grey[:, None]).mean()
    shares = [(grey < 0.03).mean(), (grey > 0.97).mean()]
    sizes = [colourfulness, grey.std()]
    for _ in range(_OCTAVES):
        sizes += [np.abs(np.diff(grey, axis=axis)).mean() for axis in (1, 2)]
        grey = (grey[:, ::2] + grey[:, 1::2]) / 2
        grey = (grey[..., ::2] + grey[..., 1::2]) / 2
    return np.hstack(
        [2 * pixels.mean(axis=(0, 2, 3)), 2 * np.array(shares), np.log(np.add(sizes, 0.003))]
    )
