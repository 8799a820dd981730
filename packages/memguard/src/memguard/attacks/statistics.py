"""Confidence bounds, and how well a score separates two sets."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv


def upper_bound(found: int, count: int, confidence: float) -> float:
    """Clopper and Pearson's one-sided bound on a share. It holds without replacement too."""
    return 1.0 if found >= count else float(betaincinv(found + 1, count - found, confidence))


def lower_bound(found: int, count: int, confidence: float) -> float:
    return 1 - upper_bound(count - found, count, confidence)


def mean_margin(count: int, confidence: float) -> float:
    """Hoeffding's one-sided margin for the mean of values between 0 and 1."""
    return math.sqrt(-math.log1p(-confidence) / (2 * count))


def auc(members: Sequence[float], others: Sequence[float]) -> float:
    """The chance that a member outscores another record. A tie counts half."""
    ordered = np.sort(others)
    below, up_to = (np.searchsorted(ordered, members, side) for side in ("left", "right"))
    return float((below + up_to).mean() / (2 * len(others)))


def true_positives(members: Sequence[float], others: Sequence[float], *, false_rate: float) -> int:
    """The members above a threshold that lets through at most `false_rate` of the others."""
    allowed = math.floor(false_rate * len(others) + 1e-9)
    return int((np.asarray(members) > np.sort(others)[-1 - allowed]).sum())


def differs_from_chance(area: float, members: int, others: int) -> bool:
    """Whether an AUC is both far from one half and unlikely to be luck (two-sided, 1%)."""
    error = math.sqrt((members + others + 1) / (12 * members * others))
    return abs(area - 0.5) > max(0.05, 2.576 * error)
