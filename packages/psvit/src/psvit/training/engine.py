"""One training step, the same on any number of processes."""

import contextlib
import copy
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit._common.devices import seeded
from psvit._common.errors import InputError
from psvit.model.layers import Layer
from psvit.model.network import PSViT
from psvit.training.objective import Objective
from psvit.training.optimiser import Optimiser
from psvit.training.processes import Processes
from psvit.training.recipe import Recipe
from psvit.training.sharding import laid_out_like, whole

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_LONGEST_GRADIENT = 1.0
# fp16 needs a scaled loss, and an overflow then means only that the scale is too high.
_FIRST_SCALE, _GROWTH_STEPS = 2.0**14, 1000


class Engine:
    """Trains a copy of `model`, which stays whole and plain for validation."""

    def __init__(self, model: PSViT, recipe: Recipe, processes: Processes) -> None:
        parts = processes.count * recipe.accumulation
        if recipe.batch_size % parts:
            raise InputError(
                f"A batch of {recipe.batch_size} does not divide among {processes.count} "
                f"processes and {recipe.accumulation} accumulation steps. "
                f"Use a multiple of {parts}."
            )
        self._recipe, self._processes = recipe, processes
        self._dtype = _precision(recipe, processes.device)
        self._scale = _FIRST_SCALE if self._dtype == torch.float16 else 1.0
        self._model = copy.deepcopy(model).to(processes.device).train()
        self._model.checkpointing = recipe.activation_checkpointing
        if recipe.compile:
            for layer in self._model.modules():
                if isinstance(layer, Layer):
                    layer.compile(dynamic=False)
        self._objective = Objective(self._model, recipe)
        self._runner: Any = processes.spread(self._model)
        self._optimiser = Optimiser(self._model, recipe, is_bf16=self._dtype == torch.bfloat16)

    def examples_of(self, step: int) -> range:
        """This process's share of a step's examples."""
        share = self._recipe.batch_size // self._processes.count
        first = step * self._recipe.batch_size + self._processes.rank * share
        return range(first, first + share)

    def step(self, batch: Mapping[str, Tensor], step: int, rate: float, *, self_fed: bool) -> float:
        """Returns the loss, or NaN, with nothing changed, where it or a gradient is not finite."""
        recipe, device = self._recipe, self._processes.device
        seeds = [_seed(recipe.seed, number) for number in self.examples_of(step)]
        size, total = len(seeds) // recipe.accumulation, torch.zeros((), device=device)
        if self_fed and device.type != "cpu" and size % 2 == 0:
            size //= 2  # its clips may be longer, and memory must not run out late in a run
        parts = len(seeds) // size
        self._model.zero_grad()
        for first in range(0, len(seeds), size):
            part = slice(first, first + size)
            waits = part.stop < len(seeds) and hasattr(self._runner, "no_sync")
            with (
                seeded(seeds[first] + 1, device),  # dropout's, to resume exactly
                self._runner.no_sync() if waits else contextlib.nullcontext(),
            ):
                given = {name: x[part].to(device, non_blocking=True) for name, x in batch.items()}
                # Weights cast without gradients, in self-feeding, must not be used again.
                with torch.autocast(
                    device.type, self._dtype, self._dtype is not None, cache_enabled=False
                ):
                    loss = self._objective(self._runner, given, seeds[part], self_fed=self_fed)
                (loss * (self._scale / parts)).backward()
            total += loss.detach() / parts
        mean = self._processes.mean(total)
        return mean if math.isfinite(mean) and self._update(step, rate) else math.nan

    def _update(self, step: int, rate: float) -> bool:
        gradients = [weight.grad for weight in self._model.parameters() if weight.grad is not None]
        length = float(whole(torch.nn.utils.get_total_norm(gradients, foreach=True))) / self._scale
        if not math.isfinite(length):
            self._scale /= 2
            return self._scale >= 1
        factor = _LONGEST_GRADIENT / (length + 1e-12)
        # Muon ignores a gradient's size, but its momentum would be ruled by the self-fed steps.
        factor = factor if self._recipe.optimiser == "muon" else min(1, factor)
        if (factor := factor / self._scale) != 1:
            for gradient in gradients:
                gradient.mul_(factor)
        self._optimiser.step(rate)
        if self._dtype == torch.float16 and (step + 1) % _GROWTH_STEPS == 0:
            self._scale *= 2
        return True

    def weights(self) -> dict[str, Tensor]:
        return {name: whole(value) for name, value in self._model.state_dict().items()}

    def state(self) -> dict[str, Tensor]:
        parts = {"model": self.weights(), "optimiser": self._optimiser.state()}
        state = {f"{part}/{name}": x for part, named in parts.items() for name, x in named.items()}
        return state | {"loss_scale": torch.tensor(self._scale)}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self._model.state_dict().items():
            value.copy_(laid_out_like(state[f"model/{name}"], value))
        named = {
            key.partition("/")[2]: x for key, x in state.items() if key.startswith("optimiser/")
        }
        self._optimiser.restore(named)
        self._scale = float(state["loss_scale"])


def _seed(seed: int, number: int) -> int:
    return int(np.random.SeedSequence([seed, number, 1]).generate_state(1)[0])


def _precision(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    if recipe.precision != "auto":
        return _DTYPES[recipe.precision]
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        return _DTYPES[launched]
    return torch.bfloat16 if _has_bf16(device) else None


def _has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(features.get("avx512_bf16"))
