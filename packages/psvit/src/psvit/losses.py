"""The training objective: input noise or scheduled sampling, and then a loss for each frame."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit._common.errors import InputError
from psvit.config import Loss, PSViTConfig, Recipe
from psvit.data.clips import as_floats
from psvit.data.loader import last_targets
from psvit.metrics import mean_over_frame, ms_ssim, ssim
from psvit.model import PSViT
from psvit.parts.scheme import Scheme

# Before a model has seen this many frames it cannot know a velocity, let alone its change.
_LEAST_TRUE_FRAMES = 3
# Below this a frame is as good as exact, and a power's gradient must stop growing.
_EXACT = 1e-5
_MOST_DIMMING, _MOST_GRAIN, _MOST_PATCH_NOISE, _MOST_FIELD_NOISE = 0.4, 0.05, 0.1, 0.02
_MOST_STENCIL_NOISE = 0.2  # of the changes' spread. Without it, a stencil's rollouts blow up
_NOISE_CAP = 0.04  # of a field's own spread. A scheme that learns to remove more damps waves
_BACKGROUND_STRIDE = 3


def batch_loss(
    model: PSViT,
    forward: Callable[..., Tensor],
    recipe: Recipe,
    batch: Mapping[str, Tensor],
    seeds: Sequence[int],
    scheduled_sampling: bool,
) -> Tensor:
    """The mean over examples of the mean over their target frames. `forward` may wrap `model`."""
    config, options = model.config, {}
    if isinstance(model.stencil, Scheme) and not scheduled_sampling:
        length, count = config.reach + 1, batch["loss_mask"].shape[1]
        # With fewer frames there is nothing to fit, and a prompt must stay with its targets.
        if length > _LEAST_TRUE_FRAMES and count >= 2 * length and batch["loss_mask"][:, 2].all():
            batch, options = _pairs(batch, seeds, config), {"paired": True}
            seeds = [2 * seed + part for seed in seeds for part in range(2)]
    frames, mask = batch["frames"], batch["loss_mask"][:, 1:]
    first = int(mask.any(dim=0).int().argmax())  # no earlier prediction counts
    inputs, mask = as_floats(batch.get("shown", frames)[:, :-1]), mask[:, first:]
    std = model.std if config.output == "linear" else None
    if std is not None and config.stencil_filters and model.stencil:
        std = std * model.stencil.change_std  # so that slow fields count as much as fast ones
    told = {name: batch[name] for name in ("actions", "constants") if name in batch}
    if scheduled_sampling:
        # True frames up to every first target, and then a free rollout. A window that is only a
        # context long gets half of one, so that it comes to hold more of the model's own frames.
        prompt = first + 1 + int((mask > 0).int().argmax(dim=1).max())
        given = inputs[:, : max(_LEAST_TRUE_FRAMES, min(config.context, config.reach // 2), prompt)]
        before: dict[str, Any] = {k: x[:, :-1] if k == "actions" else x for k, x in told.items()}
        own = model.rollout(given, inputs.shape[1] - given.shape[1], **before)
        inputs = torch.cat([given, own], dim=1)
    elif recipe.noise == "patches":
        inputs = _patch_noise(inputs, seeds, recipe.noise_share, config.patch_size, std)
    elif recipe.noise == "wear" and std is not None:
        most = _MOST_FIELD_NOISE * std
        if config.stencil_filters:
            most = torch.minimum(_MOST_STENCIL_NOISE * std, _NOISE_CAP * model.std)
        inputs = _field_noise(inputs, seeds, recipe.noise_share, most)
    elif recipe.noise == "wear":
        inputs = _blur_and_fade(inputs, seeds, recipe.noise_share)
    logits = forward(inputs, logits=True, start=first, **told, **options)
    truth = as_floats(frames[:, first + 1 :])
    known: Tensor | float = 1
    if config.masked:
        missing = truth.isnan()
        truth, known = truth.where(~missing, logits.detach()), mean_over_frame(~missing)
        mask, known = mask * (known > 0), known.clamp(min=1e-9)
    losses = frame_losses(chosen_loss(recipe.loss, config.output), logits, truth, std) / known
    if recipe.loss_power != 1:
        # A few hard frames would otherwise take all the gradient, and leave the rest approximate.
        losses = (losses.clamp(min=0) + _EXACT) ** recipe.loss_power
    return ((losses * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1e-9)).mean()


def chosen_loss(loss: Loss | None, output: str) -> Loss:
    if output == "linear" and loss not in (None, "mse", "l1"):
        raise InputError(f"The {loss} loss needs pixels from 0 to 1. For fields use mse or l1.")
    return loss or ("mse" if output == "linear" else "cross-entropy")


def frame_losses(loss: Loss, logits: Tensor, truth: Tensor, std: Tensor | None = None) -> Tensor:
    """Given each channel's `std`, the frames are fields, and channels count alike."""
    logits = logits.float()
    if loss == "cross-entropy":
        entropy = torch.nn.functional.binary_cross_entropy_with_logits
        # Less the truth's own entropy, so that a perfect frame costs nothing.
        own = sum(x * x.clamp(min=1e-12).log() for x in (truth, 1 - truth))
        return mean_over_frame(entropy(logits, truth, reduction="none") + own)
    predicted, truth = (logits.sigmoid(), truth) if std is None else (logits / std, truth / std)
    if loss in ("mse", "l1"):
        error = predicted - truth
        return mean_over_frame(error.square() if loss == "mse" else error.abs())
    return 1 - (ssim if loss == "ssim" else ms_ssim)(predicted, truth)


