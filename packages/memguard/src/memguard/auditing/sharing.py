"""Tagging leaks whose text other records hold too. No tag changes a count."""

from typing import NamedTuple

import numpy as np

from memguard.attacks.probes import TARGET_TOKENS
from memguard.attacks.windows import WindowCounts, window_hashes
from memguard.auditing.dataset import Dataset
from memguard.example import Span


class Sharing(NamedTuple):
    # The other records, copies aside, that hold even its rarest leaked stretch.
    shared_with: int
    # The same number for leaks of the same text, where unlike records hold it.
    boilerplate: int | None


def sharing(leaks: dict[int, list[Span]], dataset: Dataset) -> dict[int, Sharing]:
    """By record index. Reads the records twice, so as to hold hashes of the leaked text only."""
    if not leaks:
        return {}
    leaked, sizes, owners = {}, set(), dataset.owners
    for index, example in enumerate(dataset.corpus):
        if sized := [(span, min(span.size, TARGET_TOKENS)) for span in leaks.get(index, [])]:
            windows = [window_hashes(example.ids[slice(*span)], size) for span, size in sized]
            leaked[index] = np.unique(np.concatenate(windows))
            sizes |= {size for _, size in sized}

    holders = WindowCounts(leaked.values())
    for example in dataset.corpus:
        holders.add(np.concatenate([window_hashes(example.ids, size) for size in sizes]))

    tags: dict[int, Sharing] = {}
    numbers: dict[int, int] = {}
    for index, hashes in leaked.items():
        # By the rarest stretch: a record that leaks anything of its own is not tagged as shared.
        counts, number = holders[hashes], None
        if counts.min() > dataset.cluster_sizes[owners.clusters[index]]:
            number = numbers.setdefault(int(hashes[counts.argmax()]), len(numbers) + 1)
        tags[index] = Sharing(int(counts.min()) - owners.copies[owners.identities[index]], number)
    return tags
