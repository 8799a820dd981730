"""Training a grid of classifiers."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from probes.corpus import Splits
from probes.method.grid import Grid, Inputs, Probe, Protocol
from probes.method.rows import Rows
from probes.method.targets import UNSCORED, Target

# A round is an epoch. On small data, round n has n times these steps instead: early rounds are
# short enough to stop before overfitting, and late ones long enough to show a slow gain.
ROUND_STEPS = 25
MAX_ROUNDS = 30
PATIENCE = 2
TOLERANCE = 2e-3  # nats of dev loss that count as a gain
_AVERAGE_EVERY = 4
_MLP_RATE = 0.5  # of the linear probe's learning rate, when training to convergence


@dataclass(frozen=True)
class Fit:
    """One trained probe."""

    dev: Tensor  # predicted classes
    test: Tensor
    test_loss: float  # summed, in nats, over the labels that train has
    steps: int
    converged: bool


class Trainer:
    """Probes for every given layer and target, trained in one pass over the rows."""

    def __init__(
        self,
        layers: Mapping[int, Splits[Rows]],
        protocol: Protocol,
        probe: Probe,
        device: torch.device,
        *,
        bfloat16: bool = False,
    ) -> None:
        self.numbers = list(layers)
        self.rows: Splits[Sequence[Rows]] = Splits(*zip(*layers.values(), strict=True))
        self.protocol, self.probe, self.device = protocol, probe, device
        self.inputs = Inputs(self.rows.train, protocol.standardise, device)
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32  # of products, not of weights

    def fit(self, targets: Sequence[Target], seed: int) -> dict[tuple[int, str], Fit]:
        """By layer and target's name."""
        epochs, size = self.protocol.epochs, self.protocol.batch_size
        labels = Splits(*(_learnable(targets, split).to(self.device) for split in range(3)))
        grid = Grid(
            self.numbers,
            targets,
            self.inputs.width,
            probe=self.probe,
            seed=seed,
            from_zero=not epochs,
            device=self.device,
        )
        count = labels.train.shape[1]
        batches = _shuffled(count, size, seed)
        epoch = -(-count // size)
        if epochs:
            optimiser = torch.optim.Adam(grid.parameters(), self.protocol.learning_rate, fused=True)
            for index in itertools.islice(batches, epochs * epoch):
                self._step(grid, optimiser, labels.train, index)
            steps = torch.full((len(self.numbers), len(targets)), epochs * epoch)
            converged = torch.ones_like(steps, dtype=torch.bool)
        else:
            grid, steps, converged = self._converge(grid, labels, batches, epoch)
        _, dev = self._evaluate(grid, self.rows.dev, labels.dev)
        losses, test = self._evaluate(grid, self.rows.test, labels.test)
        return {
            (layer, target.name): Fit(
                dev[i, j], test[i, j], float(losses[i, j]), int(steps[i, j]), bool(converged[i, j])
            )
            for i, layer in enumerate(self.numbers)
            for j, target in enumerate(targets)
        }

    def _converge(
        self, grid: Grid, labels: Splits[Tensor], batches: Iterator[Tensor], epoch: int
    ) -> tuple[Grid, Tensor, Tensor]:
        """Keep, for each probe, the round whose averaged weights had the lowest dev loss.

        Averaging removes Adam's noise without a schedule that depends on any one probe.
        """
        rate = self.protocol.learning_rate * (_MLP_RATE if self.probe == "mlp" else 1)
        # The penalty of scikit-learn's LogisticRegression(C=1), so that an optimum exists.
        penalised: dict[str, Any] = {
            "params": grid.weights,
            "weight_decay": 1 / labels.train.shape[1],
        }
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
        self, grid: Grid, optimiser: torch.optim.Optimizer, labels: Tensor, index: Tensor
    ) -> None:
        batch = self.inputs(self.rows.train, index).to(self._dtype)
        grid.set_gradients(batch, labels.index_select(1, index.to(self.device)))
        optimiser.step()

    def _evaluate(self, grid: Grid, rows: Sequence[Rows], labels: Tensor) -> tuple[Tensor, Tensor]:
        losses, predictions = [], []
        for index in torch.arange(labels.shape[1]).split(self.protocol.batch_size):
            logits = grid.activations(self.inputs(rows, index).to(self._dtype))[-1].float()
            losses.append(grid.losses(logits, labels[:, index]))
            predictions.append(grid.predictions(logits).int())
        return torch.stack(losses).sum(0).cpu(), torch.cat(predictions, -1).cpu()


def _learnable(targets: Sequence[Target], split: int) -> Tensor:
    """[targets, rows], without the labels that train lacks."""
    return torch.stack(
        [t.labels[split].where(t.labels[split] < t.known, UNSCORED) for t in targets]
    )


def _shuffled(count: int, size: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(-(-count // size))
