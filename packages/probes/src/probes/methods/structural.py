"""The structural probe (Hewitt and Manning 2019), with its metrics and baselines.

After a linear map, squared distances should be path lengths in the tree, and squared norms depths.
Shapes: S sentences, N words of the longest, D width, K rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from torch import Tensor

from probes.corpus import node_depths
from probes.methods.rows import Rows, moments, product_dtype, take
from probes.metrics import Counts, Floats

Kind = Literal["distance", "depth"]
KINDS: tuple[Kind, ...] = ("distance", "depth")
LEARNING_RATE = 1e-3
BATCH_SENTENCES = 20
MAX_ROUNDS = 40
DECAYS = 2  # of the learning rate, tenfold each; the plateau after them ends training
TOLERANCE = 0.005  # the share by which dev loss must fall
ROUND_STEPS = 100  # at the least; a round is whole epochs
_POOL = 10  # batches that are sorted by length together, to pad less
SPEARMAN_LENGTHS = range(5, 51)
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Batch:
    rows: Tensor  # of the features
    is_word: Tensor  # [S, N]
    gold: Tensor  # [S, N, N] or [S, N]
    weight: Tensor  # as gold: 1/n² or 1/n, and 0 for padding


class GoldTrees:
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
        order = torch.randperm(len(self.lengths), generator=generator)
        pools = order.split(BATCH_SENTENCES * _POOL)
        ordered = torch.cat([pool[self.lengths[pool].argsort(stable=True)] for pool in pools])
        batches = ordered.split(BATCH_SENTENCES)
        return (batches[i] for i in torch.randperm(len(batches), generator=generator).tolist())


@dataclass(frozen=True)
class StructuralTrainer:
    """One layer's train and dev vectors, on which probes of any kind and rank are fitted."""

    rows: tuple[Rows, Rows]
    trees: tuple[GoldTrees, GoldTrees]
    device: torch.device

    def fit(self, kind: Kind, rank: int, seed: int) -> tuple[Tensor, int]:
        """The probe [D, K] with the lowest dev loss, for raw features, and the steps taken."""
        generator = torch.Generator().manual_seed(seed)
        # Dividing each feature by its root mean square evens out the learning rate.
        scale = torch.hypot(*moments(self.rows[0]))[:, None].to(self.device)
        start = torch.randn(len(scale), rank, generator=generator)
        matrix = (start * (2 / start.numel()) ** 0.5).to(self.device).requires_grad_()
        optimiser = torch.optim.Adam([matrix], LEARNING_RATE, fused=True)
        dev = [self.trees[1].batch(members, kind) for members in self.trees[1].by_length()]
        best, lowest, plateaus, steps = matrix.detach() / scale, torch.inf, 0, 0
        for _ in range(MAX_ROUNDS):
            until = steps + ROUND_STEPS
            while steps < until:
                for members in self.trees[0].shuffled(generator):
                    batch = self.trees[0].batch(members, kind)
                    error = self._loss(matrix / scale, self.rows[0], batch, kind)
                    (error / len(members)).backward()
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
        vectors = take(rows, batch.rows).to(self.device, product_dtype(rows))
        values = _measure(vectors @ matrix.to(vectors.dtype), batch.is_word.to(self.device), kind)
        return ((values - batch.gold.to(self.device)).abs() * batch.weight.to(self.device)).sum()


@torch.no_grad()
def predict(matrix: Tensor, rows: Rows, trees: GoldTrees, kind: Kind) -> list[Floats]:
    """Each sentence's distances [n, n] or depths [n], from a probe [D, K]."""
    found: dict[int, Floats] = {}
    for members in trees.by_length():
        batch = trees.batch(members, kind)
        values = _measure(take(rows, batch.rows).float() @ matrix, batch.is_word, kind)
        for index, own in zip(members.tolist(), values.numpy(), strict=True):
            length = len(trees.parents[index])
            found[index] = own[:length, :length] if kind == "distance" else own[:length]
    return [found[index] for index in range(len(found))]


def _measure(projected: Tensor, is_word: Tensor, kind: Kind) -> Tensor:
    """[words, K] to distances [S, N, N] or depths [S, N]."""
    values = projected.float() if kind == "distance" else projected.float().square().sum(1)
    padded = values.new_zeros(is_word.numel(), *values.shape[1:])
    places = is_word.flatten().nonzero()[:, 0]
    padded = padded.index_copy(0, places, values).unflatten(0, is_word.shape)
    return squared_distances(padded) if kind == "distance" else padded


