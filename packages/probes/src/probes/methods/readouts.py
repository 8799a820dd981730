"""A trained probe's weights, whatever its kind, and their calibration."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.special
import torch
from torch import Tensor

from probes.metrics import Floats, Ints


@dataclass(frozen=True)
class Readout:
    """Standardises a vector, and gives a logit for each class, or one number."""

    mean: Tensor  # [width]
    deviation: Tensor
    weights: tuple[Tensor, ...]  # [outputs, inputs]: any hidden layer's, and then the last
    biases: tuple[Tensor, ...]
    query: Tensor | None = None  # [width], for attention pooling

    def __call__(self, vectors: Tensor) -> Tensor:
        values = self._standardised(vectors)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.nn.functional.linear(values.relu() if depth else values, weight, bias)
        return values

    def pool(self, states: Tensor, pooled: Tensor) -> Tensor:
        """The outputs for [rows, tokens, width], of which `pooled` [rows, tokens] count."""
        states = states.to(self.mean.device, torch.float32).where(pooled[..., None], 0)
        return self((self.attention(states, pooled)[:, None] @ states)[:, 0])

    def attention(self, states: Tensor, pooled: Tensor) -> Tensor:
        """Each token's share of its row. Without a query the shares are equal."""
        if self.query is None:
            return pooled / pooled.sum(1, keepdim=True)
        return (self._standardised(states) @ self.query).where(pooled, -torch.inf).softmax(1)

    def rescaled(self, scale: float, shift: Floats) -> "Readout":
        """With `scale * outputs + shift` for its outputs."""
        weights = (*self.weights[:-1], self.weights[-1] * scale)
        last = self.biases[-1] * scale + self.mean.new_tensor(shift.tolist())
        return dataclasses.replace(self, weights=weights, biases=(*self.biases[:-1], last))

    def to(self, device: torch.device | str) -> "Readout":
        return self.of({name: own.detach().to(device) for name, own in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        found = {"mean": self.mean, "deviation": self.deviation}
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            found |= {f"weight.{depth}": weight, f"bias.{depth}": bias}
        return found if self.query is None else found | {"query": self.query}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Readout":
        depths = range(1 + ("weight.1" in tensors))
        weights, biases = (tuple(tensors[f"{k}.{n}"] for n in depths) for k in ("weight", "bias"))
        return cls(tensors["mean"], tensors["deviation"], weights, biases, tensors.get("query"))

    def _standardised(self, vectors: Tensor) -> Tensor:
        return (vectors.to(self.mean.device, torch.float32) - self.mean) / self.deviation


def calibration(logits: Floats, labels: Ints, prior: Floats) -> tuple[float, Floats, float]:
    """The scale and shift that suit dev's logits best (Platt 1999), and the loss that is left.

    Platt's soft labels keep the scale finite where dev is separable. A unit penalty on the shift
    keeps a class that dev hardly has near its share of train, which `prior` gives the log of.
    """
    is_known = labels < logits.shape[1]
    evidence, labels = logits[is_known] - prior, labels[is_known]
    evidence -= evidence.mean(1, keepdims=True)
    size = max(float(evidence.std()), 1e-6)
    doubt = 1 / (np.bincount(labels)[labels, None] + 2)
    is_own = labels[:, None] == np.arange(len(prior))
    wanted = np.where(is_own, 1 - doubt, doubt / (len(prior) - 1))

    def loss(values: Floats) -> tuple[float, Floats]:
        shift = values[1:]
        logs = scipy.special.log_softmax(values[0] * evidence / size + prior + shift, axis=1)
        errors = np.exp(logs) - wanted
        slopes = np.append((errors * evidence).sum() / size, errors.sum(0) + shift)
        return shift @ shift / 2 - (wanted * logs).sum(), slopes

    start = np.append(1.0, np.zeros(len(prior)))
    bounds = [(1e-3, None)] + [(None, None)] * len(prior)  # so that no ranking is reversed
    found = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds)
    scale = float(found.x[0] / size)
    return scale, found.x[1:] + prior * (1 - scale), float(found.fun / len(labels))
