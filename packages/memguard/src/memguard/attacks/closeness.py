"""Near-verbatim matches, by edit distance between tokens."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

# The share of a target's tokens that may be changed, added or left out.
_EDITS = 0.25


def is_near(generated: Sequence[int], target: Sequence[int]) -> bool:
    return Levenshtein.distance(generated, target) <= _EDITS * len(target)


def can_still_be_near(generated: Sequence[int], target: Sequence[int]) -> bool:
    """Each token that is still to come saves at most one edit."""
    remaining = len(target) - len(generated)
    return Levenshtein.distance(generated, target) - remaining <= _EDITS * len(target)
