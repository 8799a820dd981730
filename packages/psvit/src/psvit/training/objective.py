"""The loss of a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from psvit.data.framing import as_floats
from psvit.model.config import PSViTConfig
from psvit.training import noise
from psvit.training.losses import chosen_loss, frame_losses
from psvit.training.recipe import Recipe

# Before a model has seen this many frames it cannot know a velocity, let alone its change.
_TRUE_FRAMES = 3


@dataclass(frozen=True)
class Objective:
    config: PSViTConfig
    recipe: Recipe
    spread: Tensor | None  # of each channel of fields; None for pixels

    def __call__(
        self,
        model: Callable[..., Tensor],
        batch: Mapping[str, Tensor],
        seeds: Sequence[int],
        *,
        self_fed: bool,
    ) -> Tensor:
        """The mean over examples, each of which is the mean over its masked frames."""
        frames = as_floats(batch["frames"])
        inputs = (
            self._own(model, frames[:, :-1]) if self_fed else self._noisy(frames[:, :-1], seeds)
        )
        loss = chosen_loss(self.recipe.loss, self.config.output)
        losses = frame_losses(loss, model(inputs, logits=True), frames[:, 1:], self.spread)
        mask = batch["loss_mask"][:, 1:]
        return ((losses * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1e-9)).mean()

    @torch.no_grad()
    def _own(self, model: Callable[..., Tensor], inputs: Tensor) -> Tensor:
        predicted = model(inputs)[:, _TRUE_FRAMES - 1 : -1]
        return torch.cat([inputs[:, :_TRUE_FRAMES], predicted.to(inputs.dtype)], dim=1)

    def _noisy(self, inputs: Tensor, seeds: Sequence[int]) -> Tensor:
        kind, share = self.recipe.noise, self.recipe.noise_share
        if kind == "patches":
            spread = 1.0 if self.spread is None else self.spread
            return noise.patched(inputs, seeds, share, self.config.patch_size, spread)
        if kind == "none":
            return inputs
        if self.spread is None:
            return noise.worn(inputs, seeds, share)
        return noise.jittered(inputs, seeds, share, self.spread)
