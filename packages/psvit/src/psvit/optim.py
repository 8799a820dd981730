"""The learning rate's schedule, and Muon for the matrices beside Adam for the rest.

torch's own Muon always works in bfloat16, which many CPUs emulate slowly, one matrix at a time.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from psvit.config import Recipe
from psvit.distributed import gathered, is_sharded, sharded_like

_QUINTIC, _ITERATIONS, _MOMENTUM = (3.4445, -4.775, 2.0315), 5, 0.9


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    # At a high rate, a long run spends most of its steps among its own noise.
    peak = recipe.learning_rate or min(1e-2, max(30 / steps, 1e-3))
    if recipe.schedule == "constant":
        return peak
    warm_up = min(max(30, steps // 100), max(1, steps // 5))
    return peak * min((step + 1) / warm_up, (steps - step) / steps)


class Optimiser:
    """Its state is named by parameter, so that it resumes under any number of processes."""

    def __init__(self, model: nn.Module, recipe: Recipe, *, is_bf16: bool = False) -> None:
        self._dtype = torch.bfloat16 if is_bf16 else torch.float32
        self._weights, self._decay = dict(model.named_parameters()), recipe.weight_decay
        matrices = {n for n, w in self._weights.items() if w.ndim > 1 and n.endswith(".weight")}
        self._muon = sorted(matrices) if recipe.optimiser == "muon" else []
        self._momenta: dict[str, Tensor] = {}
        rest = {name: weight for name, weight in self._weights.items() if name not in self._muon}
        groups: list[dict[str, Any]] = [
            {"params": [w for n, w in rest.items() if n in matrices], "weight_decay": self._decay},
            {"params": [w for n, w in rest.items() if n not in matrices]},
        ]
        self._adam = torch.optim.Adam(
            [group for group in groups if group["params"]],
            betas=(0.9, 0.999 if recipe.optimiser == "adam" else 0.99),
            decoupled_weight_decay=recipe.optimiser != "adam",
            fused=not any(map(is_sharded, rest.values())),
        )

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        by_shape = defaultdict(list)
        for name in self._muon:
            if (weight := self._weights[name]).grad is not None:
                if name not in self._momenta:
                    self._momenta[name] = torch.zeros_like(weight)
                momentum = self._momenta[name].lerp_(weight.grad, 1 - _MOMENTUM)
                nesterov = gathered(weight.grad.lerp(momentum, _MOMENTUM))
                by_shape[weight.shape].append((weight, nesterov.flatten(1)))
        for shape, pairs in by_shape.items():
            updates = _newton_schulz(torch.stack([update for _, update in pairs]), self._dtype)
            # This scale gives an update the size of Adam's, so that the two share a rate.
            scale = 0.2 * max(updates.shape[1:]) ** 0.5
            for (weight, _), update in zip(pairs, updates, strict=True):
                weight.mul_(1 - rate * self._decay)
                weight.add_(sharded_like(update.reshape(shape), weight), alpha=-rate * scale)

    def state(self) -> dict[str, Tensor]:
        state = {f"momentum/{name}": gathered(value) for name, value in self._momenta.items()}
        for name, weight in self._weights.items():
            for kind, value in self._adam.state.get(weight, {}).items():
                state[f"{kind}/{name}"] = gathered(value)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._momenta.clear()
        self._adam.state.clear()
        for key, value in state.items():
            kind, _, name = key.partition("/")
            weight = self._weights[name]
            if kind != "step" or not is_sharded(weight):  # a count is never sharded
                value = sharded_like(value, weight)
            if kind == "momentum":
                self._momenta[name] = value
            else:
                self._adam.state[weight][kind] = value


def _newton_schulz(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Take the singular values of (N, rows, columns) to about 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype)
