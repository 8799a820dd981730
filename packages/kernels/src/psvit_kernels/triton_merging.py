# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Merging and unmerging in Triton: the registered operators, their launches, and the kernels.

The norm's scale and shift, and 1 - blend, are first folded into the weights, by differentiable
arithmetic on weight-sized tensors. The backward passes leave their two matrix products to torch.

In a kernel, a row is one coarse patch of one frame, and there are `count` of them. G is a
`Geometry`. Tokens come as (pointer, strides of B, T, S); weights and row buffers are contiguous.
Products run in the weight's dtype. Triton reads annotations as types, so only constants have them.
The kernels see patches alone. An operator copies the registers, which come first if `first`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from psvit_kernels.checks import compute_dtype
from psvit_kernels.pattern import split_tokens
from psvit_kernels.reference import Blend, Grid, Norm
from psvit_kernels.triton_launch import Config, Launch, ceil_div, constants, padded, strided

SUMMED_ROWS = 32  # in one part of the unmerge's sums


def merge(
    x: Tensor, weight: Tensor, bias: Tensor | None, grid: Grid, norm: Norm, registers_first: bool
) -> Tensor:
    dtype, shift = compute_dtype(weight), _float_bias(bias, weight)
    if norm.bias is not None:
        shift = shift + (weight * norm.bias.float()).sum(1)
    if norm.weight is not None:
        weight = weight * norm.weight.float()
    coarse = grid[0] // 2, grid[1] // 2
    out: Tensor = merge_op(x, weight.to(dtype), shift, coarse, norm.eps, registers_first)
    return out


def unmerge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: Grid,
    blending: Blend,
    registers_first: bool,
) -> Tensor:
    dtype, shift = compute_dtype(weight), _float_bias(bias, weight)
    skip, blend = blending or (None, None)
    if blend is not None:
        blend = blend.float()
        share = (1 - blend).repeat(4)
        weight, shift = weight * share[:, None], shift * share
    out: Tensor = unmerge_op(x, weight.to(dtype), shift, skip, blend, grid, registers_first)
    return out


@torch.library.custom_op("psvit_kernels::fused_merge", mutates_args=())
def merge_op(
    x: Tensor, weight: Tensor, bias: Tensor, coarse: Sequence[int], eps: float, first: bool
) -> Tensor:
    out, patches = _merged(x, weight, bias, coarse), coarse[0] * coarse[1]
    fine, merged = _pass_registers(x, out, 4 * patches, first)
    merge_launch((fine, weight, bias, merged), coarse, eps).run()
    return out


@torch.library.custom_op("psvit_kernels::fused_merge_backward", mutates_args=())
def merge_backward_op(
    grad: Tensor, x: Tensor, weight: Tensor, coarse: Sequence[int], eps: float, first: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (dx, dweight, dbias), patches = _projection_gradients(grad, x, weight), coarse[0] * coarse[1]
    dmerged, dfine = _pass_registers(grad, dx, patches, first)
    fine, _ = split_tokens(x, 4 * patches, first)
    rows = dmerged.to(weight.dtype).flatten(0, 2)
    dnormed, normed = (weight.new_empty(len(rows), weight.shape[1]) for _ in range(2))
    torch.mm(rows, weight, out=dnormed)
    merge_backward_launch((fine, dnormed, normed, dfine), coarse, eps).run()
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
    first: bool,
) -> Tensor:
    out, patches = _unmerged(x, weight, bias, skip, blend, coarse, first), coarse[0] * coarse[1]
    merged, fine = _pass_registers(x, out, patches, first)
    skipped = None if skip is None else split_tokens(skip, 4 * patches, first)[0]
    unmerge_launch((merged, weight, bias, skipped, blend, fine), coarse).run()
    return out


