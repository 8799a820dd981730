"""Regressing a number from features that come in chunks, and are never all in memory."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

# Each call goes through the examples again, as features (n, ...) and targets (n,).
Chunks = Callable[[], Iterable[tuple[Tensor, Tensor]]]
Network = TypeVar("Network", bound=nn.Module)

_PENALTIES = torch.logspace(-7, 2, 10, dtype=torch.float64)
_HIDDEN, _BATCH, _RATE, _DECAY = 64, 128, 1e-2, 0.1
_STEPS, _CHECKS = 1000, 10


@dataclass(frozen=True)
class Scaling:
    mean: Tensor
    spread: Tensor

    @classmethod
    def of(cls, chunks: Chunks) -> "Scaling":
        count = sum(len(y) for _, y in chunks())
        mean = torch.as_tensor(sum(x.sum(0, dtype=torch.float64) for x, _ in chunks())) / count
        squares = torch.as_tensor(sum((x - mean).square().sum(0) for x, _ in chunks()))
        spread = (squares / count).sqrt()
        # What barely varies is rounding, which must not be blown up.
        return cls(mean.float(), spread.clamp(min=1e-3 * float(spread.max()) or 1).float())

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread


@dataclass(frozen=True)
class LinearProbe:
    weights: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.bias


def scores(probe: Callable[[Tensor], Tensor], chunks: Chunks) -> dict[str, float]:
    pairs = [(probe(x), y) for x, y in chunks()]
    guesses, truth = (torch.cat(part).double() for part in zip(*pairs, strict=True))
    errors, variance = guesses - truth, float(truth.var(correction=0))
    explained = {"r2": 1 - float(errors.square().mean()) / variance} if variance else {}
    return {"mae": float(errors.abs().mean()), **explained}


def fit_linear(train: Chunks, val: Chunks) -> LinearProbe:
    """Ridge regression, with the penalty that does best on `val`."""
    scaling = Scaling.of(train)
    width, targets = len(scaling.mean), torch.cat([y for _, y in train()])
    gram, moments = torch.zeros(width, width).double(), torch.zeros(width).double()
    for features, y in train():
        x = scaling(features).double()
        gram += x.T @ x / len(targets)
        moments += x.T @ (y - targets.mean()).double() / len(targets)
    values, vectors = torch.linalg.eigh(gram)
    solutions = vectors @ ((vectors.T @ moments)[:, None] / (values[:, None] + _PENALTIES))
    weights = solutions.float() / scaling.spread[:, None]
    biases = targets.mean() - scaling.mean @ weights
    errors = sum((x @ weights + biases - y[:, None]).abs().sum(0) for x, y in val())
    best = torch.as_tensor(errors).argmin()
    return LinearProbe(weights[:, best], biases[best])


def fit_mlp(
    train: Chunks, val: Chunks, seed: int, steps: int | None = None
) -> Callable[[Tensor], Tensor]:
    """Two hidden layers, stopped where it does best on `val`."""
    scaling = Scaling.of(train)

    def network() -> nn.Module:
        first, second = nn.Linear(len(scaling.mean), _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        last = nn.Linear(_HIDDEN, 1)
        return nn.Sequential(first, nn.GELU(), second, nn.GELU(), last, nn.Flatten(0))

    trained = _trained(network, scaling, train, val, seed, steps or _STEPS)
    return lambda features: trained(scaling(features))


class _Mix(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.logits, self.head = nn.Parameter(torch.zeros(layers)), nn.Linear(width, 1)

    def forward(self, stacked: Tensor) -> Tensor:
        return self.head(self.logits.softmax(0) @ stacked).flatten()  # type: ignore[no-any-return]


def fit_mix(train: Chunks, val: Chunks, seed: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Each layer's share, learned under a linear head, and the mix of (n, layers, width)."""
    scaling = Scaling.of(train)
    trained = _trained(lambda: _Mix(*scaling.mean.shape), scaling, train, val, seed, _STEPS)
    shares = trained.logits.softmax(0)
    return shares, lambda stacked: shares @ scaling(stacked)


def _trained(
    make: Callable[[], Network], scaling: Scaling, train: Chunks, val: Chunks, seed: int, steps: int
) -> Network:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network, batches, kept = make(), _batches(train, scaling), []
        optimiser = torch.optim.AdamW(network.parameters(), _RATE, weight_decay=_DECAY, fused=True)
        for step, (x, y) in enumerate(itertools.islice(batches, steps), 1):
            optimiser.param_groups[0]["lr"] = _RATE * min(step / 30, 1 - step / steps)
            optimiser.zero_grad()
            nn.functional.smooth_l1_loss(network(x), y, beta=0.2).backward()
            optimiser.step()
            if step == 1 or step % (steps // _CHECKS) == 0:
                kept.append(copy.deepcopy(network).requires_grad_(False))
    return min(kept, key=lambda network: scores(lambda x: network(scaling(x)), val)["mae"])


def _batches(chunks: Chunks, scaling: Scaling) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        for features, targets in chunks():
            scaled = scaling(features)
            for rows in torch.randperm(len(targets)).tensor_split(max(1, len(targets) // _BATCH)):
                yield scaled[rows], targets[rows]
