"""The loss of a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from psvit.data.framing import as_floats
from psvit.model.network import PSViT
from psvit.training import noise
from psvit.training.losses import chosen_loss, frame_losses, powered
from psvit.training.recipe import Recipe

# Before a model has seen this many frames it cannot know a velocity, let alone its change.
_LEAST_TRUE_FRAMES = 3


@dataclass(frozen=True)
class Objective:
    model: PSViT
    recipe: Recipe

    @property
    def spread(self) -> Tensor | None:
        """Of each channel of fields; None for pixels."""
        return self.model.std if self.model.config.output == "linear" else None

    def __call__(
        self,
        forward: Callable[..., Tensor],
        batch: Mapping[str, Tensor],
        seeds: Sequence[int],
        *,
        self_fed: bool,
    ) -> Tensor:
        """The mean over examples, each of which is the mean over its masked frames.

        `forward` is the model within its wrapper for several processes.
        """
        frames, mask = batch["frames"], batch["loss_mask"][:, 1:]
        first = int(mask.any(dim=0).int().argmax())  # no earlier prediction counts
        inputs, mask = as_floats(batch.get("shown", frames)[:, :-1]), mask[:, first:]
        inputs = self._own(inputs, mask, first) if self_fed else self._noisy(inputs, seeds)
        loss = chosen_loss(self.recipe.loss, self.model.config.output)
        predicted = forward(inputs, logits=True, start=first)
        losses = frame_losses(loss, predicted, as_floats(frames[:, first + 1 :]), self.spread)
        losses = powered(losses, self.recipe.loss_power)
        return ((losses * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1e-9)).mean()

    def _own(self, inputs: Tensor, mask: Tensor, first: int) -> Tensor:
        """True frames for half a context, and up to every first target; then a free rollout."""
        prompt = first + 1 + int((mask > 0).int().argmax(dim=1).max())
        given = inputs[:, : max(_LEAST_TRUE_FRAMES, self.model.config.context // 2, prompt)]
        rolled = self.model.rollout(given, inputs.shape[1] - given.shape[1])
        return torch.cat([given, rolled], dim=1)

    def _noisy(self, inputs: Tensor, seeds: Sequence[int]) -> Tensor:
        kind, share = self.recipe.noise, self.recipe.noise_share
        if kind == "patches":
            spread = 1.0 if self.spread is None else self.spread
            return noise.patched(inputs, seeds, share, self.model.config.patch_size, spread)
        if kind == "none":
            return inputs
        if self.spread is None:
            return noise.worn(inputs, seeds, share)
        return noise.jittered(inputs, seeds, share, self.spread)
