"""The plain classifier that a model must beat: logistic regression on TF-IDF or on pixels."""

import base64
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel
from scipy import sparse

from framecast._common.errors import InputError
from framecast._common.progress import with_progress
from framecast.codecs import SIDE, Array, Codec, Frames
from framecast.codecs.audio import Audio
from framecast.codecs.labels import Label, Labels
from framecast.codecs.text import Text, tokenize
from framecast.dataset import ClipDataset, subsample
from framecast.tasks import Task

# With many labels, these bound the fit's memory and the run's file.
_MOST_EXAMPLES, _MOST_SCORES, _MOST_WEIGHTS, _LEAST_TERMS = 100_000, 5_000_000, 1_000_000, 2000
_MOST_VALIDATED, _BLOCK = 3000, 2000
_BUCKETS = 2**20  # terms are hashed, so that a run holds none of its texts' words
_POOLED = 16
_FEATURE_NAMES = {Text: "TF-IDF", Audio: "log-mel features"}
_STRENGTHS = (1.0, 10.0, 100.0)  # scikit-learn's C
_PIXEL_SCALE = 0.1 / 255  # so that those suit pixels too


class Linear(BaseModel, extra="forbid", strict=True):
    """Its arrays are packed as base64. It is fitted to all of each text, and to no augmentation."""

    name: str
    labels: list[str]
    terms: str = ""  # int32: the hashed words and pairs of words that it knows
    idf: str = ""  # float32, as are the weights
    weights: str = ""  # a row for each feature, and then the bias
    validation: float | None = None  # the task's main score

    @classmethod
    def fit(cls, train: ClipDataset, val: ClipDataset | None = None) -> Self:
        """Validation chooses the penalty. Without it, the middle one is used."""
        name, is_multi = str(linear_name(train.task)), isinstance(train.task.answer, Labels)
        every = [train.value(index) for index in range(len(train))]
        count = len({label for own in every for label in own} if is_multi else set(every)) or 1
        indices = subsample(range(len(train)), min(_MOST_EXAMPLES, _MOST_SCORES // count))
        name += f" (fitted to {len(indices):,} of the examples)" * (len(indices) < len(train))
        counts, pixels = _features(train, indices)
        terms, documents = np.unique(counts.indices, return_counts=True)
        most = max(_LEAST_TERMS, _MOST_WEIGHTS // count)
        kept = np.sort(np.argsort(-documents, kind="stable")[:most])
        idf = 1 + np.log((1 + len(indices)) / (1 + documents[kept]))
        centre = pixels.mean(axis=0)
        features = _joined(counts, terms[kept], idf, pixels - centre)
        known: dict[str, Any] = {"terms": _pack(terms[kept], "<i4"), "idf": _pack(idf, "<f4")}
        checked = subsample(range(len(val or ())), _MOST_VALIDATED)
        held_out = _joined_as(known, *_features(val, checked)) if val else None
        strengths, fits = _STRENGTHS if val else _STRENGTHS[1:2], []
        found = _fits(features, [every[i] for i in indices], strengths, is_multi)
        for labels, weights in with_progress("Fitting the baseline", found, len(strengths)):
            weights[-1] -= centre @ weights[len(kept) : -1]
            fitted = cls(name=name, labels=labels, weights=_pack(weights, "<f4"), **known)
            fits.append(fitted)
            if val:
                metrics, answers = val.task.metrics, fitted._read(held_out, is_multi)
                judged = list(map(metrics.judge, answers, map(val.truth, checked)))
                fitted.validation = float(metrics.summary(judged)[metrics.main])
        return max(fits, key=lambda fitted: fitted.validation or 0)

    def answers(self, clips: ClipDataset) -> Iterator[Any]:
        for start in range(0, len(clips), _BLOCK):
            found = _features(clips, range(start, min(start + _BLOCK, len(clips))))
            try:
                features = _joined_as({"terms": self.terms, "idf": self.idf}, *found)
                yield from self._read(features, isinstance(clips.task.answer, Labels))
            except (ValueError, IndexError) as error:
                raise InputError(
                    f"The run's baseline is damaged ({error}). Copy it again."
                ) from error

    def _read(self, features: Any, is_multi: bool) -> list[Any]:
        weights = _unpack(self.weights, "<f4").reshape(features.shape[1] + 1, len(self.labels))
        scores, labels = features @ weights[:-1] + weights[-1], np.array(self.labels, object)
        if is_multi:
            return [tuple(labels[row > 0]) for row in scores]
        return list(labels[scores.argmax(axis=1)])


def linear_name(task: Task) -> str | None:
    """What reports call it, or None if the task's answers are not labels."""
    if not isinstance(task.answer, Label):
        return None
    kinds = (_FEATURE_NAMES.get(type(codec), "pixels") for codec in task.inputs)
    return f"logistic regression on {' and '.join(dict.fromkeys(kinds))}"


def _fits(
    features: Any, truths: list[Any], strengths: Sequence[float], is_multi: bool
) -> Iterator[tuple[list[str], Array]]:
    """For each strength, the labels and a column of weights for each."""
    from sklearn.linear_model import LogisticRegression

    labels = sorted({label for own in truths for label in own} if is_multi else set(truths))
    problems = [[label in own for own in truths] for label in labels] if is_multi else [truths]
    # Macro F1 counts a rare label as much as a common one.
    options = {"warm_start": True, "class_weight": "balanced" if is_multi else None}
    models = [LogisticRegression(**options) for _ in problems]
    for strength in strengths:
        columns = [np.zeros((features.shape[1] + 1, 0))]
        for model, targets in zip(models, problems, strict=True):
            if len(set(targets)) == 1:
                columns.append(np.eye(features.shape[1] + 1, 1, -features.shape[1]))
                continue
            with warnings.catch_warnings(action="ignore"):  # the last digits need not converge
                model.set_params(C=strength).fit(features, targets)
            own = np.vstack([model.coef_.T, model.intercept_])
            columns.append(np.hstack([-own, own]) if len(labels) == 2 and not is_multi else own)
        yield labels, np.hstack(columns)


def _features(clips: ClipDataset, indices: Sequence[int]) -> tuple[Any, Array]:
    """The counts of the texts' terms, and the other inputs' pixels."""
    from sklearn.feature_extraction import FeatureHasher

    inputs = list(enumerate(clips.task.inputs))
    texts = [codec.field for _, codec in inputs if isinstance(codec, Text)]
    terms = (
        [term for name in texts for term in _terms(name, clips.examples[index].fields[name])]
        for index in indices
    )
    counts = FeatureHasher(_BUCKETS, input_type="string", alternate_sign=False).transform(terms)
    pixels = [np.zeros((len(indices), 0), np.float32)]
    for number, codec in inputs:
        if not isinstance(codec, Text):
            pixels.append(np.array([_pooled(codec, clips.frames(i, number)) for i in indices]))
    return counts, np.hstack(pixels)


def _terms(field: str, text: str) -> list[str]:
    words = tokenize(text.lower().encode(errors="replace").decode())
    pairs = map(" ".join, itertools.pairwise(words))
    return [f"{field} {term}" for term in (*words, *pairs)]


def _pooled(codec: Codec, frames: Frames) -> Array:
    """Of several frames, each pixel's mean and its standard deviation."""
    step = SIDE // _POOLED
    rows = frames.reshape(len(frames), 3, _POOLED, step, SIDE).mean(axis=3, dtype=np.float32)
    small = rows.reshape(len(frames), -1, step) @ np.full(step, _PIXEL_SCALE / step, np.float32)
    return np.hstack([small.mean(axis=0), small.std(axis=0)]) if codec.most_frames > 1 else small[0]


def _joined(counts: Any, terms: Array, idf: Array, pixels: Array) -> Any:
    from sklearn.preprocessing import normalize

    if not len(terms):
        return pixels
    known = counts[:, terms]
    known.data = (1 + np.log(known.data)) * idf[known.indices]
    return sparse.hstack([normalize(known), sparse.csr_matrix(pixels)], "csr", np.float32)


def _joined_as(known: dict[str, str], counts: Any, pixels: Array) -> Any:
    return _joined(counts, _unpack(known["terms"], "<i4"), _unpack(known["idf"], "<f4"), pixels)


def _pack(values: Array, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _unpack(text: str, dtype: str) -> Array:
    return np.frombuffer(base64.b64decode(text), dtype)
