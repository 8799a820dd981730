"""Merging and unmerging in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from psvit_kernels.pattern import join_tokens, split_tokens
from psvit_kernels.reference import Blend, Grid, Norm


def merge(
    x: Tensor, weight: Tensor, bias: Tensor | None, grid: Grid, norm: Norm, registers_first: bool
) -> Tensor:
    rows, cols = grid
    batch, frames, _, width = x.shape
    patches, registers = _split(x, rows * cols, registers_first)
    blocks = patches.reshape(batch, frames, rows // 2, 2, cols // 2, 2 * width).transpose(3, 4)
    blocks = blocks.reshape(batch, frames, rows * cols // 4, 4 * width)
    # On a CPU, layer_norm would sum its parameters' gradients in half precision.
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    scale, shift = (None if p is None else p.to(dtype) for p in (norm.weight, norm.bias))
    normed = functional.layer_norm(blocks.to(dtype), (4 * width,), scale, shift, norm.eps).to(
        x.dtype
    )
    coarse = functional.linear(normed, weight, bias).to(x.dtype)
    return coarse if registers is None else join_tokens(coarse, registers, registers_first)


def unmerge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: Grid,
    blending: Blend,
    registers_first: bool,
) -> Tensor:
    rows, cols = grid
    batch, frames, _, width = x.shape
    patches, registers = _split(x, rows * cols, registers_first)
    blocks = functional.linear(patches.contiguous(), weight, bias).to(x.dtype)
    fine = blocks.view(batch, frames, rows, cols, 2, 2 * width).transpose(3, 4)
    fine = fine.reshape(batch, frames, 4 * rows * cols, width)
    if blending is not None:
        skip, blend = blending
        skipped, _ = _split(skip, 4 * rows * cols, registers_first)
        fine = fine.lerp(skipped.to(x.dtype), blend.to(x.dtype))
    return fine if registers is None else join_tokens(fine, registers, registers_first)


def _split(x: Tensor, patches: int, registers_first: bool) -> tuple[Tensor, Tensor | None]:
    """With no registers, nothing is split, so that neither pass makes a copy."""
    return (x, None) if x.shape[2] == patches else split_tokens(x, patches, registers_first)
