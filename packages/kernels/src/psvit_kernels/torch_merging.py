"""Merging and unmerging in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional


def merge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: tuple[int, int],
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
) -> Tensor:
    rows, cols = grid
    batch, frames, _, width = x.shape
    patches, registers = split_registers(x, rows * cols)
    blocks = patches.reshape(batch, frames, rows // 2, 2, cols // 2, 2 * width).transpose(3, 4)
    blocks = blocks.reshape(batch, frames, rows * cols // 4, 4 * width)
    # On a CPU, layer_norm would sum its parameters' gradients in half precision.
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    norm = [None if p is None else p.to(dtype) for p in (norm_weight, norm_bias)]
    normed = functional.layer_norm(blocks.to(dtype), (4 * width,), norm[0], norm[1], eps).to(
        x.dtype
    )
    return join_registers(functional.linear(normed, weight, bias).to(x.dtype), registers)


def unmerge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: tuple[int, int],
    skip: Tensor | None,
    blend: Tensor | None,
) -> Tensor:
    rows, cols = grid
    batch, frames, _, width = x.shape
    patches, registers = split_registers(x, rows * cols)
    blocks = functional.linear(patches.contiguous(), weight, bias).to(x.dtype)
    fine = blocks.view(batch, frames, rows, cols, 2, 2 * width).transpose(3, 4)
    fine = fine.reshape(batch, frames, 4 * rows * cols, width)
    if skip is not None and blend is not None:
        fine = fine.lerp(split_registers(skip, 4 * rows * cols)[0].to(x.dtype), blend.to(x.dtype))
    return join_registers(fine, registers)


def split_registers(x: Tensor, patches: int) -> tuple[Tensor, Tensor | None]:
    """Unlike two slices, a split has a backward pass that fills no tensor with zeros."""
    if x.shape[2] == patches:
        return x, None
    first, second = x.split([patches, x.shape[2] - patches], 2)
    return first, second


def join_registers(patches: Tensor, registers: Tensor | None) -> Tensor:
    return patches if registers is None else torch.cat([patches, registers], 2)
