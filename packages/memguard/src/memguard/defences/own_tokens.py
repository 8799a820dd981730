"""The tokens that the regulariser acts on: a record's own, much as the gate judges them.

A quote of the prompt, and a phrase that many people's records share, are what the model is there
to learn. Both become far likelier than under the starting model, and neither is memory of a record.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memguard.attacks.duplicates import Hashes, HashTable, window_hashes
from memguard.attacks.own_text import Owners, fewest_to_share, largest_family
from memguard.data.tokens import Example, Ids, Mask, Source, runs
from memguard.defences.batches import Batch, wrapped_width

_QUOTE, _PHRASE = 3, 6  # tokens


class OwnTokens:
    """Reads the training set's one-row batches, for the phrases that several owners hold."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], tokenizer: Any, end: int | None) -> None:
        records = list({record.identity(): record for record in _records(rows, end)}.values())
        phrases = [np.unique(window_hashes(record.ids, _PHRASE)) for record in records]
        # Behind a long system prompt, all records would look like near-copies of each other.
        form = _held_by_over(phrases, largest_family(len(records)))
        owners, by_owner = Owners(tokenizer), defaultdict(list)
        for record in records:
            owners.add(replace(record, loss_mask=record.loss_mask & ~_found(record.ids, form)))
        for owner, own in zip(owners.numbers.tolist() if records else (), phrases, strict=True):
            by_owner[owner].append(own)
        held = [np.unique(np.concatenate(own)) for own in by_owner.values()]
        self._stock = _held_by_over(held, fewest_to_share(len(held)))

    def mask(self, batch: Batch) -> Tensor:
        """(B, T): False for quotes and stock phrases."""
        mask = np.ones(batch.ids.shape, bool)
        for row, start, ids in batch.documents():
            mask[row, start : start + len(ids)] = ~(_quoted(ids) | _found(ids, self._stock))
        return torch.from_numpy(mask).to(batch.loss_mask.device)


def _records(rows: Iterable[Mapping[str, Any]], end: int | None) -> Iterator[Example]:
    """Of wrapped rows, only the whole ones: pieces of one record's copies would pass for many."""
    full = wrapped_width(rows)
    for batch in map(Batch.of, rows):
        for row, start, ids in batch.documents():
            taught = batch.loss_mask[row, start : start + len(ids)].cpu().numpy()
            is_wrapped = batch.width == full == int(batch.depth.max()) + 1
            for span in runs(ids != end)[1:-1] if is_wrapped else [(0, len(ids))]:
                yield Example(Source(None, 0), ids[slice(*span)], taught[slice(*span)])


def _held_by_over(holders: Sequence[Hashes], count: int) -> HashTable:
    hashes, counts = np.unique(
        np.concatenate([np.zeros(0, np.uint64), *holders]), return_counts=True
    )
    return HashTable([hashes[counts > count]])


def _found(ids: Ids, phrases: HashTable) -> Mask:
    return _covered(phrases.find(window_hashes(ids, _PHRASE))[1], _PHRASE, len(ids))


def _quoted(ids: Ids) -> Mask:
    """The tokens in a stretch that stands earlier in the document too."""
    hashes = window_hashes(ids, _QUOTE)
    is_repeat = np.ones(len(hashes), bool)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    return _covered(is_repeat, _QUOTE, len(ids))


def _covered(windows: Mask, size: int, length: int) -> Mask:
    mask = np.zeros(length, bool)
    for offset in range(size):
        mask[offset : offset + len(windows)] |= windows
    return mask
