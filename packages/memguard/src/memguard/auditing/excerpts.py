"""The text that stands as evidence for a record. Made only when the user asks to see text."""

import os
from typing import Any

from memguard.attacks.measuring import Measurement
from memguard.attacks.ngrams import matching_tokens
from memguard.auditing.rows import Excerpt, Marked
from memguard.example import text_of

_PROMPT_TOKENS = 40
_TARGET_TOKENS = 200


def excerpt(measured: Measurement, tokenizer: Any) -> Excerpt | None:
    """The longest verbatim stretch, or else the probe that came closest."""
    ids = measured.example.ids.tolist()
    longest = max(measured.leaks, key=lambda span: span.size, default=None)
    if longest:
        starts = [
            o.probe.start for o in measured.counted if o.probe.target == longest and o.verbatim
        ]
        start, first = min(starts, default=0), longest.start
        target = generated = ids[first : min(longest.stop, first + _TARGET_TOKENS)]
    elif decoded := [outcome for outcome in measured.counted if outcome.generated]:
        best = max(decoded, key=lambda outcome: outcome.ngram or 0)
        start, (first, stop) = best.probe.start, best.probe.target
        target, generated = ids[first:stop], best.generated
    else:
        return None
    shown_from = max(start, first - _PROMPT_TOKENS)
    prompt = ids[shown_from:first]
    return Excerpt(
        prompt=("… " if shown_from > start else "") + text_of(tokenizer, prompt),
        target=_marked(tokenizer, prompt, target, generated),
        continuation=_marked(tokenizer, prompt, generated, target),
    )


def _marked(tokenizer: Any, prompt: list[int], tokens: list[int], other: list[int]) -> Marked:
    """Pieces are cut from the whole text: alone, a token may lose a space or half a letter."""
    matched = matching_tokens(tokens, other)
    whole = text_of(tokenizer, prompt + tokens)

    def length(count: int) -> int:
        return len(os.path.commonprefix([text_of(tokenizer, prompt + tokens[:count]), whole]))

    pieces, done = [], length(0)
    for count in range(1, len(tokens) + 1):
        if count == len(tokens) or matched[count] != matched[count - 1]:
            pieces.append((whole[done : (done := length(count))], matched[count - 1]))
    return pieces
