"""The merging kernels as registered operators.

Per-channel scales are folded into the weights first, by ordinary differentiable arithmetic on
weight-sized tensors. The backward passes leave their two plain matrix products to torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from psvit_kernels.checks import compute_dtype
from psvit_kernels.fused.launch import ceil_div


def merge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: tuple[int, int],
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
) -> Tensor:
    dtype, shift = compute_dtype(weight), _float_bias(bias, weight)
    if norm_bias is not None:
        shift = shift + (weight * norm_bias.float()).sum(1)
    if norm_weight is not None:
        weight = weight * norm_weight.float()
    out: Tensor = merge_op(x, weight.to(dtype), shift, (grid[0] // 2, grid[1] // 2), eps)
    return out


def unmerge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: tuple[int, int],
    skip: Tensor | None,
    blend: Tensor | None,
) -> Tensor:
    dtype, shift = compute_dtype(weight), _float_bias(bias, weight)
    if blend is not None:
        blend = blend.float()
        share = (1 - blend).repeat(4)
        weight, shift = weight * share[:, None], shift * share
    out: Tensor = unmerge_op(x, weight.to(dtype), shift, skip, blend, grid)
    return out


@torch.library.custom_op("psvit_kernels::fused_merge", mutates_args=())
def merge_op(x: Tensor, weight: Tensor, bias: Tensor, coarse: Sequence[int], eps: float) -> Tensor:
    from psvit_kernels.fused import merging_launches

    out, patches = _merged(x, weight, bias, coarse), coarse[0] * coarse[1]
    merging_launches.merge(x, (weight.contiguous(), bias.contiguous()), out, coarse, eps).run()
    out[:, :, patches:] = x[:, :, 4 * patches :]
    return out


@torch.library.custom_op("psvit_kernels::fused_merge_backward", mutates_args=())
def merge_backward_op(
    grad: Tensor, x: Tensor, weight: Tensor, coarse: Sequence[int], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    from psvit_kernels.fused import merging_launches

    (dx, dweight, dbias), patches = _projection_gradients(grad, x, weight), coarse[0] * coarse[1]
    rows = grad[:, :, :patches].to(weight.dtype).flatten(0, 2)
    dnormed, normed = (weight.new_empty(len(rows), weight.shape[1]) for _ in range(2))
    torch.mm(rows, weight, out=dnormed)
    merging_launches.merge_backward(x, dnormed, normed, dx, coarse, eps).run()
    dx[:, :, 4 * patches :] = grad[:, :, patches:]
    torch.mm(rows.T, normed, out=dweight)
    torch.sum(rows, 0, dtype=torch.float32, out=dbias)
    return dx, dweight, dbias


@torch.library.custom_op("psvit_kernels::fused_unmerge", mutates_args=())
def unmerge_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    blend: Tensor | None,
    coarse: Sequence[int],
) -> Tensor:
    from psvit_kernels.fused import merging_launches

    out, patches = _unmerged(x, weight, bias, skip, blend, coarse), coarse[0] * coarse[1]
    projection = weight.contiguous(), bias.contiguous()
    merging_launches.unmerge(x, projection, _blending(skip, blend), out, coarse).run()
    out[:, :, 4 * patches :] = x[:, :, patches:]
    return out


@torch.library.custom_op("psvit_kernels::fused_unmerge_backward", mutates_args=())
def unmerge_backward_op(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None,
    blend: Tensor | None,
    coarse: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    from psvit_kernels.fused import merging_launches

    dx, dweight, dbias, dskip, dblend = _unmerge_gradients(grad, x, weight, skip)
    patches, width = coarse[0] * coarse[1], x.shape[-1]
    rows = x[:, :, :patches].to(weight.dtype).flatten(0, 2)
    gathered = weight.new_empty(len(rows), 4 * width)
    sums = dbias.new_empty(2, ceil_div(len(rows), merging_launches.SUMMED_ROWS), 4, width)
    outputs = gathered, dskip, sums
    merging_launches.unmerge_backward(grad, _blending(skip, blend), outputs, coarse).run()
    drows = torch.mm(gathered, weight, out=rows.new_empty(rows.shape))
    dx[:, :, :patches] = drows.view(*x.shape[:2], patches, width)
    dx[:, :, patches:] = grad[:, :, 4 * patches :]
    torch.mm(gathered.T, rows, out=dweight)
    torch.sum(sums[0].flatten(1), 0, out=dbias)
    if skip is not None:
        dskip[:, :, 4 * patches :] = 0
        torch.sum(sums[1], (0, 1), out=dblend)
    return dx, dweight, dbias, dskip, dblend


def _float_bias(bias: Tensor | None, weight: Tensor) -> Tensor:
    return weight.new_zeros(weight.shape[0], dtype=torch.float32) if bias is None else bias.float()


def _blending(skip: Tensor | None, blend: Tensor | None) -> tuple[Tensor, Tensor] | None:
    return None if skip is None or blend is None else (skip, blend.contiguous())


def _merged(x: Tensor, weight: Tensor, bias: Tensor, coarse: Sequence[int], *_: object) -> Tensor:
    return x.new_empty(*x.shape[:2], x.shape[2] - 3 * coarse[0] * coarse[1], x.shape[3])


def _unmerged(x: Tensor, *others: Any) -> Tensor:
    rows, cols = others[-1]
    return x.new_empty(*x.shape[:2], x.shape[2] + 3 * rows * cols, x.shape[3])


def _projection_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    dbias = weight.new_empty(weight.shape[0], dtype=torch.float32)
    return x.new_empty(x.shape), weight.new_empty(weight.shape), dbias


def _unmerge_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, skip: Tensor | None, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """An operator cannot return None, so with no skip the last two are empty."""
    dskip = x.new_empty(0) if skip is None else skip.new_empty(skip.shape)
    dblend = x.new_empty(0 if skip is None else x.shape[3], dtype=torch.float32)
    return *_projection_gradients(grad, x, weight), dskip, dblend


def _save_merge(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.coarse, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _merge_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *merge_backward_op(grad, *ctx.saved_tensors, ctx.coarse, ctx.eps), None, None


def _save_unmerge(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, skip, blend, ctx.coarse = inputs
    ctx.save_for_backward(x, weight, skip, blend)


def _unmerge_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, skip, blend = ctx.saved_tensors
    *projection, dskip, dblend = unmerge_backward_op(grad, x, weight, skip, blend, ctx.coarse)
    return *projection, *((None, None) if skip is None else (dskip, dblend)), None


merge_op.register_fake(_merged)
merge_backward_op.register_fake(_projection_gradients)
merge_op.register_autograd(_merge_backward, setup_context=_save_merge)
unmerge_op.register_fake(_unmerged)
unmerge_backward_op.register_fake(_unmerge_gradients)
unmerge_op.register_autograd(_unmerge_backward, setup_context=_save_unmerge)
