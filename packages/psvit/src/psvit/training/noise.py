"""Noise on the inputs, which teaches a model to mend what its own rollouts get wrong.

Each example has its own seed, so that the noise does not depend on how a batch is divided.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_BLUR, _MOST_DIMMING, _MOST_GRAIN = 1.0, 0.4, 0.05
_BACKGROUND_STRIDE = 3
_MOST_PATCH_NOISE = 0.1
_MOST_FIELD_NOISE = 0.02


def _draws(frames: Tensor, seeds: Sequence[int], count: int) -> tuple[Tensor, Tensor]:
    """`count` uniform numbers for each clip, and a normal one for each value."""
    uniform, normal = (
        frames.new_empty(len(frames), count),
        torch.empty(frames.shape, device=frames.device),
    )
    generator = torch.Generator(frames.device)
    for row, seed in enumerate(seeds):
        generator.manual_seed(seed)
        uniform[row].uniform_(generator=generator)
        normal[row].normal_(generator=generator)
    return uniform, normal


def _blurred(frames: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(frames.flatten(0, 1), [1] * 4, mode="replicate")
    rows = padded[..., :-2] + 2 * padded[..., 1:-1] + padded[..., 2:]
    return ((rows[..., :-2, :] + 2 * rows[..., 1:-1, :] + rows[..., 2:, :]) / 16).view(frames.shape)


def worn(frames: Tensor, seeds: Sequence[int], share: float) -> Tensor:
    """Blur, fading, shrinking and grain: what a rollout does to an object before it loses it.

    Only what moves fades and shrinks, or the model would learn the true level from the background.
    """
    uniform, normal = _draws(frames, seeds, 5 + frames.shape[1])
    chosen, blur, dimming, shrinking, grain = uniform[:, :5, None, None, None, None].unbind(1)
    strength = (chosen < share) * uniform[:, 5:, None, None, None].sqrt()
    blurred = _blurred(frames)
    noisy = torch.lerp(frames, blurred, strength * blur * _MOST_BLUR)
    background = frames[:, ::_BACKGROUND_STRIDE].median(dim=1, keepdim=True).values
    moving = noisy - background
    # The fainter a pixel, the more it loses, which eats an object from its edge.
    brightest = moving.abs().amax(dim=(2, 3, 4), keepdim=True).clamp(min=1e-3)
    kept = 1 - strength * shrinking * (1 - moving.abs() / brightest)
    noisy = background + moving * kept * (1 - strength * dimming * _MOST_DIMMING)
    return (noisy + strength * grain * _MOST_GRAIN * normal * (0.2 + 2 * blurred.sqrt())).clamp(
        0, 1
    )


def jittered(fields: Tensor, seeds: Sequence[int], share: float, spread: Tensor) -> Tensor:
    """Wear, for fields: Gaussian noise in proportion to each channel's spread."""
    uniform, normal = _draws(fields, seeds, 2)
    chosen, level = uniform[..., None, None, None, None].unbind(1)
    return fields + (chosen < share) * level * _MOST_FIELD_NOISE * spread * normal


def patched(
    frames: Tensor, seeds: Sequence[int], share: float, patch: int, spread: Tensor | float
) -> Tensor:
    """The thesis's: Gaussian noise on a random share of the patches."""
    batch, length, _, height, width = frames.shape
    grid = (length, 1, height // patch, width // patch)
    uniform, normal = _draws(frames, seeds, 1 + grid[0] * grid[2] * grid[3])
    chosen = (uniform[:, 1:] < share) * uniform[:, :1] * _MOST_PATCH_NOISE
    levels = chosen.view(batch, *grid).repeat_interleave(patch, 3).repeat_interleave(patch, 4)
    return frames + levels * spread * normal
