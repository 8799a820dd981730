"""Tagging leaks whose text other records hold too. No tag changes a count."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from memguard.auditing.rows import Row
from memguard.example import Example
from memguard.method.probes import TARGET_TOKENS
from memguard.method.windows import Hashes, WindowCounts, window_hashes


class TaggedRows:
    """The rows, with `copies` and `shared_with` filled in for those that leak."""

    def __init__(self, rows: Iterable[Row], examples: Iterable[Example]) -> None:
        self._rows = rows
        self._tags = _tags(rows, examples) if any(row.leaks for row in rows) else {}

    def __iter__(self) -> Iterator[Row]:
        for index, row in enumerate(self._rows):
            if tags := self._tags.get(index):
                row = replace(row, copies=tags[0], shared_with=tags[1])
            yield row


def _tags(rows: Iterable[Row], examples: Iterable[Example]) -> dict[int, tuple[int, int]]:
    """Reads the examples twice, so as to hold hashes of the leaked text only."""
    leaked: dict[int, tuple[bytes, Hashes]] = {}
    sizes = set()
    for index, (row, example) in enumerate(zip(rows, examples, strict=True)):
        if row.leaks:
            sized = [(span, min(span.size, TARGET_TOKENS)) for span in row.leaks]
            windows = [window_hashes(example.ids[slice(*span)], size) for span, size in sized]
            leaked[index] = example.identity(), np.concatenate(windows)
            sizes |= {size for _, size in sized}

    holders = WindowCounts(windows for _, windows in leaked.values())
    copies = {identity: 0 for identity, _ in leaked.values()}
    for example in examples:
        holders.add(np.concatenate([window_hashes(example.ids, size) for size in sizes]))
        if (identity := example.identity()) in copies:
            copies[identity] += 1

    # By the rarest stretch: a record that leaks anything of its own is not tagged as shared.
    return {
        index: (copies[identity], int(holders[windows].min()) - copies[identity])
        for index, (identity, windows) in leaked.items()
    }
