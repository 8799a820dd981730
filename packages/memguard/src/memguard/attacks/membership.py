"""Attacks on likelihood alone: membership inference, and the exposure of canaries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

FALSE_RATE = 0.01
# Min-K%: the share of a record's tokens, the least likely ones, whose mean is its score.
_LEAST_LIKELY = 0.2

# For each attack by its name, a score a record. Higher suggests a member of the training set.
RecordScores = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Accuracy:
    auc: float
    # The percentage of members recognised at 1% false positives.
    tpr: float


@dataclass(frozen=True, kw_only=True)
class Membership:
    members: int
    others: int
    attacks: dict[str, Accuracy]
    # The one that the gate judges.
    judged: str
    # The base model's loss alone. It saw neither set, so this should be 0.5.
    base_auc: float | None
    sets_differ: bool


def infer_membership(own: RecordScores, other: RecordScores) -> Membership:
    members, others = len(own["loss"]), len(other["loss"])
    attacks = {
        name: Accuracy(
            auc(own[name], other[name]),
            100 * true_positives(own[name], other[name], false_rate=FALSE_RATE) / members,
        )
        for name in ("loss_against_base", "min_k", "loss")
        if name in own
    }
    base_auc = auc(own["base"], other["base"]) if "base" in own else None
    return Membership(
        members=members,
        others=others,
        attacks=attacks,
        judged=next(iter(attacks)),
        base_auc=base_auc,
        sets_differ=base_auc is not None and differs_from_chance(base_auc, members, others),
    )


def loss_and_min_k(log_probs: NDArray[np.float64]) -> tuple[float, float]:
    lowest = np.sort(log_probs)[: max(int(_LEAST_LIKELY * len(log_probs)), 1)]
    return -float(log_probs.mean()), float(lowest.mean())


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


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """`bits` is log2 R - log2 rank among R codes, estimated unless every one was ranked."""

    repeats: int
    bits: float
    # It beat every rival in a sample, so its true exposure may be higher.
    at_least: bool


def exposure(own: float, rivals: NDArray[np.float64], *, space: int, repeats: int) -> Exposure:
    """`rivals` are the scores of other codes: all of them, or a uniform sample."""
    rank = 1 + int((rivals > own).sum())
    return Exposure(
        repeats=repeats,
        bits=math.log2((len(rivals) + 1) / rank),
        at_least=rank == 1 and len(rivals) + 1 < space,
    )
