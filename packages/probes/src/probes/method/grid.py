"""Many classifiers as one batched product. They share batches and nothing else.

Shapes: L layers, B rows, D width, C the classes of all targets side by side.
"""

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from probes.method.rows import Rows, moments, take
from probes.method.targets import UNSCORED, Target

Probe = Literal["linear", "mlp"]


@dataclass(frozen=True)
class Protocol:
    standardise: bool
    learning_rate: float
    batch_size: int
    epochs: int | None  # None: until the dev loss stops falling
    seeds: int


PROTOCOLS = {
    "default": Protocol(standardise=True, learning_rate=2e-3, batch_size=256, epochs=None, seeds=3),
    "thesis": Protocol(standardise=False, learning_rate=1e-4, batch_size=64, epochs=5, seeds=5),
}


class Inputs:
    """Batches [L, B, D], standardised by train's moments if asked."""

    def __init__(self, train: Sequence[Rows], standardise: bool, device: torch.device) -> None:
        self.device = device
        self.width = train[0].shape[1]
        self._moments = None
        if standardise:
            means, deviations = zip(*map(moments, train), strict=True)
            self._moments = [torch.stack(each)[:, None].to(device) for each in (means, deviations)]

    def __call__(self, layers: Sequence[Rows], index: Tensor) -> Tensor:
        batch = torch.stack([take(rows, index) for rows in layers]).to(self.device)
        if not self._moments:
            return batch
        return batch.float().sub_(self._moments[0]).div_(self._moments[1])


class Grid:
    """A probe for each layer and target. An MLP's hidden layer serves one target only."""

    def __init__(
        self,
        layers: Sequence[int],
        targets: Sequence[Target],
        width: int,
        *,
        probe: Probe,
        seed: int,
        from_zero: bool,
        device: torch.device,
    ) -> None:
        if probe == "mlp" and len(targets) > 1:
            raise ValueError("MLP probes of different targets cannot share a grid.")
        ends = list(itertools.accumulate((target.known for target in targets), initial=0))
        self.parts = [slice(*pair) for pair in itertools.pairwise(ends)]
        owners = [(place, [own]) for place, t in enumerate(targets) for own in range(t.known)]
        self._target_of_class, self._class_in_target = (
            torch.tensor(column, device=device) for column in zip(*owners, strict=True)
        )

        def initial(name: str, sizes: Mapping[str, int]) -> Tensor:
            # Drawn for each probe alone, so that its company does not change it.
            keys = [
                [(f"{seed} {n} {own} {name}", size) for own, size in sizes.items()] for n in layers
            ]
            return torch.stack([torch.cat([_uniform(*key, width) for key in row]) for row in keys])

        tables = [initial("out", {target.name: target.known for target in targets})]
        if probe == "mlp":
            tables.insert(0, initial("hidden", {targets[0].name: width}))
        elif from_zero:
            tables[0].zero_()
        self.weights = [table[..., :-1].contiguous().to(device) for table in tables]
        self.biases = [table[..., -1:].contiguous().to(device) for table in tables]

    def parameters(self) -> list[Tensor]:
        return self.weights + self.biases

    def activations(self, batch: Tensor) -> list[Tensor]:
        """From a batch [L, B, D]: the input [L, D, B], any hidden layer, and logits [L, C, B]."""
        values = [batch.mT]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            if len(values) > 1:
                values[-1].relu_()
            values.append(torch.baddbmm(bias.to(batch.dtype), weight.to(batch.dtype), values[-1]))
        return values

    def set_gradients(self, batch: Tensor, labels: Tensor) -> None:
        """Of each probe's mean cross-entropy. By hand: autograd costs more than these products."""
        *inputs, logits = self.activations(batch)
        logits = logits.float()
        errors = torch.cat([logits[:, part].softmax(1) for part in self.parts], 1)
        own = labels[self._target_of_class]  # [C, B]
        errors -= (own == self._class_in_target).float()
        errors *= (own != UNSCORED) / batch.shape[1]
        for depth in reversed(range(len(inputs))):
            self.biases[depth].grad = errors.sum(2, keepdim=True, dtype=torch.float32)
            errors = errors.to(batch.dtype)
            self.weights[depth].grad = torch.bmm(errors, inputs[depth].mT).float()
            if depth:
                errors = torch.bmm(self.weights[depth].to(batch.dtype).mT, errors)
                errors *= inputs[depth].sign()

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Summed over rows, in nats: [L, targets], from labels [targets, B]."""
        sums = [
            functional.cross_entropy(
                logits[:, part],
                own.expand(len(logits), -1),
                ignore_index=UNSCORED,
                reduction="none",
            ).sum(1)
            for part, own in zip(self.parts, labels, strict=True)
        ]
        return torch.stack(sums, 1)

    def predictions(self, logits: Tensor) -> Tensor:
        """[L, targets, B]."""
        return torch.stack([logits[:, part].max(1).indices for part in self.parts], 1)

    def adopt(self, other: "Grid", chosen: Tensor) -> None:
        """Copy those of the other's probes that `chosen` [L, targets] marks."""
        for layer, target in chosen.nonzero().tolist():
            part = self.parts[target] if len(self.weights) == 1 else slice(None)
            for mine, theirs in zip(self.parameters(), other.parameters(), strict=True):
                mine[layer, part] = theirs[layer, part]


def _uniform(key: str, outputs: int, width: int) -> Tensor:
    """As nn.Linear starts. The last column is the bias."""
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return (torch.rand(outputs, width + 1, generator=generator) * 2 - 1) / math.sqrt(width)