def _pairs(
    batch: Mapping[str, Tensor], seeds: Sequence[int], config: PSViTConfig
) -> dict[str, Tensor]:
    """Two parts of each clip, from anywhere in it.

    A rollout applies what was fitted to its context up to many frames later. A fit that is only
    tried on the very next frame learns to describe the moment, and not the clip's physics.
    """
    mask, length = batch["loss_mask"], config.reach + 1
    ends = last_targets(mask)[:, None] + 1
    draws = mask.new_tensor([np.random.default_rng(seed).random(2).tolist() for seed in seeds])
    # Parts that overhang are moved inside, or a clip's first and last frames would be rare.
    starts = (draws * ends - length // 2).long().minimum(ends - length).clamp(min=0)
    rows = torch.arange(len(mask), device=mask.device).repeat_interleave(2)
    times = starts.view(-1, 1) + torch.arange(length, device=mask.device)
    parts = {k: x[rows] if k == "constants" else x[rows[:, None], times] for k, x in batch.items()}
    parts["loss_mask"][:, 1] *= config.stem_frames == 1  # one frame shows no change
    return parts


def _blur_and_fade(frames: Tensor, seeds: Sequence[int], share: float) -> Tensor:
    """Blur, fading, shrinking and grain: what a rollout does to an object before it loses it.

    Only what moves fades and shrinks, or the model would learn the true level from the background.
    """
    uniform, normal = _draws(frames, seeds, 5 + frames.shape[1])
    chosen, blur, dimming, shrinking, grain = uniform[:, :5, None, None, None, None].unbind(1)
    strength = (chosen < share) * uniform[:, 5:, None, None, None].sqrt()
    padded = torch.nn.functional.pad(frames.flatten(0, 1), [1] * 4, mode="replicate")
    rows = padded[..., :-2] + 2 * padded[..., 1:-1] + padded[..., 2:]
    blurred = ((rows[:, :, :-2] + 2 * rows[:, :, 1:-1] + rows[:, :, 2:]) / 16).view(frames.shape)
    background = frames[:, ::_BACKGROUND_STRIDE].median(dim=1, keepdim=True).values
    moving = torch.lerp(frames, blurred, strength * blur) - background
    # The fainter a pixel, the more it loses, which eats an object from its edge.
    brightest = moving.abs().amax(dim=(2, 3, 4), keepdim=True).clamp(min=1e-3)
    kept = 1 - strength * shrinking * (1 - moving.abs() / brightest)
    faded = background + moving * kept * (1 - strength * dimming * _MOST_DIMMING)
    speckle = strength * grain * _MOST_GRAIN * normal * (0.2 + 2 * blurred.sqrt())
    return (faded + speckle).clamp(0, 1)


def _field_noise(fields: Tensor, seeds: Sequence[int], share: float, most: Tensor) -> Tensor:
    """Gaussian noise, of up to `most` in each channel."""
    uniform, normal = _draws(fields, seeds, 2)
    chosen, level = uniform[..., None, None, None, None].unbind(1)
    return fields + (chosen < share) * level * most * normal


def _patch_noise(
    frames: Tensor, seeds: Sequence[int], share: float, patch: int, std: Tensor | None
) -> Tensor:
    """The thesis's: Gaussian noise on a random share of the patches."""
    batch, length, _, height, width = frames.shape
    grid = (length, 1, height // patch, width // patch)
    uniform, normal = _draws(frames, seeds, 1 + grid[0] * grid[2] * grid[3])
    chosen = (uniform[:, 1:] < share) * uniform[:, :1] * _MOST_PATCH_NOISE
    levels = chosen.view(batch, *grid).repeat_interleave(patch, 3).repeat_interleave(patch, 4)
    return frames + levels * (1.0 if std is None else std) * normal


def _draws(frames: Tensor, seeds: Sequence[int], count: int) -> tuple[Tensor, Tensor]:
    """`count` uniform numbers for each clip, and a normal one for each value.

    Each clip has its own seed, so that the noise does not depend on how a batch is divided.
    """
    uniform, normal = frames.new_empty(len(frames), count), frames.new_empty(frames.shape)
    generator = torch.Generator(frames.device)
    for row, seed in enumerate(seeds):
        generator.manual_seed(seed)
        uniform[row].uniform_(generator=generator)
        normal[row].normal_(generator=generator)
    return uniform, normal
