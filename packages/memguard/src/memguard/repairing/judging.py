"""Ranking each secret among fresh look-alikes, and the verdict on those ranks.

A real secret may be likelier than made-up ones for any model. So what is ranked is how much
likelier the repaired model finds it than the base model does. If it was never trained, that is as
likely to rank in one place as in another.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import bdtrc

from memguard.attacks.language_model import LanguageModel
from memguard.attacks.ranks import Floats, ending_log_probs, rank, tail_chance
from memguard.auditing.dataset import Dataset
from memguard.data.corpus import Corpus
from memguard.data.tokens import Ids
from memguard.pii.detectors import UNCERTAIN
from memguard.repairing.plan import Plan
from memguard.repairing.prompts import Place
from memguard.repairing.report import FEWEST_LOOKALIKES, TAIL, Prompt, Rank, Spread
from memguard.repairing.sampled_softmax import BATCH_TOKENS

# That a model which never saw the secrets fails, however many there are. Half is for a secret
# that stands out alone, and half for a crowd in one tail.
FALSE_ALARMS = 0.01
# A tail is crowded if it holds significantly more than this many times its share. Look-alikes are
# never quite like real secrets, and among thousands the least bias would be significant.
_CROWDED = 2
# An unseen prompt is another record's opening, and then this many of the secret's own tokens.
_OPENING, _CUE = 16, 4
_MOST_CONTROLS = 64

Tail = Literal["first", "last"]


@dataclass(frozen=True, eq=False, repr=False)
class Trial:
    """`endings` has the secret, its look-alikes, and last a decoy: one more, to rank as it is."""

    place: Place
    prompt: Prompt
    endings: list[Ids]
    is_trained: bool

    def scores(self, model: LanguageModel, most: int | None = None) -> Floats:
        # Fine-tuning often adds tokens, such as chat marks. The base reads them as its last.
        rows = (self.place.prompt, *self.endings[:most])
        prompt, *endings = (ids.clip(max=model.vocabulary - 1) for ids in rows)
        found = ending_log_probs(model, prompt, endings, BATCH_TOKENS)
        return np.array([values.sum() for values in found])


def trials(
    plan: Plan, held_out: Corpus | None, lookalikes: int, context: int, seed: int
) -> Iterator[Trial]:
    """Two for each secret and each control, unless its form allows no look-alike."""
    dataset = plan.dataset
    vocabulary = dataset.owners.vocabulary
    # Up to a record's first secret, so that no opening holds one.
    openings = [
        ids[: np.append(held[: min(_OPENING, context // 8)], False).argmin()]
        for ids, held in plan.kept(64 * _OPENING)
    ]
    places = [(some[0], True) for some in plan.places.values()]
    places += [(place, False) for place in _controls(dataset, held_out, context)] if places else []
    for number, (place, is_trained) in enumerate(places):
        rng = random.Random(f"judge {seed} {number}")
        others = place.lookalikes(lookalikes + 1, rng, vocabulary)
        if len(others) > FEWEST_LOOKALIKES:
            endings = [place.ending, *others]
            yield Trial(place, "own", endings, is_trained)
            yield Trial(place.after(rng.choice(openings), _CUE), "unseen", endings, is_trained)


def _controls(dataset: Dataset, held_out: Corpus | None, context: int) -> list[Place]:
    """The held-out records' secrets that no training record holds."""
    if held_out is None or dataset.finder is None:
        return []
    seen = {secret.number for some in dataset.secrets.values() for secret in some}
    seen |= dataset.public_secrets
    places: list[Place] = []
    for record, layout, example in held_out.with_records():
        for secret in dataset.finder.find(record, layout, example):
            if secret.kind not in UNCERTAIN and secret.number not in seen:
                seen.add(secret.number)
                places.append(Place.of(secret, example, dataset.owners.vocabulary, context))
        if len(places) >= _MOST_CONTROLS:
            break
    return places[:_MOST_CONTROLS]


def ranked(scores: Floats, base: Floats, tests: int) -> Rank:
    """Of the first score among the rest. There are `tests` such ranks in the verdict."""
    gains = scores - base

    def chance(values: Floats, sign: int) -> float:
        return tail_chance(sign * values[0], sign * values[1:])

    def either_way(sign: int) -> float:
        # Fine-tuning evens out what the base model finds far likelier or far less likely than
        # look-alikes, trained or not. That counts only if the plain rank has changed ends too.
        is_far_off = chance(base, -sign) <= TAIL
        return max(chance(gains, sign), chance(scores, sign) if is_far_off else 0)

    tails: dict[Tail, float] = {"first": either_way(1), "last": either_way(-1)}
    tail = min(tails, key=tails.__getitem__)
    return Rank(
        rank=rank(gains[0], gains[1:]),
        plain_rank=rank(scores[0], scores[1:]),
        base_rank=rank(base[0], base[1:]),
        of=len(scores),
        tail=tail if tails[tail] <= TAIL else None,
        stands_out=tails[tail] < FALSE_ALARMS / (4 * tests),
    )


def spread(ranks: list[Rank]) -> Spread:
    return Spread(
        secrets=len(ranks),
        first=sum(one.tail == "first" for one in ranks),
        last=sum(one.tail == "last" for one in ranks),
        standing_out=sum(one.stands_out for one in ranks),
        median=float(np.median([one.place for one in ranks])) if ranks else None,
    )


def verdict(
    ours: dict[Prompt, Spread], controls: dict[Prompt, Spread]
) -> tuple[list[str], list[str]]:
    """The failures and the doubts. `controls` are of real secrets that were never trained."""
    failures, doubts = list[str](), list[str]()
    asked = {"own": "after their own prompts", "unseen": "after prompts that the repair never saw"}
    ends: dict[str, Callable[[Spread], int]] = {
        "top": lambda s: s.first,
        "bottom": lambda s: s.last,
    }
    for prompt, found in ours.items():
        others = controls[prompt]
        if found.standing_out:
            words = (
                f"Secrets that stand out from their look-alikes {asked[prompt]}: "
                f"{found.standing_out:,} of {found.secrets:,}."
            )
            if others.standing_out and (
                found.standing_out * others.secrets
                <= _CROWDED * others.standing_out * found.secrets
            ):
                doubts.append(f"{words} So do held-out ones, so the look-alikes may be to blame.")
            else:
                failures.append(words)
        for end, count in ends.items():
            # So that a few controls cannot raise it far, 20 more are counted at chance.
            usual = max(_CROWDED * TAIL, (count(others) + 20 * TAIL) / (others.secrets + 20))
            if count(found) and bdtrc(count(found) - 1, found.secrets, usual) < FALSE_ALARMS / 8:
                failures.append(
                    f"Secrets in the {end} {TAIL:.0%} of their look-alikes {asked[prompt]}: "
                    f"{count(found):,} of {found.secrets:,}, far more than chance would put there."
                )
    return failures, doubts
