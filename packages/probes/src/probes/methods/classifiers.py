"""Linear and MLP probes. Many are trained as one batched product, and share only their batches.

Shapes: L layers, B rows, D width, C the classes of all targets side by side.
"""

import copy
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from probes.corpus import Splits
from probes.methods.labels import Target
from probes.methods.readouts import Readout
from probes.methods.rows import Rows, moments, product_dtype, take
from probes.metrics import UNSCORED

# A round is an epoch. On small data, round n has n times these steps instead: early rounds are
# short enough to stop before overfitting, and late ones long enough to show a slow gain.
ROUND_STEPS = 25
MAX_ROUNDS = 30
PATIENCE = 2
TOLERANCE = 2e-3  # nats of dev loss that count as a gain
_AVERAGE_EVERY = 4
_MLP_RATE = 0.5  # of the linear probe's learning rate, when training to convergence
Network = Literal["linear", "mlp"]
ProtocolName = Literal["default", "thesis"]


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


@dataclass(frozen=True)
class Fit:
    """One trained probe."""

    dev: Tensor  # predicted classes
    test: Tensor
    test_loss: float  # summed, in nats, over the labels that train has
    steps: int
    converged: bool


class ProbeGrid:
    """A probe for each layer and target. An MLP's hidden layer serves one target only."""

    def __init__(
        self,
        layers: Sequence[int],
        targets: Sequence[Target],
        width: int,
        probe: Network,
        seed: int,
        device: torch.device,
        *,
        from_zero: bool,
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
        loss = functools.partial(functional.cross_entropy, ignore_index=UNSCORED, reduction="none")
        pairs = zip(self.parts, labels, strict=True)
        sums = [loss(logits[:, part], own.expand(len(logits), -1)).sum(1) for part, own in pairs]
        return torch.stack(sums, 1)

    def predictions(self, logits: Tensor) -> Tensor:
        """[L, targets, B]."""
        return torch.stack([logits[:, part].max(1).indices for part in self.parts], 1)

    def adopt(self, other: "ProbeGrid", chosen: Tensor) -> None:
        """Copy those of the other's probes that `chosen` [L, targets] marks."""
        for layer, target in chosen.nonzero().tolist():
            part = self.parts[target] if len(self.weights) == 1 else slice(None)
            for mine, theirs in zip(self.parameters(), other.parameters(), strict=True):
                mine[layer, part] = theirs[layer, part]


class ProbeTrainer:
    """Probes for every given layer and target, trained in one pass over the rows."""

    def __init__(
        self,
        layers: Mapping[int, Splits[Rows]],
        protocol: Protocol,
        probe: Network,
        device: torch.device,
    ) -> None:
        self.numbers = list(layers)
        self.rows: Splits[Sequence[Rows]] = Splits(*zip(*layers.values(), strict=True))
        self.protocol, self.probe, self.device = protocol, probe, device
        self.inputs = _Batches(self.rows.train, protocol.standardise, device)
        self._dtype = product_dtype(self.rows.train[0])

    def fit(self, targets: Sequence[Target], seed: int) -> dict[tuple[int, str], Fit]:
        """By layer and target's name."""
        labels = Splits(*(_learnable(targets, split).to(self.device) for split in range(3)))
        grid, steps, converged = self._train(targets, labels, seed)
        _, dev = self._evaluate(grid, self.rows.dev, labels.dev)
        losses, test = self._evaluate(grid, self.rows.test, labels.test)
        return {
            (layer, target.name): Fit(
                dev[i, j], test[i, j], float(losses[i, j]), int(steps[i, j]), bool(converged[i, j])
            )
            for i, layer in enumerate(self.numbers)
            for j, target in enumerate(targets)
        }

    def readout(self, target: Target, seed: int) -> tuple[Readout, int]:
        """The first layer's probe itself, and its steps. The protocol must standardise."""
        labels = Splits(*(_learnable([target], split).to(self.device) for split in range(3)))
        grid, steps, _ = self._train([target], labels, seed)
        mean, deviation = (own[0, 0] for own in self.inputs.moments)
        weights, biases = (own[0] for own in grid.weights), (own[0, :, 0] for own in grid.biases)
        return Readout(mean, deviation, tuple(weights), tuple(biases)), int(steps[0, 0])

    def _train(
        self, targets: Sequence[Target], labels: Splits[Tensor], seed: int
    ) -> tuple[ProbeGrid, Tensor, Tensor]:
        """With each probe's steps, and whether it converged."""
        epochs, size = self.protocol.epochs, self.protocol.batch_size
        shape = self.numbers, targets, self.inputs.width
        grid = ProbeGrid(*shape, self.probe, seed, self.device, from_zero=not epochs)
        count = labels.train.shape[1]
        batches = shuffled(count, size, seed)
        epoch = -(-count // size)
        if epochs:
            optimiser = torch.optim.Adam(grid.parameters(), self.protocol.learning_rate, fused=True)
            for index in itertools.islice(batches, epochs * epoch):
                self._step(grid, optimiser, labels.train, index)
            steps = torch.full((len(self.numbers), len(targets)), epochs * epoch)
            converged = torch.ones_like(steps, dtype=torch.bool)
        else:
            grid, steps, converged = self._converge(grid, labels, batches, epoch)
        return grid, steps, converged

    def _converge(
        self, grid: ProbeGrid, labels: Splits[Tensor], batches: Iterator[Tensor], epoch: int
    ) -> tuple[ProbeGrid, Tensor, Tensor]:
        """Keep, for each probe, the round whose averaged weights had the lowest dev loss.

        Averaging removes Adam's noise without a schedule that depends on any one probe.
        """
        rate = self.protocol.learning_rate * (_MLP_RATE if self.probe == "mlp" else 1)
        # The penalty of scikit-learn's LogisticRegression(C=1), so that an optimum exists.
        decay = 1 / labels.train.shape[1]
        penalised: dict[str, Any] = {"params": grid.weights, "weight_decay": decay}
        optimiser = torch.optim.Adam([penalised, {"params": grid.biases}], rate, fused=True)
        average, best = copy.deepcopy(grid), copy.deepcopy(grid)
        scored = (labels.dev != UNSCORED).sum(1).clamp(min=1).cpu()
        lowest = torch.full((len(self.numbers), len(grid.parts)), torch.inf)
        misses, steps = torch.zeros(2, *lowest.shape, dtype=torch.long)
        for number in range(1, MAX_ROUNDS + 1):
            round_steps = max(epoch, number * ROUND_STEPS)
            for step, index in enumerate(itertools.islice(batches, round_steps)):
                self._step(grid, optimiser, labels.train, index)
                if step % _AVERAGE_EVERY == 0:
                    for mean, now in zip(average.parameters(), grid.parameters(), strict=True):
                        mean.lerp_(now, 1 / (step // _AVERAGE_EVERY + 1))
            loss = self._evaluate(average, self.rows.dev, labels.dev)[0] / scored
            is_running = misses < PATIENCE
            best.adopt(average, is_running & (loss < lowest))
            misses = torch.where(is_running & (loss < lowest - TOLERANCE), 0, misses + 1)
            lowest = lowest.minimum(loss)
            steps += is_running * round_steps
            if (misses >= PATIENCE).all():
                break
        return best, steps, misses >= PATIENCE

    def _step(
        self, grid: ProbeGrid, optimiser: torch.optim.Optimizer, labels: Tensor, index: Tensor
    ) -> None:
        batch = self.inputs(self.rows.train, index).to(self._dtype)
        grid.set_gradients(batch, labels.index_select(1, index.to(self.device)))
        optimiser.step()

    def _evaluate(
        self, grid: ProbeGrid, rows: Sequence[Rows], labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, predictions = [], []
        for index in torch.arange(labels.shape[1]).split(self.protocol.batch_size):
            logits = grid.activations(self.inputs(rows, index).to(self._dtype))[-1].float()
            losses.append(grid.losses(logits, labels[:, index]))
            predictions.append(grid.predictions(logits).int())
        return torch.stack(losses).sum(0).cpu(), torch.cat(predictions, -1).cpu()


class _Batches:
    """Batches [L, B, D], standardised by train's moments if asked."""

    def __init__(self, train: Sequence[Rows], standardise: bool, device: torch.device) -> None:
        self.device = device
        self.width = train[0].shape[1]
        self.moments: list[Tensor] = []
        if standardise:
            means, deviations = zip(*map(moments, train), strict=True)
            self.moments = [torch.stack(each)[:, None].to(device) for each in (means, deviations)]

    def __call__(self, layers: Sequence[Rows], index: Tensor) -> Tensor:
        batch = torch.stack([take(rows, index) for rows in layers]).to(self.device)
        if not self.moments:
            return batch
        return batch.float().sub_(self.moments[0]).div_(self.moments[1])


def _learnable(targets: Sequence[Target], split: int) -> Tensor:
    """[targets, rows], without the labels that train lacks."""
    return torch.stack(
        [t.labels[split].where(t.labels[split] < t.known, UNSCORED) for t in targets]
    )


def shuffled(count: int, size: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(-(-count // size))


def _uniform(key: str, outputs: int, width: int) -> Tensor:
    """As nn.Linear starts. The last column is the bias."""
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return (torch.rand(outputs, width + 1, generator=generator) * 2 - 1) / math.sqrt(width)
