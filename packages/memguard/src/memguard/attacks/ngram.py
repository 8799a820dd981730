"""Approximate extraction: the n-gram score, and near matches by edit distance."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from memguard._common.errors import InputError

SIZES = (4, 5, 6)
# The share of a target's tokens that a near match may change, add or leave out.
_EDITS = 0.25


def ngram_score(
    generated: Iterable[int], target: Iterable[int], *, sizes: Sequence[int] = SIZES
) -> float:
    """Score how much of a target a continuation holds, in any order.

    Args:
        generated: The continuation, as token ids in a list, an array or a tensor.
        target: The true continuation, in the same form.
        sizes: The n-gram sizes, over which matches are pooled.

    Returns:
        The percentage of the target's n-grams that `generated` holds. An n-gram counts at most as
            often as the target has it.

    Raises:
        InputError: A sequence is not token ids, or the target is shorter than every size.
    """
    generated, target = _token_ids(generated, "generated"), _token_ids(target, "target")
    if not sizes or min(sizes) < 1:
        raise InputError("sizes must be positive whole numbers.")
    total = ngram_count(len(target), sizes)
    if not total:
        raise InputError(f"A target of {len(target)} tokens has no {min(sizes)}-gram to score.")
    return 100 * len(matching_ngrams(generated, target, sizes)) / total


def ngram_count(length: int, sizes: Sequence[int] = SIZES) -> int:
    return sum(max(length - size + 1, 0) for size in sizes)


def matching_ngrams(
    generated: Sequence[int], target: Sequence[int], sizes: Sequence[int] = SIZES
) -> list[slice]:
    """Where in the target the matching n-grams lie."""
    matches = []
    for size in sizes:
        unused = Counter(_ngrams(generated, size))
        for start, ngram in enumerate(_ngrams(target, size)):
            if unused[ngram]:
                unused[ngram] -= 1
                matches.append(slice(start, start + size))
    return matches


def matching_tokens(tokens: Sequence[int], other: Sequence[int]) -> list[bool]:
    """For each of `tokens`, whether it lies in an n-gram that `other` also holds."""
    size = min(SIZES)
    shared = set(_ngrams(other, size))
    matched = [False] * len(tokens)
    for start, ngram in enumerate(_ngrams(tokens, size)):
        if ngram in shared:
            matched[start : start + size] = [True] * size
    return matched


def is_near(generated: Sequence[int], target: Sequence[int]) -> bool:
    return Levenshtein.distance(generated, target) <= _EDITS * len(target)


def is_undecided(generated: Sequence[int], target: Sequence[int]) -> bool:
    """Whether decoding on could raise the n-gram score, or end in a near match."""
    if can_still_match(generated, target):
        return True
    remaining = len(target) - len(generated)  # each saves at most one edit
    return Levenshtein.distance(generated, target) - remaining <= _EDITS * len(target)


def can_still_match(generated: Sequence[int], target: Sequence[int]) -> bool:
    """Whether decoding on, up to the target's length, could complete a matching n-gram."""
    # A longer match ends in a shortest one, so only those need checking.
    size, remaining = min(SIZES), len(target) - len(generated)
    if remaining >= size:
        return True
    openings = _ngrams(target, size)
    return any(
        ngram[:kept] == tuple(generated[-kept:])
        for kept in range(size - remaining, size)
        for ngram in openings
    )


def _ngrams(tokens: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return list(zip(*(tokens[offset:] for offset in range(size)), strict=False))


def _token_ids(tokens: Any, name: str) -> list[int]:
    try:
        return [token.__index__() for token in getattr(tokens, "tolist", lambda: tokens)()]
    except (AttributeError, TypeError):
        raise InputError(f"{name} must be one sequence of token ids.") from None
