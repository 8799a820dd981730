"""Tokenising sentences, and aligning tokens with words by their character offsets."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probes._common.errors import InputError, at_line
from probes.corpus import Corpus, Sentence, Span, Splits, joined
from probes.features.models import TextModel
from probes.features.options import FeatureSettings


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: tuple[int, ...]
    spans: tuple[Span, ...]  # each word's tokens
    without_token: int  # words that the tokenizer erased, which borrow a neighbour's token
    sharing: int  # words that share a token with another


class Tokenized(NamedTuple):
    corpus: Corpus
    encoded: list[Tokens]
    notes: list[str]


def tokenize_splits(
    model: TextModel, corpora: Splits[Corpus], options: FeatureSettings
) -> tuple[Splits[Corpus], Splits[list[Tokens]], list[str]]:
    splits = corpora.map(lambda corpus: tokenize(model, corpus, options))
    notes = [note for own in splits for note in own.notes]
    return splits.map(lambda own: own.corpus), splits.map(lambda own: own.encoded), notes


def tokenize(model: TextModel, corpus: Corpus, options: FeatureSettings) -> Tokenized:
    """The sentences that fit the model, with notes. Nothing is ever truncated."""
    encoded, limit = encode(model, corpus.sentences, options), model.max_tokens
    check_ids(model, max(max(tokens.ids) for tokens in encoded))
    fits = [limit is None or len(tokens.ids) <= limit for tokens in encoded]
    notes = []
    if not all(fits):
        first = fits.index(False)
        line, count = corpus.sentences[first].line, f"{fits.count(False):,} of {len(fits):,}"
        if not options.skip_long or not any(fits):
            problem = (
                f"this sentence has {len(encoded[first].ids):,} tokens, and {model.name} takes "
                f"{limit:,}. {count} sentences are too long. Split them, or pass --skip-long."
            )
            raise at_line(corpus.path, line, problem)
        notes.append(
            f"{count} sentences exceed {limit:,} tokens and are skipped, from line {line}."
        )
    kept = list(itertools.compress(encoded, fits))
    if count_erased := sum(tokens.without_token for tokens in kept):
        notes.append(f"{count_erased:,} words have no token, and take a neighbour's.")
    if count_sharing := sum(tokens.sharing for tokens in kept):
        notes.append(f"{count_sharing:,} words share a token with another word.")
    sentences = tuple(itertools.compress(corpus.sentences, fits))
    notes = [f"{corpus.path.name}: {note}" for note in notes]
    return Tokenized(dataclasses.replace(corpus, sentences=sentences), kept, notes)


def check_ids(model: TextModel, top: int) -> None:
    if top >= model.vocabulary:
        raise InputError(
            f"{model.name}: its tokenizer gives id {top}, and its embeddings end at "
            f"{model.vocabulary - 1}. Save the tokenizer that belongs to this model."
        )


def encode(
    model: TextModel, sentences: Sequence[Sentence], options: FeatureSettings
) -> list[Tokens]:
    tokenizer = model.tokenizer
    texts = [joined(s.words) if options.feed == "words" else (s.text, s.spans) for s in sentences]
    prefix = " " if options.feed == "words" and needs_prefix_space(tokenizer) else ""
    encoded = tokenizer(
        [prefix + text for text, _ in texts],
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        split_special_tokens=True,  # a sentence may hold "[SEP]" as plain text
        verbose=False,
    )
    start = start_token(model) if options.start_token and model.is_causal else None
    result = []
    for index, (_, words) in enumerate(texts):
        ids, special = encoded["input_ids"][index], encoded["special_tokens_mask"][index]
        added = [] if start is None or special[:1] == [1] else [start]
        ids = [*added, *ids] or [tokenizer.unk_token_id or 0]
        tokens = [
            (place + len(added), first - len(prefix), max(end, first + 1) - len(prefix))
            for place, (first, end) in enumerate(encoded["offset_mapping"][index])
            if not special[place]
        ]
        spans, without_token, sharing = _align(words, tokens)
        result.append(Tokens(tuple(ids), tuple(spans), without_token, sharing))
    return result


def _align(
    words: Sequence[Span], tokens: list[tuple[int, int, int]]
) -> tuple[list[Span], int, int]:
    """A word takes every token that overlaps it, and those that are only the space before it."""
    starts, ends = [token[1] for token in tokens], [token[2] for token in tokens]
    spans, own, previous_end = [], [], -1
    for start, end in words:
        first, past = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
        first, previous_end = min(first, bisect.bisect_left(starts, previous_end)), end
        if first < past:
            spans.append((tokens[first][0], tokens[past - 1][0] + 1))
            own.append(spans[-1])
        else:
            neighbour = tokens[max(past - 1, 0)][0] if tokens else 0
            spans.append((neighbour, neighbour + 1))
    overlaps = [i for i, (one, other) in enumerate(itertools.pairwise(own)) if other[0] < one[1]]
    return spans, len(words) - len(own), len({*overlaps, *(i + 1 for i in overlaps)})


def needs_prefix_space(tokenizer: Any) -> bool:
    """Whether a first word is spelt unlike the others, as in GPT-2 and RoBERTa."""
    one, two = tokenizer(["the", "the the"], add_special_tokens=False)["input_ids"]
    return bool(two != one + one)


def start_token(model: TextModel) -> int | None:
    """A decoder pours attention, and huge activations, into whatever comes first."""
    choices = (model.tokenizer.bos_token_id, model.tokenizer.eos_token_id)
    return next((token for token in choices if token is not None), None)


def batches(encoded: Sequence[Tokens], budget: int) -> list[list[int]]:
    """Sentences of one length go together, so nothing is padded, on either side, or masked."""
    order = sorted(range(len(encoded)), key=lambda index: -len(encoded[index].ids))
    result = []
    for length, same in itertools.groupby(order, lambda index: len(encoded[index].ids)):
        members = list(same)
        count = -(-len(members) // max(1, budget // length))
        result += [members[part::count] for part in range(count)]
    return result


def pooling_matrix(batch: Sequence[Tokens], pooling: str) -> Tensor:
    """[sentences, most words, tokens]: the weight of each token in each word.

    `pooling` is first, last, mean or sum.
    """
    spans = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(tokens.spans) for tokens in batch], batch_first=True
    )
    first, past, place = spans[..., :1], spans[..., 1:], torch.arange(len(batch[0].ids))
    inside = (place >= first) & (place < past)
    if pooling in ("first", "last"):
        inside &= place == (first if pooling == "first" else past - 1)
    if pooling == "sum":
        return inside.float()
    return inside / inside.sum(-1, keepdim=True).clamp(min=1)
