"""What a probe predicts: a label for each row of the features."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probes._common.errors import InputError
from probes.corpus import NONE, Corpus, Sentence, Splits

UNSCORED = -1
SENTIMENT = {"0": "very negative", "1": "negative", "2": "neutral", "3": "positive"}
SENTIMENT |= {"4": "very positive", NONE: NONE}
BINARY = {"0": "negative", "1": "negative", "3": "positive", "4": "positive", NONE: NONE}


@dataclass(frozen=True)
class Target:
    name: str
    classes: tuple[str, ...]  # train's, commonest first, then those that train lacks
    known: int  # how many are train's, and so can be predicted
    labels: Splits[Tensor]

    @classmethod
    def of(cls, name: str, labels: Splits[Sequence[str | None]]) -> "Target":
        """None is a row that is neither trained on nor scored."""
        for split, own in labels._asdict().items():
            if all(label is None for label in own):
                raise InputError(f"The {split} split has no label for {name}.")
        counts = Counter(label for label in labels.train if label is not None)
        unseen = {label for label in (*labels.dev, *labels.test) if label is not None} - set(counts)
        classes = (*sorted(counts, key=lambda label: (-counts[label], label)), *sorted(unseen))
        index: dict[str | None, int] = {label: place for place, label in enumerate(classes)}
        encoded = labels.map(lambda own: torch.tensor([index.get(one, UNSCORED) for one in own]))
        return cls(name, classes, len(counts), encoded)

    def notes_on_unseen(self) -> list[str]:
        return [
            f"{self.name}: {count:,} {split} labels never occur in train, and count as errors."
            for split, labels in self.labels._asdict().items()
            if (count := int((labels >= self.known).sum()))
        ]


def height_of(level: str) -> int:
    """The place in a word's chain of ancestors: 0 for its own node, -1 for the root."""
    if found := re.fullmatch(r"parent([1-9][0-9]{0,2})", level):
        return int(found[1])
    if level not in ("leaf", "root"):
        raise InputError(f"There is no level {level!r}. Use leaf, parent1, parent2, ... or root.")
    return 0 if level == "leaf" else -1


def ancestor_labels(sentence: Sentence, labels: Sequence[str], level: str) -> list[str]:
    height = height_of(level)
    if level == "root":
        return [labels[sentence.parents.index(-1)]] * len(sentence.words)
    chains = (sentence.chain(word, height) for word in range(len(sentence.words)))
    return [labels[chain[height]] if height < len(chain) else NONE for chain in chains]


def column_labels(sentence: Sentence, name: str) -> list[str]:
    """A CoNLL-U column such as upos, or a key of FEATS or MISC such as Case."""
    if name.lower() in sentence.columns:
        return [NONE if cell == "_" else cell for cell in sentence.columns[name.lower()]]
    return [own.get(name, NONE) for own in sentence.features()]


def sentence_labels(corpus: Corpus) -> list[str]:
    names = SENTIMENT if corpus.format == "sentiment" else {}
    return [names.get(str(s.label), str(s.label)) for s in corpus.sentences]


def control_task(target: Target, words: Splits[Sequence[str]], seed: int) -> Target:
    """One random label for each word type, drawn as often as the real labels occur.

    A probe can only learn this by memorising words (Hewitt and Liang 2019).
    """
    types = sorted({word for own in words for word in own})
    counts = target.labels.train[target.labels.train != UNSCORED].bincount().numpy()
    random = np.random.default_rng([seed, zlib.crc32(target.name.encode())])
    drawn = random.choice(target.known, len(types), p=counts / counts.sum())
    label_of = dict(zip(types, drawn.tolist(), strict=True))
    labels = (
        torch.tensor([label_of[word] for word in own]).where(real != UNSCORED, UNSCORED)
        for own, real in zip(words, target.labels, strict=True)
    )
    return Target(f"{target.name} control", target.classes, target.known, Splits(*labels))
