"""Fine-tuning a sentence classifier, a step at a time. Any step can be the first of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from probes._common.devices import seeded

_POOL = 20  # batches that are sorted by length together, to pad less
_WARM_UP = 0.1


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int


class Tuner:
    """AdamW with a linear rise and fall, on float32 weights."""

    def __init__(
        self,
        model: Any,
        train: Sequence[Tensor],
        labels: Tensor,
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        self.model, self._train, self._labels = model, train, labels
        self._recipe, self._dtype = recipe, dtype
        self._plan = [batch for epoch in range(recipe.epochs) for batch in self._batches(epoch)]
        self.steps = len(self._plan)
        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        others = [weight for weight in model.parameters() if weight.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": others, "weight_decay": 0.0},
        ]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)

    def _batches(self, epoch: int) -> list[list[int]]:
        random, size = np.random.default_rng([self._recipe.seed, epoch]), self._recipe.batch_size
        order, batches = random.permutation(len(self._train)).tolist(), []
        for start in range(0, len(order), size * _POOL):
            pool = sorted(order[start : start + size * _POOL], key=lambda i: len(self._train[i]))
            batches += [pool[first : first + size] for first in range(0, len(pool), size)]
        return [batches[index] for index in random.permutation(len(batches))]

    def step(self, number: int) -> float:
        """Take step `number`, counting from 0, and return its loss."""
        rise = max(1, round(_WARM_UP * self.steps))
        share = min((number + 1) / rise, (self.steps - number) / max(1, self.steps - rise))
        for group in self._optimiser.param_groups:
            group["lr"] = self._recipe.learning_rate * share
        members = self._plan[number]
        self.model.train()
        seed = self._recipe.seed * 1_000_003 + number  # dropout's, to resume exactly
        with seeded(seed, self.model.device):
            logits = self._logits([self._train[index] for index in members])
            loss = torch.nn.functional.cross_entropy(
                logits, self._labels[members].to(logits.device)
            )
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss.item()

    @torch.no_grad()
    def predict(self, sentences: Sequence[Tensor]) -> Tensor:
        self.model.eval()
        order = torch.tensor([len(ids) for ids in sentences]).argsort(stable=True)
        parts = order.split(self._recipe.batch_size)
        logits = [self._logits([sentences[index] for index in part]) for part in parts]
        return torch.cat(logits).argmax(1).cpu()[order.argsort()]

    def _logits(self, batch: list[Tensor]) -> Tensor:
        config, device = self.model.config, self.model.device
        side = "left" if config.model_type == "xlnet" else "right"  # XLNet reads its last position
        ids = pad_sequence(batch, True, config.get_text_config().pad_token_id, side)
        mask = pad_sequence([torch.ones_like(own) for own in batch], True, 0, side)
        with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
            logits: Tensor = self.model(
                input_ids=ids.to(device), attention_mask=mask.to(device)
            ).logits
        return logits.float()

    def weights(self) -> dict[str, Tensor]:
        return {f"weights/{name}": weight.data for name, weight in self.model.named_parameters()}

    def state(self) -> dict[str, Tensor]:
        moments = self._optimiser.state_dict()["state"]
        flat = {
            f"adam/{i}/{key}": value for i, own in moments.items() for key, value in own.items()
        }
        return self.weights() | flat

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """From `state()`, or from `weights()` alone."""
        for name, weight in self.weights().items():
            weight.copy_(state[name])
        moments: dict[int, dict[str, Tensor]] = {}
        for name in (name for name in state if name.startswith("adam/")):
            _, index, key = name.split("/")
            moments.setdefault(int(index), {})[key] = state[name].clone()
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
