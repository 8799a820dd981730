"""Matching a tokenizer's pieces to a treebank's words, by character offsets."""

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
from probes.features.network import Network
from probes.features.options import Extraction


@dataclass(frozen=True, slots=True)
class Pieces:
    ids: tuple[int, ...]
    spans: tuple[Span, ...]  # each word's pieces
    without_piece: int  # words that the tokenizer erased, which borrow a neighbour's piece
    sharing: int  # words that share a piece with another


class Admitted(NamedTuple):
    corpus: Corpus
    encoded: list[Pieces]
    notes: list[str]


def encode(network: Network, sentences: Sequence[Sentence], options: Extraction) -> list[Pieces]:
    tokenizer = network.tokenizer
    texts = [joined(s.words) if options.feed == "words" else (s.text, s.spans) for s in sentences]
    prefix = " " if options.feed == "words" and _needs_prefix_space(tokenizer) else ""
    encoded = tokenizer(
        [prefix + text for text, _ in texts],
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        split_special_tokens=True,  # a sentence may hold "[SEP]" as plain text
        verbose=False,
    )
    start = _start_token(network) if options.start_token and network.is_causal else None
    result = []
    for index, (_, words) in enumerate(texts):
        ids, special = encoded["input_ids"][index], encoded["special_tokens_mask"][index]
        added = [] if start is None or special[:1] == [1] else [start]
        ids = [*added, *ids] or [tokenizer.unk_token_id or 0]
        pieces = [
            (place + len(added), first - len(prefix), max(end, first + 1) - len(prefix))
            for place, (first, end) in enumerate(encoded["offset_mapping"][index])
            if not special[place]
        ]
        spans, without_piece, sharing = _align(words, pieces)
        if options.whole_sentences:
            # Here `first` and `last` reach the special tokens, where models sum a sentence up.
            whole = (spans[0][0], spans[-1][1]) if options.pooling == "mean" else (0, len(ids))
            spans, without_piece, sharing = [whole], 0, 0
        result.append(Pieces(tuple(ids), tuple(spans), without_piece, sharing))
    return result


def _align(
    words: Sequence[Span], pieces: list[tuple[int, int, int]]
) -> tuple[list[Span], int, int]:
    """A word takes every piece that overlaps it, and those that are only the space before it."""
    starts, ends = [piece[1] for piece in pieces], [piece[2] for piece in pieces]
    spans, own, previous_end = [], [], -1
    for start, end in words:
        first, past = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
        first, previous_end = min(first, bisect.bisect_left(starts, previous_end)), end
        if first < past:
            spans.append((pieces[first][0], pieces[past - 1][0] + 1))
            own.append(spans[-1])
        else:
            neighbour = pieces[max(past - 1, 0)][0] if pieces else 0
            spans.append((neighbour, neighbour + 1))
    overlaps = [i for i, (one, other) in enumerate(itertools.pairwise(own)) if other[0] < one[1]]
    return spans, len(words) - len(own), len({*overlaps, *(i + 1 for i in overlaps)})


def _needs_prefix_space(tokenizer: Any) -> bool:
    """Whether a first word is spelt unlike the others, as in GPT-2 and RoBERTa."""
    one, two = tokenizer(["the", "the the"], add_special_tokens=False)["input_ids"]
    return bool(two != one + one)


def _start_token(network: Network) -> int | None:
    """A decoder pours attention, and huge activations, into whatever comes first."""
    choices = (network.tokenizer.bos_token_id, network.tokenizer.eos_token_id)
    return next((token for token in choices if token is not None), None)


def admit(network: Network, corpus: Corpus, options: Extraction) -> Admitted:
    """The sentences that fit the model, with notes. Nothing is ever truncated."""
    encoded, limit = encode(network, corpus.sentences, options), network.max_pieces
    if (top := max(max(pieces.ids) for pieces in encoded)) >= network.vocabulary:
        raise InputError(
            f"{network.name}: its tokenizer gives id {top}, and its embeddings end at "
            f"{network.vocabulary - 1}. Save the tokenizer that belongs to this model."
        )
    fits = [limit is None or len(pieces.ids) <= limit for pieces in encoded]
    notes = []
    if not all(fits):
        first = fits.index(False)
        line, count = corpus.sentences[first].line, f"{fits.count(False):,} of {len(fits):,}"
        if not options.skip_long or not any(fits):
            raise at_line(
                corpus.path,
                line,
                f"this sentence has {len(encoded[first].ids):,} pieces, and {network.name} takes "
                f"{limit:,}. {count} sentences are too long. Split them, or pass --skip-long.",
            )
        notes.append(
            f"{count} sentences pass {limit:,} pieces and are left out (from line {line})."
        )
    kept = list(itertools.compress(encoded, fits))
    if count_erased := sum(pieces.without_piece for pieces in kept):
        notes.append(f"{count_erased:,} words have no piece, and take a neighbour's.")
    if count_sharing := sum(pieces.sharing for pieces in kept):
        notes.append(f"{count_sharing:,} words share a piece with another word.")
    sentences = tuple(itertools.compress(corpus.sentences, fits))
    notes = [f"{corpus.path.name}: {note}" for note in notes]
    return Admitted(dataclasses.replace(corpus, sentences=sentences), kept, notes)


def admit_splits(
    network: Network, corpora: Splits[Corpus], options: Extraction
) -> tuple[Splits[Corpus], Splits[list[Pieces]], list[str]]:
    admitted = corpora.map(lambda corpus: admit(network, corpus, options))
    notes = [note for own in admitted for note in own.notes]
    return admitted.map(lambda own: own.corpus), admitted.map(lambda own: own.encoded), notes


def batches(encoded: Sequence[Pieces], budget: int) -> list[list[int]]:
    """Sentences of one length go together, so nothing is padded, on either side, or masked."""
    order = sorted(range(len(encoded)), key=lambda index: -len(encoded[index].ids))
    result = []
    for length, same in itertools.groupby(order, lambda index: len(encoded[index].ids)):
        members = list(same)
        count = -(-len(members) // max(1, budget // length))
        result += [members[part::count] for part in range(count)]
    return result


def pooling_matrix(batch: Sequence[Pieces], pooling: str) -> Tensor:
    """[sentences, most words, pieces]: the weight of each piece in each word.

    `pooling` is first, last, mean or sum.
    """
    spans = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(pieces.spans) for pieces in batch], batch_first=True
    )
    first, past, place = spans[..., :1], spans[..., 1:], torch.arange(len(batch[0].ids))
    inside = (place >= first) & (place < past)
    if pooling in ("first", "last"):
        inside &= place == (first if pooling == "first" else past - 1)
    return (
        inside.float() if pooling == "sum" else inside / inside.sum(-1, keepdim=True).clamp(min=1)
    )
