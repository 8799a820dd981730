"""Losses: a number for each frame of (B, T, C, H, W)."""

import torch
from torch import Tensor

from psvit.errors import InputError
from psvit.scoring.similarity import mean_over_frame, ms_ssim, ssim
from psvit.training.recipe import Loss


def chosen_loss(loss: Loss | None, output: str) -> Loss:
    if output == "linear" and loss not in (None, "mse", "l1"):
        raise InputError(f"The {loss} loss needs pixels from 0 to 1. For fields use mse or l1.")
    return loss or ("mse" if output == "linear" else "cross-entropy")


def frame_losses(loss: Loss, logits: Tensor, truth: Tensor, spread: Tensor | None = None) -> Tensor:
    """Given each channel's `spread`, the frames are fields, and channels count alike."""
    logits = logits.float()
    if loss == "cross-entropy":
        entropy = torch.nn.functional.binary_cross_entropy_with_logits
        return mean_over_frame(entropy(logits, truth, reduction="none"))
    predicted, truth = (
        (logits.sigmoid(), truth) if spread is None else (logits / spread, truth / spread)
    )
    if loss in ("mse", "l1"):
        error = predicted - truth
        return mean_over_frame(error.square() if loss == "mse" else error.abs())
    return 1 - (ssim if loss == "ssim" else ms_ssim)(predicted, truth)
