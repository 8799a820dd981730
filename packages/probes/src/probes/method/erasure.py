"""LEACE (Belrose et al. 2023): the least change after which no linear probe finds a concept."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probes.method.rows import Rows, blocks, moments, take
from probes.method.targets import UNSCORED


@dataclass(frozen=True)
class Eraser:
    mean: Tensor  # [width]
    read: Tensor  # [width, rank]
    write: Tensor  # [rank, width]

    def __call__(self, vectors: Tensor) -> Tensor:
        mean, read, write = (part.to(vectors.device) for part in (self.mean, self.read, self.write))
        return vectors.float() - (vectors.float() - mean) @ read @ write


@dataclass(frozen=True)
class Erased:
    rows: Rows
    eraser: Eraser

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __getitem__(self, index: Tensor, /) -> Tensor:
        return self.eraser(take(self.rows, index))


def fit_erasers(rows: Rows, labels: Tensor, seed: int) -> tuple[Eraser, Eraser]:
    """The concept's eraser, and one that takes as many random directions of the whitened space."""
    width, classes = rows.shape[1], int(labels.max()) + 1
    centre, deviation = moments(rows)
    products = torch.zeros(width, width, dtype=torch.float64)
    sums = torch.zeros(classes, width, dtype=torch.float64)
    for index in blocks(len(labels)):
        index = index[labels[index] != UNSCORED]
        block = ((take(rows, index).float() - centre) / deviation).double()
        products += block.T @ block
        sums.index_add_(0, labels[index], block)
    sizes = labels[labels != UNSCORED].bincount().double()
    mean = sums.sum(0) / sizes.sum()
    variances, axes = torch.linalg.eigh(products / sizes.sum() - mean.outer(mean))
    is_real = variances > 1e-9 * variances.max()
    axes, roots = axes[:, is_real], variances[is_real].sqrt()
    concept = ((sums - sizes.outer(mean)) / sizes.sum() @ axes / roots).T
    directions, strengths, _ = torch.linalg.svd(concept, full_matrices=False)
    directions = directions[:, strengths > 1e-8]
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(directions.shape, generator=generator, dtype=torch.float64)

    def eraser(basis: Tensor) -> Eraser:
        read = axes / roots @ basis / deviation[:, None]
        write = (axes * roots @ basis).T * deviation
        return Eraser((centre + mean * deviation).float(), read.float(), write.float())

    return eraser(directions), eraser(torch.linalg.qr(noise).Q)
