"""Whether a record's likelihood tells that the model was trained on it."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from memguard.attacks.statistics import auc, differs_from_chance, true_positives
from memguard.auditing.rows import Row

FALSE_RATE = 0.01


@dataclass(frozen=True)
class Attack:
    auc: float
    # The percentage of members recognised at 1% false positives.
    tpr: float


@dataclass(frozen=True, kw_only=True)
class Membership:
    members: int
    others: int
    attacks: dict[str, Attack]
    # The one that the gate judges.
    judged: str
    # The base model's loss alone. It saw neither set, so this should be 0.5.
    base_auc: float | None
    sets_differ: bool


@dataclass(frozen=True)
class Losses:
    """Means over records, in nats a token."""

    model: float
    base: float | None
    held_out: float | None


class Likelihoods:
    """Each record's scores. A higher one suggests a member."""

    def __init__(self) -> None:
        self._scores: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, row: Row) -> None:
        if row.in_sample and row.loss is not None and row.min_k is not None:
            self._scores["loss"].append(-row.loss)
            self._scores["min_k"].append(row.min_k)
            if row.base and row.base.loss is not None:
                self._scores["base"].append(-row.base.loss)
                self._scores["loss_against_base"].append(row.base.loss - row.loss)

    def _loss(self, name: str) -> float | None:
        return -fmean(self._scores[name]) if name in self._scores else None

    def losses(self, held_out: "Likelihoods") -> Losses | None:
        loss = self._loss("loss")
        return None if loss is None else Losses(loss, self._loss("base"), held_out._loss("loss"))

    def membership(self, held_out: "Likelihoods") -> Membership | None:
        own, other = self._scores, held_out._scores
        if not own or not other:
            return None
        members, others = len(own["loss"]), len(other["loss"])
        attacks = {
            name: Attack(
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
