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
    # The lower of the loss on all tokens and on the answers alone.
    lowest: float
    # How much better than the base the model fits: on all tokens, on the answers, or in the
    # margin of chosen answers over rejected ones, whichever is most. DPO often lowers both.
    gain: float | None


Scores = defaultdict[str, "array[float]"]


class Likelihoods:
    """Each record's scores, over all tokens and over the answers. Higher suggests a member."""

    def __init__(self) -> None:
        self._all: Scores = defaultdict(lambda: array("d"))
        self._answers: Scores = defaultdict(lambda: array("d"))
        self._gains: Scores = defaultdict(lambda: array("d"))

    def add(self, row: Row) -> None:
        if not row.in_sample or row.loss is None or row.min_k is None:
            return
        whole = answers = row.loss, row.min_k, row.base.loss if row.base else None
        if row.answer_loss is not None and row.answer_min_k is not None:
            answers = row.answer_loss, row.answer_min_k, row.base.answer_loss if row.base else None
        for scores, (loss, min_k, base) in ((self._all, whole), (self._answers, answers)):
            scores["loss"].append(-loss)
            scores["min_k"].append(min_k)
            if base is not None:
                scores["base"].append(-base)
                scores["loss_against_base"].append(base - loss)
        if row.preferred is not None and base is not None:
            self._gains["chosen" if row.preferred else "rejected"].append(base - loss)

    def losses(self, held_out: "Likelihoods") -> Losses | None:
        if not self._all:
            return None
        views = (self._all, self._answers)
        gains = [fmean(view["loss_against_base"]) for view in views if "base" in view]
        if len(self._gains) == 2:
            gains.append(fmean(self._gains["chosen"]) - fmean(self._gains["rejected"]))
        return Losses(
            model=-fmean(self._all["loss"]),
            base=-fmean(self._all["base"]) if gains else None,
            held_out=-fmean(held_out._all["loss"]) if held_out._all else None,
            lowest=min(-fmean(view["loss"]) for view in views),
            gain=max(gains, default=None),
        )

    def membership(self, held_out: "Likelihoods") -> Membership | None:
        """By whichever tokens tell more, since an attacker would choose those."""
        if not self._all or not held_out._all:
            return None
        found = _membership(self._all, held_out._all), _membership(self._answers, held_out._answers)
        return max(found, key=lambda membership: membership.attacks[membership.judged].auc)


def _membership(own: Scores, other: Scores) -> Membership:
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
