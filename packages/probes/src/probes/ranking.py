"""Scores of a probe's outputs that are no sum over rows: AUROC, recall at 1% FPR, R² and Spearman.

Each takes outputs [rows, classes or 1], labels [rows] and weights [resamples, rows], and gives a
value for each resample, or nan where it has none.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probes.metrics import Floats

AUROC, R2, SPEARMAN = "AUROC", "R²", "Spearman"
RECALL, FALSE_POSITIVES = "recall at 1% FPR", "FPR"
FPR = 0.01
Labels = NDArray[Any]
Statistic = Callable[[Floats, Labels, Floats], Floats]


def probabilities(logits: Floats) -> Floats:
    shifted = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(shifted / shifted.sum(-1, keepdims=True))


def log_odds(logits: Floats) -> Floats:
    """Of each class against the rest. Unlike probabilities, they do not tie at 0 or 1."""
    total = np.logaddexp.reduce(logits, -1, keepdims=True)
    is_top = np.arange(logits.shape[-1]) == logits.argmax(-1)[..., None]
    without_top = np.logaddexp.reduce(np.where(is_top, -np.inf, logits), -1, keepdims=True)
    rest = total + np.log1p(-np.exp(np.where(is_top, -np.inf, logits - total)))
    return np.asarray(logits - np.where(is_top, without_top, rest))


def auroc(logits: Floats, labels: Labels, weights: Floats) -> Floats:
    """With several classes, the mean of each against the rest. A tie counts half."""
    odds, areas = log_odds(logits), []
    for own in range(logits.shape[1] if logits.shape[1] > 2 else 1):
        order = odds[:, own].argsort()
        ties = np.unique(odds[order, own], return_index=True)[1]
        is_own, ranked = labels[order] == own, weights[:, order]
        ups, downs = (np.add.reduceat(ranked * side, ties, 1) for side in (is_own, ~is_own))
        wins = (ups * (downs.cumsum(1) - downs / 2)).sum(1)
        areas.append(_ratio(wins, ups.sum(1) * downs.sum(1)))
    return _mean(np.stack(areas, 1))


def thresholds(logits: Floats, labels: Labels) -> Floats:
    """For each class, the least log odds that no more than 1% of the other classes' rows exceed."""
    odds, found = log_odds(logits), []
    for own in range(logits.shape[1]):
        others = np.sort(odds[labels != own, own])[::-1]
        found.append(others[int(FPR * len(others))] if len(others) else np.inf)
    return np.array(found)


def flagged_share(limits: Floats, classes: Sequence[int], *, of_own: bool) -> Statistic:
    """Recall, or without `of_own` the false positive rate, as a mean over `classes`."""

    def share(logits: Floats, labels: Labels, weights: Floats) -> Floats:
        is_flagged = (log_odds(logits) > limits)[:, classes]
        is_counted = (labels[:, None] == np.array(classes)) == of_own
        return _mean(_ratio(weights @ (is_flagged & is_counted), weights @ is_counted))

    return share


def r_squared(outputs: Floats, labels: Labels, weights: Floats) -> Floats:
    spread = (weights * _centred(labels, weights) ** 2).sum(1)
    return 1 - _ratio(weights @ (outputs[:, 0] - labels) ** 2, spread)


def spearman(outputs: Floats, labels: Labels, weights: Floats) -> Floats:
    """Rows keep their ranks in a resample."""
    one, other = (_centred(_ranks(own), weights) for own in (outputs[:, 0], labels))
    spreads = (weights * one**2).sum(1) * (weights * other**2).sum(1)
    return _ratio((weights * one * other).sum(1), np.sqrt(spreads))


STATISTICS: Mapping[str, Statistic] = {AUROC: auroc, R2: r_squared, SPEARMAN: spearman}


def _ranks(values: Labels) -> Floats:
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[place])


def _centred(values: Labels, weights: Floats) -> Floats:
    return np.asarray(values - (weights @ values / weights.sum(1))[:, None])


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.asarray(above / np.where(below > 1e-12, below, np.nan))


def _mean(values: Floats) -> Floats:
    """Over the classes that have one."""
    return _ratio(np.nansum(values, 1), np.isfinite(values).sum(1))
