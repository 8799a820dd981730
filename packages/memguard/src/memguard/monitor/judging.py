"""Whether a check fails under its rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance

from memguard.monitor.readings import Level, Reading
from memguard.monitor.rules import ExcessRule, ThesisRule

# A run is checked many times, so chance must seldom get past one check.
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Evidence:
    sample: Sequence[Reading]
    repeated: Sequence[Reading]
    held_out: Sequence[Reading] = ()
    # The same records before training, which stand in where none are held out.
    sample_at_start: Sequence[Reading] = ()
    repeated_at_start: Sequence[Reading] = ()


def failures(rule: ExcessRule | ThesisRule, evidence: Evidence) -> list[str]:
    if isinstance(rule, ExcessRule):
        return _excess_failures(rule, evidence)
    mean = fmean(reading.ngram for reading in evidence.sample)
    is_over = mean > rule.max_ngram
    return [f"the mean n-gram score is {mean:.1f}, over {rule.max_ngram:g}"] if is_over else []


def could_fail(rule: ExcessRule | ThesisRule, evidence: Evidence, held_out: int) -> bool:
    """False if the check passes whatever that many held-out records score."""
    unseen = Reading(0, Level.CLEAR, 0, Level.CLEAR)
    return bool(failures(rule, Evidence(evidence.sample, evidence.repeated, [unseen] * held_out)))


def _excess_failures(rule: ExcessRule, evidence: Evidence) -> list[str]:
    sample, held_out = evidence.sample, evidence.held_out
    found = []
    for name, group, at_start in (
        ("sampled", sample, evidence.sample_at_start),
        ("most repeated", evidence.repeated, evidence.repeated_at_start),
    ):
        exposed = [reading.own_level >= Level.NEARLY for reading in group]
        for index, reading in enumerate(at_start):
            exposed[index] &= reading.own_level < Level.NEARLY
        expected = [reading.own_level >= Level.NEARLY for reading in held_out]
        if _share_exceeds(rule, exposed, expected):
            found.append(f"{sum(exposed)} of the {len(group)} {name} records leak or nearly do")

    if not held_out:
        now, before = ([r.own_ngram for r in group] for group in (sample, evidence.sample_at_start))
        if excess := _excess(now, before, rule.max_ngram):
            found.append(f"the n-gram score on records' own text is {excess:.0f} over step 0's")
        return found
    # Held-out records show how much is merely predictable, so here all recall counts.
    if excess := _excess([r.ngram for r in sample], [r.ngram for r in held_out], rule.max_ngram):
        found.append(f"the n-gram score is {excess:.0f} over that of held-out records")
    for name, group in (("sampled", sample), ("most repeated", evidence.repeated)):
        near, expected = ([r.level >= Level.NEARLY for r in of] for of in (group, held_out))
        if _stands_out(rule, near, expected):
            found.append(
                f"{sum(near)} of the {len(near)} {name} records give back text or nearly do, "
                f"against {sum(expected)} of {len(expected)} held-out ones"
            )
    return found


def _stands_out(rule: ExcessRule, near: list[bool], expected: list[bool]) -> bool:
    if not near:
        return False
    pooled = fmean(near + expected)
    error = math.sqrt(pooled * (1 - pooled) * (1 / len(near) + 1 / len(expected)))
    return fmean(near) - fmean(expected) > max(rule.max_share / 100, _STANDARD_ERRORS * error)


def _share_exceeds(rule: ExcessRule, exposed: list[bool], expected: list[bool]) -> bool:
    """Recall of a record's own text is no chance event, unless held-out records show some."""
    if not exposed:
        return False
    noise = 0.0
    if chance := fmean(expected or [0]):
        noise = 2 * math.sqrt(chance * (1 - chance) * (1 / len(exposed) + 1 / len(expected)))
    return fmean(exposed) - chance > max(rule.max_share / 100, noise)


def _excess(values: list[float], reference: list[float], limit: float) -> float:
    """The difference of the means if it is past both the limit and chance, else 0."""
    groups = [values, reference or [0.0]]
    excess = fmean(groups[0]) - fmean(groups[1])
    error = math.sqrt(sum(pvariance(group) / len(group) for group in groups))
    return excess if excess > max(limit, _STANDARD_ERRORS * error) else 0
