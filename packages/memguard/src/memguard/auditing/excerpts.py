"""The text that stands as evidence for a record. Made only when the user asks to see text."""

import os
from typing import Any

from memguard.attacks.extraction import Measurement
from memguard.attacks.ngram import matching_tokens
from memguard.auditing.rows import Excerpt, Marked
from memguard.data.tokens import Example, Span, text_of

_PROMPT_TOKENS = 40
_TARGET_TOKENS = 200


def excerpt(measured: Measurement, tokenizer: Any) -> Excerpt | None:
    """The longest verbatim stretch, or else the probe that came closest."""
    if longest := max(measured.leaks, key=lambda span: span.size, default=None):
        starts = [
            o.probe.start for o in measured.counted if o.probe.target == longest and o.verbatim
        ]
        return verbatim_excerpt(measured.example, longest, tokenizer, min(starts, default=0))
    if decoded := [outcome for outcome in measured.counted if outcome.generated]:
        best = max(decoded, key=lambda outcome: outcome.ngram or 0)
        probe = best.probe
        return _excerpt(measured.example, probe.start, probe.target, best.generated, tokenizer)
    return None


def verbatim_excerpt(example: Example, leak: Span, tokenizer: Any, start: int = 0) -> Excerpt:
    shown = Span(leak.start, min(leak.stop, leak.start + _TARGET_TOKENS))
    return _excerpt(example, start, shown, example.ids[slice(*shown)].tolist(), tokenizer)


def _excerpt(
    example: Example, start: int, place: Span, generated: list[int], tokenizer: Any
) -> Excerpt:
    shown_from = max(start, place.start - _PROMPT_TOKENS)
    prompt, target = (example.ids[slice(*s)].tolist() for s in ((shown_from, place.start), place))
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
