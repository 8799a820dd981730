"""Held-out records, less those that the model saw after all."""

import hashlib
import re
from collections import Counter

import numpy as np

from memguard.attacks.duplicates import Sketch, clusters, sketch
from memguard.auditing.dataset import Dataset, check_targets
from memguard.data.corpus import Corpus
from memguard.errors import InputError
from memguard.example import Example, Mask, text_of

_TEMPLATE_RECORDS = 3


class HeldOut:
    def __init__(self, corpus: Corpus, training: Dataset, start: int | None) -> None:
        self.corpus = corpus
        seen = {key for example in training.corpus for key in _keys(example, corpus)}
        self.audited = np.array([seen.isdisjoint(_keys(example, corpus)) for example in corpus])
        self.overlap = int((~self.audited).sum())
        variants = self.audited & _is_variant([sketch(example) for example in corpus], training)
        self.near_duplicates = int(variants.sum())
        self.audited &= ~variants
        if not self.audited.any():
            raise InputError(
                f"{corpus.source.name}: all {len(self.audited):,} held-out records also occur in "
                "the training data, or nearly. Give records that the model never saw."
            )
        check_targets(corpus, self.audited, start)

    def digest(self) -> bytes:
        return self.corpus.survey.digest


def _is_variant(sketches: list[Sketch], training: Dataset) -> Mask:
    """Whether each nearly equals one training record. What resembles many is a mere template."""
    known = len(training.sketches)
    leaders = clusters(training.sketches + sketches).tolist()
    distinct = Counter(leader for leader, _ in set(zip(leaders, training.identities, strict=False)))
    return np.array([0 < distinct[leader] < _TEMPLATE_RECORDS for leader in leaders[known:]])


def _keys(example: Example, corpus: Corpus) -> list[bytes]:
    """A record is the same though its case, spaces or punctuation were saved differently."""
    if corpus.tokenizer is None:
        return [example.identity()]
    words = re.sub(r"\W+", "", text_of(corpus.tokenizer, example.ids.tolist()).casefold())
    return [example.identity(), hashlib.blake2b(words.encode(), digest_size=8).digest()]
