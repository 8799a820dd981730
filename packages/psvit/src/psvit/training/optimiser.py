"""Muon for the matrices, beside Adam for the rest.

torch's own Muon always works in bfloat16, which many CPUs emulate slowly, one matrix at a time.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from psvit.training.recipe import Recipe
from psvit.training.sharding import is_sharded, laid_out_like, whole

_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.9


def orthogonalised(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Newton-Schulz steps take the singular values of (N, rows, columns) to about 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype)


class Optimiser:
    """Its state is named by parameter, so that it resumes under any number of processes."""

    def __init__(self, model: nn.Module, recipe: Recipe, *, is_bf16: bool = False) -> None:
        self._dtype = torch.bfloat16 if is_bf16 else torch.float32
        self._weights, self._decay = dict(model.named_parameters()), recipe.weight_decay
        matrices = {
            name for name, w in self._weights.items() if w.ndim > 1 and name.endswith(".weight")
        }
        self._muon = sorted(matrices) if recipe.optimiser == "muon" else []
        self._momenta: dict[str, Tensor] = {}
        rest = {name: weight for name, weight in self._weights.items() if name not in self._muon}
        groups: list[dict[str, Any]] = [
            {"params": [w for n, w in rest.items() if n in matrices], "weight_decay": self._decay},
            {"params": [w for n, w in rest.items() if n not in matrices]},
        ]
        is_plain = recipe.optimiser == "adam"
        self._adam = torch.optim.Adam(
            [group for group in groups if group["params"]],
            betas=(0.9, 0.999 if is_plain else 0.99),
            decoupled_weight_decay=not is_plain,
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
                by_shape[weight.shape].append(
                    (weight, whole(weight.grad.lerp(momentum, _MOMENTUM)))
                )
        for shape, pairs in by_shape.items():
            stacked = torch.stack([update.flatten(1) for _, update in pairs])
            updates = orthogonalised(stacked, self._dtype)
            # This scale gives an update the size of Adam's, so that the two share a rate.
            scale = 0.2 * max(updates.shape[1:]) ** 0.5
            for (weight, _), update in zip(pairs, updates, strict=True):
                weight.mul_(1 - rate * self._decay)
                weight.add_(laid_out_like(update.reshape(shape), weight), alpha=-rate * scale)

    def state(self) -> dict[str, Tensor]:
        state = {f"momentum/{name}": whole(value) for name, value in self._momenta.items()}
        for name, weight in self._weights.items():
            for kind, value in self._adam.state.get(weight, {}).items():
                state[f"{kind}/{name}"] = whole(value)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._momenta.clear()
        self._adam.state.clear()
        for key, value in state.items():
            kind, _, name = key.partition("/")
            weight = self._weights[name]
            if kind == "momentum":
                self._momenta[name] = laid_out_like(value, weight)
            elif kind == "step":
                self._adam.state[weight][kind] = (
                    value if is_sharded(weight) else value.to(weight.device)
                )
            else:
                self._adam.state[weight][kind] = laid_out_like(value, weight)
