"""Attention pooling: a learned query weighs the tokens, and a linear probe reads their mean."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from probes.methods.classifiers import shuffled
from probes.methods.readouts import Readout
from probes.methods.rows import Rows, moments, take

ROUND_STEPS = 20
MAX_ROUNDS = 50
PATIENCE = 5
BATCH = 64
RATE = 0.05  # over the square root of the width, so that a step moves a logit alike in any model
DECAY = 0.03
_PART_TOKENS = 2**14  # at a time, with padding


@dataclass(frozen=True)
class TokenRows:
    """Each text's tokens, end to end. As `Rows`, it gives each text's mean."""

    tokens: Rows  # [all tokens, width]
    sizes: Tensor  # [texts]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.sizes), self.tokens.shape[1]

    def __getitem__(self, index: Tensor, /) -> Tensor:
        return torch.stack([self._text(row).float().mean(0) for row in index.tolist()])

    def padded(self, index: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """[texts, tokens, width] and which of those are tokens, for a few texts at a time."""
        for part in index.split(max(1, _PART_TOKENS // int(self.sizes[index].max()))):
            states = pad_sequence([self._text(row) for row in part.tolist()], batch_first=True)
            is_token = torch.arange(states.shape[1]) < self.sizes[part, None]
            yield states.to(device), is_token.to(device)

    def outputs(self, readout: Readout, index: Tensor) -> Tensor:
        return torch.cat([readout.pool(*part) for part in self.padded(index, readout.mean.device)])

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *self.sizes.cumsum(0).tolist()]

    def _text(self, row: int) -> Tensor:
        return take(self.tokens, torch.arange(self._starts[row], self._starts[row + 1]))


def attention_rounds(
    rows: TokenRows, labels: Tensor, classes: int, seed: int, device: torch.device
) -> Iterator[tuple[Readout, int]]:
    """The probe after each round of training, with its steps. It starts as a plain mean."""
    mean, deviation = (own.to(device) for own in moments(rows.tokens))
    query, weight = mean.new_zeros(len(mean)), mean.new_zeros(classes, len(mean))
    bias = (labels.bincount() / len(labels)).log().to(device)
    readout = Readout(mean, deviation, (weight,), (bias,), query)
    penalised: dict[str, Any] = {
        "params": [query.requires_grad_(), weight.requires_grad_()],
        "weight_decay": DECAY,
    }
    groups: list[dict[str, Any]] = [penalised, {"params": [bias.requires_grad_()]}]
    optimiser = torch.optim.Adam(groups, RATE / len(mean) ** 0.5)
    batches = shuffled(len(labels), BATCH, seed)
    steps = max(ROUND_STEPS, len(labels) // BATCH // 4)
    for number in range(1, MAX_ROUNDS + 1):
        for index in itertools.islice(batches, steps):
            with torch.enable_grad():
                outputs = rows.outputs(readout, index)
                loss = torch.nn.functional.cross_entropy(outputs, labels[index].to(device))
            torch.autograd.backward(loss)
            optimiser.step()
            optimiser.zero_grad()
        copies = {name: own.detach().clone() for name, own in readout.tensors().items()}
        yield Readout.of(copies), number * steps
