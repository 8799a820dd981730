"""Putting rows of unequal length into batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from memguard.example import Ids, Mask

Item = TypeVar("Item")


def padded(rows: Sequence[Ids | Mask], *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Pads with id 0 under a mask, so the tokenizer needs no pad token."""
    width = max(map(len, rows))
    ids, mask = np.zeros((2, len(rows), width), np.int64)
    for index, row in enumerate(rows):
        place = slice(width - len(row), width) if left else slice(len(row))
        ids[index, place], mask[index, place] = row, 1
    return torch.from_numpy(ids), torch.from_numpy(mask)


def batched(
    items: list[Item],
    length: Callable[[Item], int],
    tokens: int,
    padding: int,
    group_by: Callable[[Item], int] | None = None,
) -> Iterator[list[Item]]:
    """Items of similar length, at most `tokens` to a batch once padded."""
    group_of = group_by or (lambda _: 0)
    batch: list[Item] = []
    used = 0
    for item in sorted(items, key=lambda item: (group_of(item), length(item))):
        size = (len(batch) + 1) * length(item)
        wasted = size - used - length(item)
        if batch and (size > tokens or wasted > padding or group_of(item) != group_of(batch[0])):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += length(item)
    if batch:
        yield batch