@torch.library.custom_op("psvit_kernels::fused_unmerge_backward", mutates_args=())
def unmerge_backward_op(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None,
    blend: Tensor | None,
    coarse: Sequence[int],
    first: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    dx, dweight, dbias, dskip, dblend = _unmerge_gradients(grad, x, weight, skip)
    patches, width = coarse[0] * coarse[1], x.shape[-1]
    dfine, dmerged = _pass_registers(grad, dx, 4 * patches, first)
    rows = split_tokens(x, patches, first)[0].to(weight.dtype).flatten(0, 2)
    skipped = dskipped = None
    if skip is not None:
        skipped, _ = split_tokens(skip, 4 * patches, first)
        dskipped, unused = split_tokens(dskip, 4 * patches, first)
        unused.zero_()
    gathered = weight.new_empty(len(rows), 4 * width)
    sums = dbias.new_empty(2, ceil_div(len(rows), SUMMED_ROWS), 4, width)
    unmerge_backward_launch((dfine, skipped, blend, gathered, dskipped, sums), coarse).run()
    drows = torch.mm(gathered, weight, out=rows.new_empty(rows.shape))
    dmerged.copy_(drows.view(dmerged.shape))
    torch.mm(gathered.T, rows, out=dweight)
    torch.sum(sums[0].flatten(1), 0, out=dbias)
    if skip is not None:
        torch.sum(sums[1], (0, 1), out=dblend)
    return dx, dweight, dbias, dskip, dblend


def _pass_registers(
    source: Tensor, target: Tensor, patches: int, first: bool
) -> tuple[Tensor, Tensor]:
    """Copy the registers across, and return the patches of both. `source` has `patches`."""
    read, registers = split_tokens(source, patches, first)
    written, copies = split_tokens(target, target.shape[2] - registers.shape[2], first)
    copies.copy_(registers)
    return read, written


def _float_bias(bias: Tensor | None, weight: Tensor) -> Tensor:
    return weight.new_zeros(weight.shape[0], dtype=torch.float32) if bias is None else bias.float()


def _merged(x: Tensor, weight: Tensor, bias: Tensor, coarse: Sequence[int], *_: object) -> Tensor:
    return x.new_empty(*x.shape[:2], x.shape[2] - 3 * coarse[0] * coarse[1], x.shape[3])


def _unmerged(x: Tensor, *others: Any) -> Tensor:
    rows, cols = others[-2]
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
    x, weight, _, *ctx.options = inputs
    ctx.save_for_backward(x, weight)


def _merge_autograd(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *merge_backward_op(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def _save_unmerge(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, skip, blend, *ctx.options = inputs
    ctx.save_for_backward(x, weight, skip, blend)


def _unmerge_autograd(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, skip, blend = ctx.saved_tensors
    *projection, dskip, dblend = unmerge_backward_op(grad, x, weight, skip, blend, *ctx.options)
    return *projection, *((None, None) if skip is None else (dskip, dblend)), None, None


merge_op.register_fake(_merged)
merge_backward_op.register_fake(_projection_gradients)
merge_op.register_autograd(_merge_autograd, setup_context=_save_merge)
unmerge_op.register_fake(_unmerged)
unmerge_backward_op.register_fake(_unmerge_gradients)
unmerge_op.register_autograd(_unmerge_autograd, setup_context=_save_unmerge)


def merge_launch(
    tensors: Sequence[Tensor], coarse: Sequence[int], eps: float, config: Config | None = None
) -> Launch:
    x, weight, bias, out = tensors
    config = config or _default_config(weight)
    shape, count, tiles = _tiling(x, coarse, config, blends=False)
    inputs = strided(x, 3), weight.contiguous(), bias.contiguous()
    arguments = *inputs, strided(out, 3), count, x.shape[1], eps, shape
    return Launch(merge_forward, tiles, arguments, config, x.device)


def merge_backward_launch(tensors: Sequence[Tensor], coarse: Sequence[int], eps: float) -> Launch:
    x, dnormed, normed, dx = tensors
    width = padded(x.shape[-1])
    config = Config(1, width, min(max(width // 128, 1), 16))
    shape, count, _ = _tiling(x, coarse, config, blends=False)
    arguments = strided(x, 3), dnormed, normed, strided(dx, 3), x.shape[1], eps, shape
    return Launch(merge_backward, count, arguments, config, x.device)


def unmerge_launch(
    tensors: Sequence[Any], coarse: Sequence[int], config: Config | None = None
) -> Launch:
    x, weight, bias, skip, blend, out = tensors
    config = config or _default_config(weight)
    shape, count, tiles = _tiling(x, coarse, config, blends=skip is not None)
    inputs = strided(x, 3), weight.contiguous(), bias.contiguous(), *_blending(skip, blend)
    arguments = *inputs, strided(out, 3), count, x.shape[1], shape
    return Launch(unmerge_forward, 4 * tiles, arguments, config, x.device)


def unmerge_backward_launch(tensors: Sequence[Any], coarse: Sequence[int]) -> Launch:
    grad, skip, blend, gathered, dskip, sums = tensors
    config = Config(SUMMED_ROWS, min(padded(grad.shape[-1]), 128), 4)
    shape, count, tiles = _tiling(grad, coarse, config, blends=skip is not None)
    outputs = gathered, None if skip is None else strided(dskip, 3), sums
    arguments = strided(grad, 3), *_blending(skip, blend), *outputs, count, grad.shape[1], shape
    return Launch(unmerge_backward, 4 * tiles, arguments, config, grad.device)


def _blending(skip: Tensor | None, blend: Tensor | None) -> tuple[Any, Tensor | None]:
    return (None, None) if skip is None or blend is None else (strided(skip, 3), blend.contiguous())


def _default_config(weight: Tensor) -> Config:
    """Tiles that spill nothing on sm_80 and sm_90. None has been timed."""
    width = padded(min(weight.shape))
    if weight.element_size() == 4:
        return Config(32, min(width, 64), 4, 2, 16)
    return Config(128, min(width, 128), 8, 3, min(width, 32))


class Geometry(NamedTuple):
    """The constants of a kernel."""

    rows: int
    cols: int
    width: int
    blends: bool
    block_m: int  # rows of a tile
    block_n: int  # its channels
    block_k: int  # input channels in one step of a product
    n_blocks: int
    k_steps: int


def _tiling(
    x: Tensor, coarse: Sequence[int], config: Config, *, blends: bool
) -> tuple[Geometry, int, int]:
    """The constants, the number of rows, and the number of tiles that cover (rows, C)."""
    (rows, cols), width = coarse, x.shape[-1]
    blocks = config.block_m, config.block_n, config.block_k
    n_blocks, k_steps = ceil_div(width, config.block_n), ceil_div(width, config.block_k or width)
    count = x.shape[0] * x.shape[1] * rows * cols
    shape = Geometry(rows, cols, width, blends, *blocks, n_blocks, k_steps)
    return constants(shape), count, ceil_div(count, config.block_m) * n_blocks


@triton.jit(do_not_specialize=["count", "frames"])
def merge_forward(x, weight, bias, out, count, frames, eps, G: tl.constexpr):
    row, column = _tile(tl.program_id(0), G)
    # Rows past the end repeat the last one, which spares every load a mask.
    blocks = _fine(x, tl.minimum(row, count - 1), frames, G)[:, None]
    channel = tl.arange(0, G.block_k)[None, :]

    # Moments about a first estimate of the mean: one pass, and no cancellation.
    pivot = tl.sum(tl.load(blocks + channel, channel < G.width, 0.0).to(tl.float32), 1)
    pivot /= tl.minimum(G.block_k, G.width)
    sums = tl.zeros([G.block_m, G.block_k], tl.float32)
    squares = tl.zeros([G.block_m, G.block_k], tl.float32)
    for step in range(4 * G.k_steps):
        corner = step // G.k_steps
        at = (step - corner * G.k_steps) * G.block_k + channel
        values = tl.load(blocks + _corner(x, corner, G) + at, at < G.width, 0.0)
        centred = tl.where(at < G.width, values.to(tl.float32) - pivot[:, None], 0.0)
        sums += centred
        squares += centred * centred
    offset = tl.sum(sums, 1) / (4 * G.width)
    variance = tl.maximum(tl.sum(squares, 1) / (4 * G.width) - offset * offset, 0.0)
    mean, scale = (pivot + offset)[:, None], 1.0 / tl.sqrt_rn(variance + eps)[:, None]

    total = tl.zeros([G.block_m, G.block_n], tl.float32)
    for step in range(4 * G.k_steps):
        corner = step // G.k_steps
        at = (step - corner * G.k_steps) * G.block_k + channel
        values = tl.load(blocks + _corner(x, corner, G) + at, at < G.width, 0.0)
        places = column[:, None] * (4 * G.width) + corner * G.width + at
        weights = tl.load(weight + places, (column[:, None] < G.width) & (at < G.width), 0.0)
        normed = tl.where(at < G.width, (values.to(tl.float32) - mean) * scale, 0.0)
        total = tl.dot(normed.to(weights.dtype), tl.trans(weights), total, input_precision="ieee")
    total += tl.load(bias + column, column < G.width, 0.0)[None, :]
    inside = (row < count)[:, None] & (column < G.width)[None, :]
    tl.store(_coarse(out, row, frames, G)[:, None] + column[None, :], total, inside)


@triton.jit(do_not_specialize=["frames"])
def merge_backward(x, dnormed, normed, dx, frames, eps, G: tl.constexpr):
    """One row: the norm again, for the weight's gradient, and the norm's gradient, scattered."""
    row = tl.program_id(0)
    corner, channel = tl.arange(0, 4)[:, None], tl.arange(0, G.block_n)[None, :]
    inside = channel < G.width
    places = (row.to(tl.int64) * 4 + corner) * G.width + channel
    values = tl.load(_fine(x, row, frames, G) + _corner(x, corner, G) + channel, inside, 0.0)
    upstream = tl.load(dnormed + places, inside, 0.0).to(tl.float32)
    values = values.to(tl.float32)
    centred = tl.where(inside, values - _mean(values, G), 0.0)
    # Once more, for the rounding of a large mean.
    centred = tl.where(inside, centred - _mean(centred, G), 0.0)
    scale = 1.0 / tl.sqrt_rn(_mean(centred * centred, G) + eps)
    unit = centred * scale
    tl.store(normed + places, unit, inside)
    result = (upstream - _mean(upstream, G) - unit * _mean(upstream * unit, G)) * scale
    tl.store(_fine(dx, row, frames, G) + _corner(dx, corner, G) + channel, result, inside)


@triton.jit(do_not_specialize=["count", "frames"])
def unmerge_forward(x, weight, bias, skip, blend, out, count, frames, G: tl.constexpr):
    corner = tl.program_id(0) % 4
    row, column = _tile(tl.program_id(0) // 4, G)
    patches = _coarse(x, tl.minimum(row, count - 1), frames, G)[:, None]
    total = tl.zeros([G.block_m, G.block_n], tl.float32)
    for step in range(G.k_steps):
        at = step * G.block_k + tl.arange(0, G.block_k)[None, :]
        places = (corner * G.width + column[:, None]) * G.width + at
        weights = tl.load(weight + places, (column[:, None] < G.width) & (at < G.width), 0.0)
        values = tl.load(patches + at, at < G.width, 0.0).to(weights.dtype)
        total = tl.dot(values, tl.trans(weights), total, input_precision="ieee")
    total += tl.load(bias + corner * G.width + column, column < G.width, 0.0)[None, :]
    inside = (row < count)[:, None] & (column < G.width)[None, :]
    if G.blends:
        share = tl.load(blend + column, column < G.width, 0.0)[None, :]
        total += share * tl.load(_block(skip, row, corner, column, frames, G), inside, 0.0)
    tl.store(_block(out, row, corner, column, frames, G), total, inside)


@triton.jit(do_not_specialize=["count", "frames"])
def unmerge_backward(grad, skip, blend, gathered, dskip, sums, count, frames, G: tl.constexpr):
    """Gather the gradient to rows, pass the skip its share, and sum for the bias and the blend.

    `sums` is (2, row blocks, 4, C). Adding its parts up afterwards needs no atomics.
    """
    corner = tl.program_id(0) % 4
    row, column = _tile(tl.program_id(0) // 4, G)
    inside = (row < count)[:, None] & (column < G.width)[None, :]
    upstream = tl.load(_block(grad, row, corner, column, frames, G), inside, 0.0).to(tl.float32)
    places = (row.to(tl.int64)[:, None] * 4 + corner) * G.width + column[None, :]
    tl.store(gathered + places, upstream, inside)
    row_block = (tl.program_id(0) // (4 * G.n_blocks)).to(tl.int64)
    parts = sums + (row_block * 4 + corner) * G.width + column
    tl.store(parts, tl.sum(upstream, 0), column < G.width)
    if G.blends:
        share = tl.load(blend + column, column < G.width, 0.0)[None, :]
        tl.store(_block(dskip, row, corner, column, frames, G), upstream * share, inside)
        skipped = tl.load(_block(skip, row, corner, column, frames, G), inside, 0.0)
        parts += tl.cdiv(count, G.block_m).to(tl.int64) * (4 * G.width)
        tl.store(parts, tl.sum(upstream * skipped, 0), column < G.width)


@triton.jit
def _tile(program, G: tl.constexpr):
    row = program // G.n_blocks * G.block_m + tl.arange(0, G.block_m)
    return row, program % G.n_blocks * G.block_n + tl.arange(0, G.block_n)


@triton.jit
def _token(tensor, row, token, frames, G: tl.constexpr):
    image = row // (G.rows * G.cols)
    clip, frame = (image // frames).to(tl.int64), (image % frames).to(tl.int64)
    return tensor[0] + (clip * tensor[1] + frame * tensor[2] + token.to(tl.int64) * tensor[3])


@triton.jit
def _coarse(tensor, row, frames, G: tl.constexpr):
    return _token(tensor, row, row % (G.rows * G.cols), frames, G)


@triton.jit
def _fine(tensor, row, frames, G: tl.constexpr):
    """The top left corner of the row's 2x2 block."""
    patch = row % (G.rows * G.cols)
    return _token(tensor, row, patch // G.cols * (4 * G.cols) + patch % G.cols * 2, frames, G)


@triton.jit
def _corner(tensor, corner, G: tl.constexpr):
    return tl.cast(corner // 2 * (2 * G.cols) + corner % 2, tl.int64) * tensor[3]


@triton.jit
def _block(tensor, row, corner, column, frames, G: tl.constexpr):
    return (_fine(tensor, row, frames, G) + _corner(tensor, corner, G))[:, None] + column[None, :]


@triton.jit
def _mean(values, G: tl.constexpr):
    return tl.sum(values) / (4 * G.width)
