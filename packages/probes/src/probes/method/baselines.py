"""What can be predicted with no model at all."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from probes.method.targets import UNSCORED, Target


def majority(count: int) -> Tensor:
    """A target lists its commonest class first."""
    return torch.zeros(count, dtype=torch.long)


def word_lookup(target: Target, train: Sequence[str], test: Sequence[str]) -> Tensor:
    """The word's commonest label in train. An unseen word gets the majority label."""
    seen: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for word, label in zip(train, target.labels.train.tolist(), strict=True):
        if label != UNSCORED:
            seen[word][label] += 1
    table = {word: counts.most_common(1)[0][0] for word, counts in seen.items()}
    return torch.tensor([table.get(word, 0) for word in test])


def bag_of_words(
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
