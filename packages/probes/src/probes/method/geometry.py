"""Hewitt and Manning's (2019) probes: squared distances are path lengths, squared norms depths.

Shapes: S sentences, N words of the longest, D width, K rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from probes.corpus import node_depths
from probes.method.rows import Rows, take

Kind = Literal["distance", "depth"]
KINDS: tuple[Kind, ...] = ("distance", "depth")
LEARNING_RATE = 1e-3
BATCH_SENTENCES = 20
MAX_ROUNDS = 40
DECAYS = 2  # of the learning rate, tenfold each; the plateau after them ends training
TOLERANCE = 0.005  # the share by which dev loss must fall
ROUND_STEPS = 100  # at the least; a round is whole epochs
_POOL = 10  # batches that are sorted by length together, to pad less


@dataclass(frozen=True)
class Batch:
    rows: Tensor  # of the features
    is_word: Tensor  # [S, N]
    gold: Tensor  # [S, N, N] or [S, N]
    weight: Tensor  # as gold: 1/n² or 1/n, and 0 for padding


class Forest:
    """The gold trees of a split."""

    def __init__(self, parents: Sequence[Sequence[int]]) -> None:
        self.parents = parents
        self.lengths = torch.tensor([len(own) for own in parents])
        self._rows = torch.arange(int(self.lengths.sum())).split(self.lengths.tolist())
        pairs = [_distances_and_depths(own) for own in parents]
        self.gold = {kind: [pair[place] for pair in pairs] for place, kind in enumerate(KINDS)}

    def batch(self, members: Tensor, kind: Kind) -> Batch:
        lengths, chosen = self.lengths[members], members.tolist()
        is_word = torch.arange(int(lengths.max())) < lengths[:, None]
        weight = is_word / lengths[:, None]
        weight = weight[:, :, None] * weight[:, None] if kind == "distance" else weight
        flat = torch.cat([self.gold[kind][index].flatten() for index in chosen]).float()
        gold = torch.zeros_like(weight).masked_scatter_(weight > 0, flat)
        return Batch(torch.cat([self._rows[index] for index in chosen]), is_word, gold, weight)

    def by_length(self) -> tuple[Tensor, ...]:
        return tuple(self.lengths.argsort(stable=True).split(BATCH_SENTENCES))

    def shuffled(self, generator: torch.Generator) -> Iterator[Tensor]:
        pools = torch.randperm(len(self.lengths), generator=generator).split(
            BATCH_SENTENCES * _POOL
        )
        ordered = torch.cat([pool[self.lengths[pool].argsort(stable=True)] for pool in pools])
        batches = ordered.split(BATCH_SENTENCES)
        return (batches[i] for i in torch.randperm(len(batches), generator=generator).tolist())


def _distances_and_depths(parents: Sequence[int]) -> tuple[Tensor, Tensor]:
    """From the root down, each word is a step further than its head from those above it."""
    depths = np.array(node_depths(parents), np.int16)
    distances = np.zeros((len(parents), len(parents)), np.int16)
    # What this writes for a word that is not yet reached is written over when it is.
    for word in depths.argsort()[1:].tolist():
        distances[word] = distances[:, word] = distances[parents[word]] + 1
        distances[word, word] = 0
    return torch.from_numpy(distances), torch.from_numpy(depths)


def squared_distances(points: Tensor) -> Tensor:
    """[..., N, K] to [..., N, N]."""
    products = points @ points.mT
    norms = products.diagonal(dim1=-2, dim2=-1)
    return norms[..., None] + norms[..., None, :] - 2 * products


def _measure(projected: Tensor, is_word: Tensor, kind: Kind) -> Tensor:
    """[words, K] to distances [S, N, N] or depths [S, N]."""
    values = projected.float() if kind == "distance" else projected.float().square().sum(1)
    padded = values.new_zeros(is_word.numel(), *values.shape[1:])
    padded = padded.index_copy(0, is_word.flatten().nonzero()[:, 0], values).unflatten(
        0, is_word.shape
    )
    return squared_distances(padded) if kind == "distance" else padded


@torch.no_grad()
def predict(matrix: Tensor, rows: Rows, forest: Forest, kind: Kind) -> list[Tensor]:
    """Each sentence's distances [n, n] or depths [n], from a probe [D, K]."""
    found: dict[int, Tensor] = {}
    for members in forest.by_length():
        batch = forest.batch(members, kind)
        values = _measure(take(rows, batch.rows).float() @ matrix, batch.is_word, kind)
        for index, length, own in zip(
            members.tolist(), forest.lengths[members], values, strict=True
        ):
            found[index] = own[:length, :length] if kind == "distance" else own[:length]
    return [found[index] for index in range(len(found))]


@dataclass(frozen=True)
class Geometry:
    """One layer's train and dev vectors, on which probes of any kind and rank are fitted."""

    rows: tuple[Rows, Rows]
    forests: tuple[Forest, Forest]
    scale: Tensor  # [D]: each feature's root mean square, which evens out the learning rate
    device: torch.device
    dtype: torch.dtype  # of the projection

    def fit(self, kind: Kind, rank: int, seed: int) -> tuple[Tensor, int]:
        """The probe [D, K] with the lowest dev loss, for raw features, and the steps taken."""
        generator = torch.Generator().manual_seed(seed)
        start = torch.randn(len(self.scale), rank, generator=generator)
        matrix = (start * (2 / start.numel()) ** 0.5).to(self.device).requires_grad_()
        scale = self.scale[:, None].to(self.device)
        optimiser = torch.optim.Adam([matrix], LEARNING_RATE, fused=True)
        dev = [self.forests[1].batch(members, kind) for members in self.forests[1].by_length()]
        best, lowest, plateaus, steps = matrix.detach() / scale, torch.inf, 0, 0
        for _ in range(MAX_ROUNDS):
            until = steps + ROUND_STEPS
            while steps < until:
                for members in self.forests[0].shuffled(generator):
                    batch = self.forests[0].batch(members, kind)
                    (
                        self._loss(matrix / scale, self.rows[0], batch, kind) / len(members)
                    ).backward()
                    optimiser.step()
                    optimiser.zero_grad()
                    steps += 1
            current = matrix.detach() / scale
            loss = float(sum(self._loss(current, self.rows[1], batch, kind) for batch in dev))
            if loss > lowest * (1 - TOLERANCE):
                plateaus += 1
                optimiser.param_groups[0]["lr"] /= 10
            if loss < lowest:
                best, lowest = current, loss
            if plateaus > DECAYS:
                break
        return best.cpu(), steps

    def _loss(self, matrix: Tensor, rows: Rows, batch: Batch, kind: Kind) -> Tensor:
        vectors = take(rows, batch.rows).to(self.device, self.dtype)
        values = _measure(vectors @ matrix.to(self.dtype), batch.is_word.to(self.device), kind)
        return ((values - batch.gold.to(self.device)).abs() * batch.weight.to(self.device)).sum()
