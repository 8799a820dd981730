# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Merging kernels. Triton reads annotations as types of its own, so only constants have them.

A row is one coarse patch of one frame, and there are `count` of them. G is a `Geometry`. Tokens
come as (pointer, strides of B, T, S); weights and row buffers are contiguous. Products run in the
weight's dtype. The norm's scale and shift, and 1 - blend, are already folded into the weights.
"""

import triton
import triton.language as tl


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
