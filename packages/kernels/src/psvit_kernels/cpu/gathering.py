"""Moves a chunk of (B, T, S, H, D) to groups of equal problems, each (N, L, D), and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from psvit_kernels.cpu.tiles import SPARE

MOST_INDICES = 32  # kept for reuse; a training run needs about six


class Gatherer(ABC):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._indices: dict[tuple[int, ...], tuple[int, list[Tensor]]] = {}

    @abstractmethod
    def pick(self, rows: Tensor) -> list[Tensor]:
        """From a number for each of (B, T, S, H), those of each group, as (N, L)."""

    @abstractmethod
    def scatter(self, groups: Sequence[Tensor], chunk: Tensor) -> None:
        """Write the groups to the chunk, summing over the slots that hold the same token."""

    def gather(self, chunk: Tensor) -> list[Tensor]:
        # Memory is read as a table of head-wide rows: picking from it beats a permuted copy.
        width, strides = chunk.shape[-1], chunk.stride()
        if strides[-1] != 1 or any(stride % width for stride in strides[:-1]):
            chunk = chunk.clone(memory_format=torch.contiguous_format)
        count, picks = self._index(chunk)
        table = chunk.as_strided((count, width), (width, 1))
        return [torch.embedding(table, rows).to(self.dtype) for rows in picks]

    def _index(self, chunk: Tensor) -> tuple[int, list[Tensor]]:
        key = (*chunk.shape, *chunk.stride())
        found = self._indices.get(key)
        if found is None:
            steps = [stride // chunk.shape[-1] for stride in chunk.stride()[:-1]]
            rows = torch.zeros((), dtype=torch.int64, device="cpu")
            for size, step in zip(chunk.shape, steps, strict=False):
                rows = rows[..., None] + torch.arange(size, device="cpu") * step
            if len(self._indices) >= MOST_INDICES:
                self._indices.clear()
            picks = [group.contiguous() for group in self.pick(rows)]
            found = self._indices[key] = int(rows.max()) + 1, picks
        return found


class Permuted(Gatherer):
    """Every token stands in one problem: the axes are only reordered."""

    def __init__(self, order: tuple[int, ...], length: int, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.order, self.length = order, length

    def pick(self, rows: Tensor) -> list[Tensor]:
        return [rows.permute(self.order).reshape(-1, self.length)]

    def scatter(self, groups: Sequence[Tensor], chunk: Tensor) -> None:
        moved = chunk.permute(*self.order, 4)
        moved.copy_(groups[0].view(moved.shape))


class Tiled(Gatherer):
    """A problem is one tile's tokens in every frame. Tiles may overlap and have spare slots."""

    def __init__(self, groups: list[Tensor], frames: int, tokens: int, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        starts = torch.arange(frames)[:, None] * tokens
        self.groups = [(group[:, None] + starts).flatten(1) for group in groups]
        self.spares = [(group == SPARE).repeat(1, frames) for group in groups]
        self.has_spares = bool(self.spares[0].any())
        self._slots: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    def pick(self, rows: Tensor) -> list[Tensor]:
        by_head = rows.permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
        return [by_head[:, group].flatten(0, 1) for group in self.groups]

    def gather(self, chunk: Tensor) -> list[Tensor]:
        groups = super().gather(chunk)
        if self.has_spares:
            # As zeros, they add nothing to any gradient.
            spare = self.spares[0][..., None]
            groups[0].unflatten(0, (-1, len(spare))).masked_fill_(spare, 0)
        return groups

    def scatter(self, groups: Sequence[Tensor], chunk: Tensor) -> None:
        slots, starts = self._slots_by_row(chunk.shape[:-1])
        flat = [group.flatten(0, 1) for group in groups]
        table = torch.cat(flat) if len(flat) > 1 else flat[0]
        if len(slots) == len(starts):
            summed = table.index_select(0, slots)
        else:
            summed = functional.embedding_bag(slots, table, starts, mode="sum")
        chunk.copy_(summed.view(chunk.shape))

    def _slots_by_row(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The slots in use, sorted by the chunk's row that they hold, and where each row starts."""
        found = self._slots.get(shape)
        if found is None:
            total = shape.numel()
            numbers = torch.arange(total + 1, device="cpu")
            picks = self.pick(numbers[:-1].view(shape))
            held = [
                rows.view(-1, *spare.shape).masked_fill(spare, total).flatten()
                for rows, spare in zip(picks, self.spares, strict=True)
            ]
            rows, slots = torch.cat(held).sort(stable=True)
            starts = torch.searchsorted(rows, numbers)
            if len(self._slots) >= MOST_INDICES:
                self._slots.clear()
            found = self._slots[shape] = slots[: starts[-1]], starts[:-1]
        return found
