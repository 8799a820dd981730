"""From rendered text to token ids."""

import os
from typing import Any

import numpy as np

from memguard.data.rendering import Rendered
from memguard.data.token_rows import TokenRow
from memguard.example import Span, runs


def tokenize(tokenizer: Any, rendered: Rendered) -> TokenRow:
    """The whole record is tokenised once, so that a prompt is always cut between its tokens."""
    text, bos = rendered.text, tokenizer.bos_token
    options = {
        "add_special_tokens": not (rendered.has_special_tokens or (bos and text.startswith(bos))),
        "verbose": False,
    }
    has_offsets = getattr(tokenizer, "is_fast", False)
    encoded = tokenizer(text, return_offsets_mapping=has_offsets, **options)
    ids = np.asarray(encoded["input_ids"], np.int64)
    supervised = np.zeros(len(ids), bool)
    if has_offsets:
        starts, stops = np.asarray(encoded["offset_mapping"], np.int64).reshape(-1, 2).T

    def tokens_before(character: int) -> int:
        head = tokenizer(text[:character], **options)["input_ids"]
        shared = len(os.path.commonprefix([head, encoded["input_ids"]]))
        return shared - (shared == len(ids) > 0 and head[-1] == tokenizer.eos_token_id)

    def tokens(span: Span) -> Span:
        if not has_offsets:
            return Span(tokens_before(span.start), tokens_before(span.stop))
        found = np.flatnonzero((stops > span.start) & (starts < span.stop))
        return Span(int(found[0]), int(found[-1]) + 1) if len(found) else Span(0, 0)

    for span in rendered.supervised:
        supervised[slice(*tokens(span))] = True
    return TokenRow(ids, supervised, tuple(t._replace(span=tokens(t.span)) for t in rendered.turns))


def without_filler(row: TokenRow, tokenizer: Any) -> TokenRow:
    """Padding that was left supervised would pass for a memorised run, so it is no target."""
    filler = [getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id")]
    supervised = row.supervised.copy()
    for run in runs(np.isin(row.ids, [token for token in filler if token is not None])):
        supervised[run.start + 1 : run.stop] = False
    return TokenRow(row.ids, supervised)
