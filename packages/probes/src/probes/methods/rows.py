"""Vectors by row, fetched a batch at a time."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

BLOCK = 2048  # rows at a time, wherever all are read


class Rows(Protocol):
    """A tensor [rows, width], or a view that computes its rows when asked."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Subset:
    rows: Rows
    kept: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.kept), self.rows.shape[1]

    def __getitem__(self, index: Tensor, /) -> Tensor:
        return self.rows[self.kept[index]]


def take(rows: Rows, index: Tensor) -> Tensor:
    """`rows[index]`, which for a tensor is several times slower than this.

    A user's float64 comes as float32, which probes work in, and which every GPU has.
    """
    taken = rows.index_select(0, index) if isinstance(rows, Tensor) else rows[index]
    return taken.float() if taken.dtype == torch.float64 else taken


def blocks(count: int) -> tuple[Tensor, ...]:
    return tuple(torch.arange(count).split(BLOCK))


def moments(rows: Rows) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation. A constant column's is given as 1."""
    count, width = rows.shape
    origin = take(rows, torch.tensor([0])).float()  # sums about a real row lose no precision
    total, squares = torch.zeros(2, width, dtype=torch.float64)
    for index in blocks(count):
        block = take(rows, index).float() - origin
        total += block.sum(0)
        squares += block.square_().sum(0)
    deviation = (squares / count - (total / count) ** 2).clamp(min=0).sqrt().float()
    return origin[0] + (total / count).float(), deviation.where(deviation > 1e-12, 1.0)


def product_dtype(rows: Rows) -> torch.dtype:
    """A probe multiplies bfloat16 features as they are. Its weights stay in float32."""
    return torch.bfloat16 if getattr(rows, "dtype", None) == torch.bfloat16 else torch.float32
