"""What needs no model to get right: baselines, and Hewitt and Liang's (2019) control tasks."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from probes.corpus import Corpus, Splits
from probes.methods.labels import Target
from probes.metrics import UNSCORED, Ints


def baselines(target: Target, corpora: Splits[Corpus], *, by_sentence: bool) -> dict[str, Ints]:
    """Each baseline's predictions on test, [1, rows]. A target lists its commonest class first."""
    if by_sentence:
        looked_up = naive_bayes(target, corpora.train.texts, corpora.test.texts).numpy()
    else:
        looked_up = word_lookup(target, corpora.train.words, corpora.test.words).numpy()
    return {"majority": np.zeros_like(looked_up)[None], "word lookup": looked_up[None]}


def word_lookup(target: Target, train: Sequence[str], test: Sequence[str]) -> Tensor:
    """The word's commonest label in train. An unseen word gets the majority label."""
    seen: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for word, label in zip(train, target.labels.train.tolist(), strict=True):
        if label != UNSCORED:
            seen[word][label] += 1
    table = {word: counts.most_common(1)[0][0] for word, counts in seen.items()}
    return torch.tensor([table.get(word, 0) for word in test])


def naive_bayes(
    target: Target, train: Sequence[Sequence[str]], test: Sequence[Sequence[str]]
) -> Tensor:
    """Word lookup for sentences: multinomial naive Bayes on lower-cased words, add-one smoothed."""
    counts = [Counter[str]() for _ in range(target.known)]
    for words, label in zip(train, target.labels.train.tolist(), strict=True):
        if label != UNSCORED:
            counts[label].update(word.lower() for word in words)
    vocabulary = set().union(*counts)
    sizes = target.labels.train[target.labels.train != UNSCORED].bincount().tolist()
    norms = [math.log(own.total() + len(vocabulary)) for own in counts]

    def predict(words: Sequence[str]) -> int:
        known = [word.lower() for word in words if word.lower() in vocabulary]
        scores = [
            math.log(size) + sum(math.log1p(own[word]) - norm for word in known)
            for own, size, norm in zip(counts, sizes, norms, strict=True)
        ]
        return scores.index(max(scores))

    return torch.tensor([predict(words) for words in test])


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
