"""Merging and unmerging in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from psvit_kernels.reference import Blend, Grid, Norm


def merge(x: Tensor, weight: Tensor, bias: Tensor | None, grid: Grid, norm: Norm) -> Tensor:
    rows, cols = grid
    batch, frames, _, width = x.shape
    patches, registers = _split_registers(x, rows * cols)
    blocks = patches.reshape(batch, frames, rows // 2, 2, cols // 2, 2 * width).transpose(3, 4)
    blocks = blocks.reshape(batch, frames, rows * cols // 4, 4 * width)
    # On a CPU, layer_norm would sum its parameters' gradients in half precision.
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    scale, shift = (None if p is None else p.to(dtype) for p in (norm.weight, norm.bias))
    normed = functional.layer_norm(blocks.to(dtype), (4 * width,), scale, shift, norm.eps).to(
        x.dtype
    )
    return _join_registers(functional.linear(normed, weight, bias).to(x.dtype), registers)


def unmerge(x: Tensor, weight: Tensor, bias: Tensor | None, grid: Grid, blending: Blend) -> Tensor:
    rows, cols = grid
    batch, frames, _, width = x.shape
    patches, registers = _split_registers(x, rows * cols)
    blocks = functional.linear(patches.contiguous(), weight, bias).to(x.dtype)
    fine = blocks.view(batch, frames, rows, cols, 2, 2 * width).transpose(3, 4)
    fine = fine.reshape(batch, frames, 4 * rows * cols, width)
    if blending is not None:
        skip, blend = blending
        fine = fine.lerp(_split_registers(skip, 4 * rows * cols)[0].to(x.dtype), blend.to(x.dtype))
    return _join_registers(fine, registers)


def _split_registers(x: Tensor, patches: int) -> tuple[Tensor, Tensor | None]:
    """Unlike two slices, a split has a backward pass that fills no tensor with zeros."""
    if x.shape[2] == patches:
        return x, None
    first, second = x.split([patches, x.shape[2] - patches], 2)
    return first, second


def _join_registers(patches: Tensor, registers: Tensor | None) -> Tensor:
    return patches if registers is None else torch.cat([patches, registers], 2)
