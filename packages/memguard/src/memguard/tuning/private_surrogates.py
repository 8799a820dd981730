"""Surrogates under differential privacy, where a record's depend on nothing but itself.

Otherwise a secret that one record gives away is replaced in all others too, and the draws follow
each record's place in the data. Either would let one unit change another's gradient.
"""

import secrets
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.attacks.language_model import context_length
from memguard.data.tokens import IGNORED_LABEL, Example, runs
from memguard.defences.batches import Batch, special_ids
from memguard.defences.splicing import Splicer, spliced
from memguard.defences.surrogates import BatchSurrogates
from memguard.pii.spellings import Known, Spellings
from memguard.surrogates import Replacer, Surrogates, Text
from memguard.tuning.splits import Split, TrainingRows
from memguard.tuning.trainer import collate
from memguard.tuning.unit_gradients import Row


class PrivateSurrogates:
    """Call it with an example and its row, for the row with surrogates."""

    def __init__(self, settings: Surrogates, split: Split, config: Any) -> None:
        tokenizer = split.corpus.tokenizer
        if not settings.replace_shared:  # this survey serves only to stop at a help desk's address
            rows = [collate([row]) for row in TrainingRows(split.train, split)]
            BatchSurrogates(replace(settings, names=None), tokenizer, config, rows, split.public)
        self.replacer = Replacer(settings)
        self._splicer = Splicer(tokenizer, special_ids(tokenizer, config))
        self._public, self._context = split.public, context_length(config)
        self._marks = split.marks(settings.field)

    def __call__(self, example: Example, row: Row) -> Row:
        is_target = np.array(row["labels"]) != IGNORED_LABEL
        decoded = self._splicer.decode(np.array(row["input_ids"]), is_target)
        public = decoded.characters(runs(self._public.mask(example)))
        marks = Spellings(Known(mark, "marked") for mark in self._marks.get(example.record, ()))
        text = Text(decoded.text, public=public, found=list(marks.find(decoded.text)))
        (edits,) = self.replacer.edits([text], secrets.randbits(128))
        if not edits:
            return row
        batch, splices = collate([row]), [self._splicer.splices(decoded, edits)]
        batch = spliced(batch, Batch.of(batch).depth, splices, context=self._context, padding=0)
        kept = batch["attention_mask"].bool()
        return {name: batch[name][kept].tolist() for name in row}