def squared_distances(points: Tensor) -> Tensor:
    """[..., N, K] to [..., N, N]."""
    products = points @ points.mT
    norms = products.diagonal(dim1=-2, dim2=-1)
    return norms[..., None] + norms[..., None, :] - 2 * products


def _distances_and_depths(parents: Sequence[int]) -> tuple[Tensor, Tensor]:
    """From the root down, each word is a step further than its head from those above it."""
    depths = np.array(node_depths(parents), np.int16)
    distances = np.zeros((len(parents), len(parents)), np.int16)
    # What this writes for a word that is not yet reached is written over when it is.
    for word in depths.argsort()[1:].tolist():
        distances[word] = distances[:, word] = distances[parents[word]] + 1
        distances[word, word] = 0
    return torch.from_numpy(distances), torch.from_numpy(depths)


def spanning_tree(distances: Floats, kept: Mask) -> list[tuple[int, int]]:
    """The minimum spanning tree over the kept words, by Prim's method.

    SciPy's would read a distance of 0, between words that share a vector, as no edge.
    """
    words = np.flatnonzero(kept)
    between = distances[np.ix_(words, words)].astype(float)
    nearest, source = np.full(len(words), np.inf), np.zeros(len(words), int)
    newest, edges = 0, []
    for _ in words[1:]:
        between[:, newest] = nearest[newest] = np.inf
        is_closer = between[newest] < nearest
        nearest[is_closer], source[is_closer] = between[newest, is_closer], newest
        newest = int(nearest.argmin())
        edges.append((int(words[source[newest]]), int(words[newest])))
    return edges


def uuas(
    distances: Sequence[Floats], parents: Sequence[Sequence[int]], kept: Sequence[Mask]
) -> Counts:
    """The share of gold edges between kept words that the spanning trees find, in any direction."""
    counts = []
    for own, heads, keep in zip(distances, parents, kept, strict=True):
        found = sum(
            heads[one] == other or heads[other] == one for one, other in spanning_tree(own, keep)
        )
        counts.append((found, sum(keep[w] and h >= 0 and keep[h] for w, h in enumerate(heads))))
    return Counts(*np.array(counts, dtype=float).T)


def root_accuracy(
    depths: Sequence[Floats], parents: Sequence[Sequence[int]], kept: Sequence[Mask]
) -> Counts:
    """Whether the shallowest kept word is the root."""
    counts = [
        (keep.any() and heads[int(np.where(keep, own, np.inf).argmin())] < 0, keep.any())
        for own, heads, keep in zip(depths, parents, kept, strict=True)
    ]
    return Counts(*np.array(counts, dtype=float).T)


def spearman(predicted: Sequence[Floats], gold: Sequence[Floats]) -> Counts:
    """By word for distances and by sentence for depths; averaged within each length, then over.

    A constant prediction has no correlation, and counts as 0.
    """
    lengths = np.array([len(own) for own in gold])
    earned, possible = np.zeros((2, len(gold)))
    for length in SPEARMAN_LENGTHS:
        if len(members := np.flatnonzero(lengths == length)):
            one, other = (
                rankdata(np.stack([side[i] for i in members.tolist()]), axis=-1) - (length + 1) / 2
                for side in (predicted, gold)
            )
            norms = np.sqrt((one**2).sum(-1) * (other**2).sum(-1)).clip(min=1e-12)
            correlations = ((one * other).sum(-1) / norms).reshape(len(members), -1).mean(1)
            earned[members], possible[members] = correlations / len(members), 1 / len(members)
    return Counts(earned, possible)


def chain_distances(count: int) -> Floats:
    """The baseline in which each word hangs from the one before."""
    places = np.arange(count, dtype=float)
    return np.abs(places[:, None] - places)


def word_depths(
    train: Sequence[str], depths: Floats, test: Sequence[Sequence[str]]
) -> list[Floats]:
    """The baseline in which a word has its mean depth in train, or all words' if it is new."""
    index = {word: place for place, word in enumerate(dict.fromkeys(train))}
    places = [index[word] for word in train]
    means = np.append(np.bincount(places, depths) / np.bincount(places), depths.mean())
    return [means[[index.get(word, -1) for word in words]] for words in test]
