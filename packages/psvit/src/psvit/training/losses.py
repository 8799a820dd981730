"""Losses: a number for each frame of (B, T, C, H, W)."""

import torch
from torch import Tensor

from psvit._common.errors import InputError
from psvit.scoring.similarity import mean_over_frame, ms_ssim, ssim
from psvit.training.recipe import Loss

# Below this a frame is as good as exact, and a power's gradient must stop growing.
_EXACT = 1e-5


def powered(losses: Tensor, power: float) -> Tensor:
    """A few hard frames would otherwise take all the gradient, and leave the rest approximate."""
    return losses if power == 1 else (losses.clamp(min=0) + _EXACT) ** power


def chosen_loss(loss: Loss | None, output: str) -> Loss:
    if output == "linear" and loss not in (None, "mse", "l1"):
        raise InputError(f"The {loss} loss needs pixels from 0 to 1. For fields use mse or l1.")
    return loss or ("mse" if output == "linear" else "cross-entropy")


def frame_losses(loss: Loss, logits: Tensor, truth: Tensor, spread: Tensor | None = None) -> Tensor:
    """Given each channel's `spread`, the frames are fields, and channels count alike."""
    logits = logits.float()
    if loss == "cross-entropy":
        entropy = torch.nn.functional.binary_cross_entropy_with_logits
        # Less the truth's own entropy, so that a perfect frame costs nothing.
        own = sum(x * x.clamp(min=1e-12).log() for x in (truth, 1 - truth))
        return mean_over_frame(entropy(logits, truth, reduction="none") + own)
    predicted, truth = (
        (logits.sigmoid(), truth) if spread is None else (logits / spread, truth / spread)
    )
    if loss in ("mse", "l1"):
        error = predicted - truth
        return mean_over_frame(error.square() if loss == "mse" else error.abs())
    return 1 - (ssim if loss == "ssim" else ms_ssim)(predicted, truth)
