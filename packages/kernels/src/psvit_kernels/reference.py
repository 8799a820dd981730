"""The definitions, written to be read. Attention here is quadratic in T * S."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from psvit_kernels.pattern import Pattern, join_tokens, score_scale, split_tokens

Grid = tuple[int, int]  # rows and columns of patches
Blend = tuple[Tensor, Tensor] | None  # a skip connection, and its share of each channel


class Norm(NamedTuple):
    """LayerNorm's parameters."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5


def attention_weights(q: Tensor, k: Tensor, pattern: Pattern, scale: float | None) -> Tensor:
    """(B, H, Tq, S, Tk, S)"""
    frames = pattern.frame_mask(q.shape[1], k.shape[1], q.device)
    tokens = pattern.token_mask(q.shape[2], q.device)
    visible = frames[:, None, :, None] & tokens[None, :, None, :]
    scores = torch.einsum("btshd,burhd->bhtsur", q, k) * score_scale(q, scale)
    weights: Tensor = scores.masked_fill(~visible, -torch.inf).flatten(-2).softmax(-1)
    return weights.view(scores.shape)


def attention(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float | None) -> Tensor:
    return torch.einsum("bhtsur,burhd->btshd", attention_weights(q, k, pattern, scale), v)


def merge(
    x: Tensor, weight: Tensor, bias: Tensor | None, grid: Grid, norm: Norm, registers_first: bool
) -> Tensor:
    patches, registers = split_tokens(x, grid[0] * grid[1], registers_first)
    patches = patches.unflatten(2, grid)
    corners = [patches[:, :, row::2, col::2] for row in (0, 1) for col in (0, 1)]
    blocks = torch.cat(corners, -1).flatten(2, 3)
    normed = functional.layer_norm(blocks, blocks.shape[-1:], eps=norm.eps)
    if norm.weight is not None:
        normed = normed * norm.weight
    if norm.bias is not None:
        normed = normed + norm.bias
    return join_tokens(
        functional.linear(normed, weight, bias).to(x.dtype), registers, registers_first
    )


def unmerge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: Grid,
    blending: Blend,
    registers_first: bool,
) -> Tensor:
    rows, cols = grid
    coarse, registers = split_tokens(x, rows * cols, registers_first)
    blocks = functional.linear(coarse, weight, bias).unflatten(2, grid)
    fine = x.new_empty(*x.shape[:2], 2 * rows, 2 * cols, x.shape[-1])
    for corner, values in enumerate(blocks.chunk(4, -1)):
        fine[:, :, corner // 2 :: 2, corner % 2 :: 2] = values
    patches = fine.flatten(2, 3)
    if blending is not None:
        skip, blend = blending
        skipped, _ = split_tokens(skip, 4 * rows * cols, registers_first)
        patches = patches.lerp(skipped.to(x.dtype), blend.to(x.dtype))
    return join_tokens(patches, registers, registers_first)
