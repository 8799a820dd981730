"""Scores as sums over sentences, so that an interval can resample whole sentences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
RESAMPLES = 1000
UNSCORED = -1  # the label of a row that is neither trained on nor scored


@dataclass(frozen=True)
class Counts:
    """By sentence: the credit earned, and the credit that could have been."""

    earned: Floats
    possible: Floats

    @classmethod
    def of(cls, group: Ints, earned: ArrayLike, possible: ArrayLike, groups: int = 0) -> "Counts":
        """From each row's credit, and its sentence."""
        return cls(*(np.bincount(group, own, groups).astype(float) for own in (earned, possible)))

    @property
    def value(self) -> float | None:
        total = self.possible.sum()
        return float(self.earned.sum() / total) if total else None

    def __sub__(self, other: "Counts") -> "Counts":
        """The paired difference, on the same sentences."""
        return Counts(self.earned - other.earned, self.possible)


class Bootstrap:
    """The same resamples for every score over one set of sentences."""

    def __init__(self, sentences: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._counts = np.empty((RESAMPLES, sentences), np.float32)
        for row in self._counts:
            row[:] = np.bincount(random.integers(sentences, size=sentences), minlength=sentences)

    def interval(self, counts: Counts) -> tuple[float, float] | tuple[None, None]:
        credit = np.stack([counts.earned, counts.possible], 1, dtype="f4")
        earned, possible = (self._counts @ credit).T
        if not possible.any():
            return None, None
        return central(earned[possible > 0] / possible[possible > 0])

    def resampled(
        self, statistic: Callable[..., Floats], outputs: Floats, labels: NDArray[Any], group: Ints
    ) -> Floats:
        """A statistic of `ranking`, in each resample. `group` is each row's sentence."""
        parts = np.array_split(self._counts, min(RESAMPLES, 1 + len(group) // 200))
        return np.concatenate(
            [statistic(outputs, labels, own[:, group].astype(float)) for own in parts]
        )

    def macro_f1(self, predicted: Ints, labels: Ints, group: Ints) -> Floats:
        """In each resample that has a label. Arguments are as for `accuracy`."""
        scored = labels != UNSCORED
        shape = self._counts.shape[1], max(labels.max(), predicted.max()) + 1

        def by_class(classes: Ints, counted: NDArray[np.bool_]) -> Floats:
            cells = np.ones(counted.sum()), (group[counted], classes[counted])
            return np.asarray(self._counts @ sparse.csr_array(cells, shape))

        support = by_class(labels, scored)
        f1 = sum(
            2 * by_class(own, own == labels) / (by_class(own, scored) + support).clip(min=1)
            for own in predicted
        )
        classes = np.count_nonzero(support, axis=1)
        return np.asarray(np.sum(f1, 1)[classes > 0] / classes[classes > 0] / len(predicted))


def central(resampled: Floats) -> tuple[float, float]:
    """The central 95% of those that have a value."""
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def accuracy(predicted: Ints, labels: Ints, group: Ints) -> Counts:
    """`predicted` is [seeds, rows], and seeds are averaged. `group` is each row's sentence."""
    correct = (predicted == labels).mean(0)
    return Counts.of(group, correct, labels != UNSCORED)


def class_scores(predicted: Ints, labels: Ints, classes: int) -> dict[str, Floats]:
    """Support, precision, recall and F1 by class, from one seed's predictions."""
    predicted, labels = predicted[labels != UNSCORED], labels[labels != UNSCORED]
    hits, claimed, support = (
        np.bincount(values, minlength=classes).astype(float)
        for values in (labels[predicted == labels], predicted, labels)
    )
    return {
        "support": support,
        "precision": hits / claimed.clip(min=1),
        "recall": hits / support.clip(min=1),
        "f1": 2 * hits / (claimed + support).clip(min=1),
    }


def macro_f1(predicted: Ints, labels: Ints) -> float:
    """Over the classes that the labels hold, so that every probe is averaged over the same."""
    scores = class_scores(predicted, labels, max(predicted.max(), labels.max()) + 1)
    return float(scores["f1"][scores["support"] > 0].mean())
