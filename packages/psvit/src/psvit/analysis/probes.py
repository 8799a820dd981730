"""Linear and MLP probes, fitted to features that stay on disk and are read in chunks."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import torch
from torch import Tensor, nn

from psvit._common import files
from psvit._common.devices import seeded

# Each call goes through the examples again, as features (n, ...) and targets (n,).
Chunks = Callable[[], Iterable[tuple[Tensor, Tensor]]]
Probe = Callable[[Tensor], Tensor]
Network = TypeVar("Network", bound=nn.Module)

_PENALTIES = torch.logspace(-7, 2, 10, dtype=torch.float64)
_HIDDEN, _BATCH, _RATE, _DECAY = 64, 128, 1e-2, 0.1
_STEPS, _CHECKS, _CHUNK_ROWS = 1000, 10, 2048


@dataclass(frozen=True)
class LinearProbe:
    weights: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.bias


def fit_linear(train: Chunks, val: Chunks) -> LinearProbe:
    """Ridge regression, with the penalty that does best on `val`."""
    scaler = _Scaler(train)
    width, targets = len(scaler.mean), torch.cat([y for _, y in train()])
    gram, moments = torch.zeros(width, width).double(), torch.zeros(width).double()
    for features, y in train():
        x = scaler(features).double()
        gram += x.T @ x / len(targets)
        moments += x.T @ (y - targets.mean()).double() / len(targets)
    values, vectors = torch.linalg.eigh(gram)
    solutions = vectors @ ((vectors.T @ moments)[:, None] / (values[:, None] + _PENALTIES))
    weights = solutions.float() / scaler.std[:, None]
    biases = targets.mean() - scaler.mean @ weights
    errors = sum((x @ weights + biases - y[:, None]).abs().sum(0) for x, y in val())
    best = torch.as_tensor(errors).argmin()
    return LinearProbe(weights[:, best], biases[best])


def fit_mlp(train: Chunks, val: Chunks, seed: int, steps: int | None = None) -> Probe:
    """Two hidden layers, stopped where it does best on `val`."""
    scaler = _Scaler(train)

    def network() -> nn.Module:
        first, second = nn.Linear(len(scaler.mean), _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        last = nn.Linear(_HIDDEN, 1)
        return nn.Sequential(first, nn.GELU(), second, nn.GELU(), last, nn.Flatten(0))

    trained = _trained(network, scaler, train, val, seed, steps or _STEPS)
    return lambda features: trained(scaler(features))


def fit_mix(train: Chunks, val: Chunks, seed: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Each layer's share, learned under a linear head, and the mix of (n, layers, width)."""
    scaler = _Scaler(train)
    trained = _trained(lambda: _ScalarMix(*scaler.mean.shape), scaler, train, val, seed, _STEPS)
    shares = trained.logits.softmax(0)
    return shares, lambda stacked: shares @ scaler(stacked)


def scores(probe: Probe, chunks: Chunks) -> dict[str, float]:
    pairs = [(probe(x), y) for x, y in chunks()]
    guesses, truth = (torch.cat(part).double() for part in zip(*pairs, strict=True))
    errors, variance = guesses - truth, float(truth.var(correction=0))
    explained = {"r2": 1 - float(errors.square().mean()) / variance} if variance else {}
    return {"mae": float(errors.abs().mean()), **explained}


class _Scaler:
    def __init__(self, chunks: Chunks) -> None:
        count = sum(len(y) for _, y in chunks())
        mean = torch.as_tensor(sum(x.sum(0, dtype=torch.float64) for x, _ in chunks())) / count
        squares = torch.as_tensor(sum((x - mean).square().sum(0) for x, _ in chunks()))
        std = (squares / count).sqrt()
        # What barely varies is rounding, which must not be blown up.
        self.mean, self.std = mean.float(), std.clamp(min=1e-3 * float(std.max()) or 1).float()

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


class _ScalarMix(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.logits, self.head = nn.Parameter(torch.zeros(layers)), nn.Linear(width, 1)

    def forward(self, stacked: Tensor) -> Tensor:
        return self.head(self.logits.softmax(0) @ stacked).flatten()  # type: ignore[no-any-return]


def _trained(
    make: Callable[[], Network], scaler: _Scaler, train: Chunks, val: Chunks, seed: int, steps: int
) -> Network:
    with seeded(seed), torch.enable_grad():
        network, kept = make(), []
        optimiser = torch.optim.AdamW(network.parameters(), _RATE, weight_decay=_DECAY, fused=True)
        for step, (x, y) in enumerate(itertools.islice(_batches(train, scaler), steps), 1):
            optimiser.param_groups[0]["lr"] = _RATE * min(step / 30, 1 - step / steps)
            optimiser.zero_grad()
            nn.functional.smooth_l1_loss(network(x), y, beta=0.2).backward()
            optimiser.step()
            if step == 1 or step % (steps // _CHECKS) == 0:
                kept.append(copy.deepcopy(network).requires_grad_(False))
    return min(kept, key=lambda network: scores(lambda x: network(scaler(x)), val)["mae"])


def _batches(chunks: Chunks, scaler: _Scaler) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        for features, targets in chunks():
            scaled = scaler(features)
            for rows in torch.randperm(len(targets)).tensor_split(max(1, len(targets) // _BATCH)):
                yield scaled[rows], targets[rows]


class FeatureStore(ExitStack):
    """Named tables with a row for each clip. The files have no names, so a kill leaves none."""

    def __init__(self) -> None:
        super().__init__()
        self.tables: dict[str, tuple[IO[bytes], int]] = {}  # each with its width

    def append(self, rows: Mapping[str, Tensor]) -> None:
        with files.writing(Path(tempfile.gettempdir()), "Set TMPDIR to a folder that has space."):
            for name, values in rows.items():
                if name not in self.tables:
                    file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                    self.tables[name] = file, values.shape[1]
                left = memoryview(values.float().numpy().tobytes())
                while left:
                    left = left[self.tables[name][0].write(left) :]

    def chunks(self, names: str | Sequence[str], first: int, targets: Tensor) -> Chunks:
        """The rows from `first`, one for each target.

        Several tables are stacked on axis 1, with zeros after those that are narrower.
        """

        def read() -> Iterator[tuple[Tensor, Tensor]]:
            for index, part in enumerate(targets.split(_CHUNK_ROWS)):
                span = first + index * _CHUNK_ROWS, len(part)
                if isinstance(names, str):
                    yield self._rows(names, *span), part
                else:
                    columns = [self._rows(name, *span).T for name in names]
                    yield torch.nn.utils.rnn.pad_sequence(columns).permute(2, 1, 0), part

        return read

    def _rows(self, name: str, first: int, count: int) -> Tensor:
        file, width = self.tables[name]
        file.seek(4 * width * first)
        stored = bytearray(file.read(4 * width * count))
        return torch.frombuffer(stored, dtype=torch.float32).view(count, width)
