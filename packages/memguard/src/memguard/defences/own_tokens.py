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
from memguard.data.public import Public
from memguard.data.tokens import Example, Ids, Mask, Source
from memguard.defences.batches import Batch
from memguard.defences.rows import RowLayout
from memguard.pii.detectors import UNCERTAIN, canonical, find_pii

_QUOTE, _PHRASE = 3, 6  # tokens


class OwnTokens:
    """Reads the training set's one-row batches, for the phrases that several owners hold.

    `people` says whose each row is, where that is known.
    """

    def __init__(
        self,
        rows: Iterable[Mapping[str, Any]],
        tokenizer: Any,
        config: Any,
        public: Public,
        people: Sequence[str] = (),
    ) -> None:
        every = _records(rows, RowLayout(rows, tokenizer, config))
        records = list({record.identity(): record for record in every}.values())
        phrases = [np.unique(window_hashes(record.ids, _PHRASE)) for record in records]
        # Behind a long system prompt, all records would look like near-copies of each other.
        form = _held_by_over(phrases, largest_family(len(records)))
        owners, by_owner = Owners(tokenizer), defaultdict(list)
        for record in records:
            text = owners.vocabulary.text(record.ids)
            found = [match for match in find_pii(text) if match.kind not in UNCERTAIN]
            found = public.private_matches(text, found) if found else found
            person = people[record.source.position] if people else ""
            owners.add(
                replace(record, loss_mask=record.loss_mask & ~_found(record.ids, form)),
                hash(person) if person else None,
                [hash(canonical(text[start:stop])) for _, start, stop in found],
            )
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


def _records(rows: Iterable[Mapping[str, Any]], layout: RowLayout) -> Iterator[Example]:
    """Only whole ones: the pieces of one record's copies would pass for many records."""
    for index, batch in enumerate(map(Batch.of, rows)):
        for row, start, ids in batch.documents():
            taught = batch.loss_mask[row, start : start + len(ids)].cpu().numpy()
            for span in layout.records(ids, is_wrapped=layout.is_wrapped(batch)):
                yield Example(Source(None, index), ids[slice(*span)], taught[slice(*span)])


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
