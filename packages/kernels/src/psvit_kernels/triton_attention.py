# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Attention in Triton: the registered operators, their launches, and then the kernels.

A program owns one tile of one head: a run of frames of one token in temporal attention, and
otherwise a block of patches, or of registers, in one frame. It walks over the others that the tile
meets. Sight within a frame is mutual, so the same walk gives a key's queries as a query's keys.

G is a `Geometry`. A tensor comes as (pointer, strides of B, T, S, H). Frames are numbered as in k,
and q starts at frame `first`. Tokens are numbered from the first patch, so any registers before it
are negative. Scores are in base 2. Triton reads annotations as types of its own, so in a kernel
only constants have them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from psvit_kernels.pattern import Pattern, score_scale
from psvit_kernels.triton_launch import Config, Launch, ceil_div, constants, padded, strided

LOG2_E = tl.constexpr(1.4426950408889634)
# A running maximum starts finite, so that a row with nothing in sight yet gives 0 and not NaN.
FLOOR = tl.constexpr(-1e38)


def attention(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float | None) -> Tensor:
    out: Tensor = forward_op(q, k, v, pattern.encode(), scale)[0]
    return out


@torch.library.custom_op("psvit_kernels::fused_attention", mutates_args=())
def forward_op(
    q: Tensor, k: Tensor, v: Tensor, pattern: Sequence[int], scale: float | None
) -> tuple[Tensor, Tensor]:
    """The result, and each softmax's norms: its top score and 1 / sum."""
    outputs = forward_outputs(q)
    forward_launch((q, k, v, *outputs), Pattern.decode(pattern), scale).run()
    return outputs


@torch.library.custom_op("psvit_kernels::fused_attention_backward", mutates_args=())
def backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    norms: Tensor,
    grad: Tensor,
    pattern: Sequence[int],
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = backward_outputs(q, k, v)
    backward_launch((q, k, v, out, norms, grad, *gradients), Pattern.decode(pattern), scale).run()
    return gradients


def forward_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(*q.shape[:-1], 2, dtype=torch.float32)


def backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.pattern, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *backward_op(*ctx.saved_tensors, grad, ctx.pattern, ctx.scale), None, None


forward_op.register_fake(forward_outputs)
backward_op.register_fake(backward_outputs)
forward_op.register_autograd(_gradients, setup_context=_save)


def forward_launch(
    tensors: Sequence[Tensor], pattern: Pattern, scale: float | None, config: Config | None = None
) -> Launch:
    """`tensors` are those of `attention_forward`."""
    q, k = tensors[:2]
    config = config or _default_config(pattern, q, k.shape[1], is_backward=False)
    return _launch(attention_forward, tensors, q.shape[1], pattern, scale, config)


def backward_launch(
    tensors: Sequence[Tensor], pattern: Pattern, scale: float | None, config: Config | None = None
) -> Launch:
    """`tensors` are those of `attention_backward`."""
    frames, grad = tensors[1].shape[1], tensors[5]
    config = config or _default_config(pattern, grad, frames, is_backward=True)
    if pattern.is_temporal and frames <= config.block_m:
        without_outputs = *tensors[:3], *tensors[5:]
        return _launch(short_temporal_backward, without_outputs, frames, pattern, scale, config)
    return _launch(attention_backward, tensors, frames, pattern, scale, config)


def _launch(
    kernel: object,
    tensors: Sequence[Tensor],
    owned_frames: int,
    pattern: Pattern,
    scale: float | None,
    config: Config,
) -> Launch:
    q, frames = tensors[0], tensors[1].shape[1]
    shape = _geometry(pattern, q, score_scale(q, scale), config)
    programs = q.shape[0] * ceil_div(owned_frames, shape.span) * shape.tiles * shape.heads
    times = frames - q.shape[1], frames, min(pattern.window or frames, frames)
    arguments = *(strided(tensor, 4) for tensor in tensors), *times, constants(shape)
    return Launch(kernel, programs, arguments, config, q.device)


def _default_config(pattern: Pattern, q: Tensor, frames: int, *, is_backward: bool) -> Config:
    """Small tiles that spill nothing on sm_80 and sm_90. None has been timed."""
    width = padded(q.shape[-1])
    if q.element_size() == 4:
        # Exact float32 products run outside the tensor cores, with their operands in registers.
        return Config(16, 16, 2 if width == 16 else 4 if width <= 64 else 8)
    wide = 2 if width > 64 else 1
    # Narrow heads get fewer warps, so that each thread still has 16 bytes to load.
    most = width // 8
    if pattern.is_temporal:
        if frames <= 16 or (frames > 32 and width == 16):
            return Config(16, 16, wide)
        return Config(32, 32, min(2 * wide, most // 2))
    if pattern.is_global:
        return Config(64, 32, 4 * wide, 2) if is_backward else Config(64, 64 // wide, 4, 2)
    if is_backward:
        return Config(32, 32, min(4, most))
    # On two warps, space-time attention with heads of 64 takes every register, or spills.
    return Config(32, 64 // wide, 4 if width == 64 and not pattern.shared else 2 * wide, 2)


class Geometry(NamedTuple):
    """The constants of a kernel. Batch, frames and window are not among them."""

    temporal: bool
    causal: bool
    shared: bool
    heads: int
    width: int
    scale: float
    patches: int
    offset: int  # where token 0 is stored
    first_register: int
    registers_end: int
    rows: int
    cols: int
    radius: int
    block_m: int  # slots of a tile
    block_n: int  # slots of a block that it meets
    block_d: int
    span: int  # frames of a tile
    tiles: int  # in a span: those of patches, then those of registers
    patch_tiles: int
    tiles_across: int
    tile_rows: int
    tile_cols: int
    halo_rows: int
    halo_cols: int
    patch_keys: int  # that a tile of patches meets in a frame
    patch_steps: int
    registers_see_from: int
    registers_see_to: int
    register_steps: int


def _geometry(pattern: Pattern, q: Tensor, scale: float, config: Config) -> Geometry:
    _, _, tokens, heads, width = q.shape
    block_m, block_n = config.block_m, config.block_n
    registers = tokens - pattern.patches
    # As square as powers of two allow, which makes the halo smallest; thin grids get thin tiles.
    tile_rows = 1 << (block_m.bit_length() - 1) // 2
    while tile_rows >= 2 * pattern.rows > 0:
        tile_rows //= 2
    while block_m // tile_rows >= 2 * pattern.cols > 0 and tile_rows < pattern.rows:
        tile_rows *= 2
    tile_cols = block_m // tile_rows
    halo_rows = min(tile_rows + 2 * pattern.radius, pattern.rows)
    halo_cols = min(tile_cols + 2 * pattern.radius, pattern.cols)
    tiles_across = ceil_div(pattern.cols, tile_cols)
    patch_tiles = ceil_div(pattern.rows, tile_rows) * tiles_across
    patch_keys = halo_rows * halo_cols + (registers if pattern.shared else 0)
    own = range(-pattern.offset, 0) if pattern.offset else range(pattern.patches, tokens)
    seen = range(-pattern.offset, tokens - pattern.offset) if pattern.shared else own
    return Geometry(
        temporal=pattern.is_temporal,
        causal=pattern.causal,
        shared=pattern.shared,
        heads=heads,
        width=width,
        scale=scale,
        patches=pattern.patches,
        offset=pattern.offset,
        first_register=own.start,
        registers_end=own.stop,
        rows=pattern.rows,
        cols=pattern.cols,
        radius=pattern.radius,
        block_m=block_m,
        block_n=block_n,
        block_d=padded(width),
        span=block_m if pattern.is_temporal else 1,
        tiles=tokens if pattern.is_temporal else patch_tiles + ceil_div(registers, block_m),
        patch_tiles=patch_tiles,
        tiles_across=tiles_across,
        tile_rows=tile_rows,
        tile_cols=tile_cols,
        halo_rows=halo_rows,
        halo_cols=halo_cols,
        patch_keys=patch_keys,
        patch_steps=ceil_div(patch_keys, block_n),
        registers_see_from=seen.start,
        registers_see_to=seen.stop,
        register_steps=ceil_div(len(seen), block_n),
    )


@triton.jit(do_not_specialize=["first", "frames", "window"])
def attention_forward(q, k, v, out, norms, first, frames, window, G: tl.constexpr):
    clip, start, tile, head = _locate(first, frames, G)
    frame, token, valid = _own(start, tile, frames, G)
    queries = _load(q, clip, frame - first, token, head, valid, G)
    top = tl.full([G.block_m], FLOOR, tl.float32)
    total = tl.zeros([G.block_m], tl.float32)
    result = tl.zeros([G.block_m, G.block_d], tl.float32)
    low, high = _frames_seen(start, frames, window, G)
    for step in range(_steps(tile, low, high, G)):
        k_frame, k_token, k_valid = _other(tile, step, low, high, G)
        keys = _load(k, clip, k_frame, k_token, head, k_valid, G)
        values = _load(v, clip, k_frame, k_token, head, k_valid, G)
        seen = _sees(frame[:, None] - k_frame[None, :], token, k_token, window, G)
        scores = _scores(queries, keys, seen & k_valid[None, :], G)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        result = _dot(weights.to(values.dtype), values, result * shrink[:, None])
        top = new_top
    share = 1.0 / tl.where(valid, total, 1.0)
    _store(out, clip, frame - first, token, head, valid, result * share[:, None], G)
    # Two numbers and not one log-sum, whose rounding would grow with the scores.
    kept = _rows(norms, clip, frame - first, token, head, G)
    tl.store(kept, top, valid)
    tl.store(kept + 1, share, valid)


@triton.jit(do_not_specialize=["first", "frames", "window"])
def attention_backward(
    q, k, v, out, norms, grad, dq, dk, dv, first, frames, window, G: tl.constexpr
):
    """The tile as queries, then as keys. Each gradient is written once, with no atomics."""
    clip, start, tile, head = _locate(0, frames, G)
    frame, token, valid = _own(start, tile, frames, G)

    asks = valid & (frame >= first)
    queries = _load(q, clip, frame - first, token, head, asks, G)
    douts, top, share, mean = _upstream(grad, out, norms, clip, frame - first, token, head, asks, G)
    dqueries = tl.zeros([G.block_m, G.block_d], tl.float32)
    low, high = _frames_seen(start, frames, window, G)
    has_queries = tl.minimum(start + G.span, frames) > first
    for step in range(tl.where(has_queries, _steps(tile, low, high, G), 0)):
        k_frame, k_token, k_valid = _other(tile, step, low, high, G)
        keys = _load(k, clip, k_frame, k_token, head, k_valid, G)
        values = _load(v, clip, k_frame, k_token, head, k_valid, G)
        seen = _sees(frame[:, None] - k_frame[None, :], token, k_token, window, G)
        scores = _scores(queries, keys, seen & asks[:, None] & k_valid[None, :], G)
        weights = tl.exp2(scores - top[:, None]) * share[:, None]
        dscores = weights * (_dot(douts, tl.trans(values), None) - mean[:, None])
        dqueries = _dot(dscores.to(keys.dtype), keys, dqueries)
    _store(dq, clip, frame - first, token, head, asks, dqueries * G.scale, G)

    keys = _load(k, clip, frame, token, head, valid, G)
    values = _load(v, clip, frame, token, head, valid, G)
    dkeys = tl.zeros([G.block_m, G.block_d], tl.float32)
    dvalues = tl.zeros([G.block_m, G.block_d], tl.float32)
    low, high = _frames_seeing(start, first, frames, window, G)
    for step in range(_steps(tile, low, high, G)):
        q_frame, q_token, q_valid = _other(tile, step, low, high, G)
        their_queries = _load(q, clip, q_frame - first, q_token, head, q_valid, G)
        their_douts, their_top, their_share, their_mean = _upstream(
            grad, out, norms, clip, q_frame - first, q_token, head, q_valid, G
        )
        seen = _sees(q_frame[None, :] - frame[:, None], token, q_token, window, G)
        scores = _scores(keys, their_queries, seen & valid[:, None] & q_valid[None, :], G)
        weights = tl.exp2(scores - their_top[None, :]) * their_share[None, :]
        dvalues = _dot(weights.to(keys.dtype), their_douts, dvalues)
        dscores = weights * (_dot(values, tl.trans(their_douts), None) - their_mean[None, :])
        dkeys = _dot(dscores.to(keys.dtype), their_queries, dkeys)
    _store(dk, clip, frame, token, head, valid, dkeys * G.scale, G)
    _store(dv, clip, frame, token, head, valid, dvalues, G)


@triton.jit(do_not_specialize=["first", "frames", "window"])
def short_temporal_backward(q, k, v, grad, dq, dk, dv, first, frames, window, G: tl.constexpr):
    """All frames fit in one tile: four reads, three writes, and nothing kept from the forward."""
    clip, start, tile, head = _locate(0, frames, G)
    frame, token, valid = _own(start, tile, frames, G)
    asks = valid & (frame >= first)
    queries = _load(q, clip, frame - first, token, head, asks, G)
    keys = _load(k, clip, frame, token, head, valid, G)
    values = _load(v, clip, frame, token, head, valid, G)
    douts = _load(grad, clip, frame - first, token, head, asks, G)
    seen = _sees(frame[:, None] - frame[None, :], token, token, window, G)
    if not G.causal:  # or else the slots past the last frame are hidden already
        seen &= valid[None, :]
    scores = _scores(queries, keys, seen & asks[:, None], G)
    weights = tl.exp2(scores - tl.maximum(tl.max(scores, 1), FLOOR)[:, None])
    weights /= tl.where(asks, tl.sum(weights, 1), 1.0)[:, None]
    dweights = _dot(douts, tl.trans(values), None)
    dscores = (weights * (dweights - tl.sum(weights * dweights, 1)[:, None])).to(keys.dtype)
    dvalues = _dot(tl.trans(weights.to(keys.dtype)), douts, None)
    _store(dv, clip, frame, token, head, valid, dvalues, G)
    _store(dq, clip, frame - first, token, head, asks, _dot(dscores, keys, None) * G.scale, G)
    _store(dk, clip, frame, token, head, valid, _dot(tl.trans(dscores), queries, None) * G.scale, G)


@triton.jit
def _locate(first, frames, G: tl.constexpr):
    """The grid has one axis, as the others end at 65,535. Neighbours in it read adjacent memory."""
    program = tl.program_id(0)
    rest = program // (G.heads * G.tiles)
    spans = tl.cdiv(frames - first, G.span)
    start = first + rest % spans * G.span
    return rest // spans, start, program // G.heads % G.tiles, program % G.heads


@triton.jit
def _own(start, tile, frames, G: tl.constexpr):
    """Frame, token and validity of each of the tile's slots."""
    slot = tl.arange(0, G.block_m)
    if G.temporal:
        frame, token = start + slot, tile + tl.zeros_like(slot)
        valid = frame < frames
    else:
        frame = start + tl.zeros_like(slot)
        token = G.first_register + (tile - G.patch_tiles) * G.block_m + slot
        valid = token < G.registers_end
        if G.patches > 0:
            row = tile // G.tiles_across * G.tile_rows + slot // G.tile_cols
            col = tile % G.tiles_across * G.tile_cols + slot % G.tile_cols
            token = tl.where(tile < G.patch_tiles, row * G.cols + col, token)
            valid = tl.where(tile < G.patch_tiles, (row < G.rows) & (col < G.cols), valid)
    return frame, token, valid


@triton.jit
def _frames_seen(start, frames, window, G: tl.constexpr):
    """The range of frames whose keys the tile's queries see."""
    end = start + G.span
    if not G.causal:
        end += window - 1
    return tl.maximum(start - window + 1, 0), tl.minimum(end, frames)


@triton.jit
def _frames_seeing(start, first, frames, window, G: tl.constexpr):
    """The range of frames whose queries see the tile's keys."""
    begin = start
    if not G.causal:
        begin -= window - 1
    return tl.maximum(begin, first), tl.minimum(start + G.span + window - 1, frames)


@triton.jit
def _steps(tile, low, high, G: tl.constexpr):
    """How many blocks the tile meets in frames `low` to `high`."""
    if G.temporal:  # noqa: SIM108 - only a statement keeps the other branch from being compiled
        steps = tl.cdiv(high - low, G.block_n)
    else:
        steps = (high - low) * _steps_a_frame(tile, G)
    return tl.maximum(steps, 0)


@triton.jit
def _steps_a_frame(tile, G: tl.constexpr):
    return tl.where(tile < G.patch_tiles, G.patch_steps, G.register_steps)


@triton.jit
def _other(tile, step, low, high, G: tl.constexpr):
    """Like `_own`, for one block that the tile meets: its halo, then any shared registers."""
    slot = tl.arange(0, G.block_n)
    if G.temporal:
        frame, token = low + step * G.block_n + slot, tile + tl.zeros_like(slot)
        valid = frame < high
    else:
        per_frame = _steps_a_frame(tile, G)
        frame = low + step // per_frame + tl.zeros_like(slot)
        slot += step % per_frame * G.block_n
        token = G.registers_see_from + slot
        valid = token < G.registers_see_to
        if G.patches > 0:
            # The halo slides to stay inside the grid, and `_sees` hides what that brings in.
            top = tile // G.tiles_across * G.tile_rows - G.radius
            left = tile % G.tiles_across * G.tile_cols - G.radius
            row = tl.minimum(tl.maximum(top, 0), G.rows - G.halo_rows) + slot // G.halo_cols
            col = tl.minimum(tl.maximum(left, 0), G.cols - G.halo_cols) + slot % G.halo_cols
            past = slot - G.halo_rows * G.halo_cols
            nearby = tl.where(past < 0, row * G.cols + col, G.first_register + past)
            token = tl.where(tile < G.patch_tiles, nearby, token)
            valid = tl.where(tile < G.patch_tiles, slot < G.patch_keys, valid)
    return frame, token, valid


@triton.jit
def _sees(age, own, other, window, G: tl.constexpr):
    """Outside temporal attention the walk visits only frames in sight, so `age` is not needed."""
    own, other = own[:, None], other[None, :]
    if G.temporal:
        if G.causal:  # noqa: SIM108 - as in `_steps`
            seen = (age >= 0) & (age < window)
        else:
            seen = tl.abs(age) < window
    elif G.patches > 0:
        near = tl.abs(own // G.cols - other // G.cols) <= G.radius
        near &= tl.abs(own % G.cols - other % G.cols) <= G.radius
        if G.shared:
            seen = near | ~_is_patch(own, G) | ~_is_patch(other, G)
        else:
            seen = (near & _is_patch(own, G) & _is_patch(other, G)) | (own == other)
    else:
        seen = tl.full(age.shape, 1, tl.int1)
    return seen


@triton.jit
def _is_patch(token, G: tl.constexpr):
    return token >= 0 if G.offset > 0 else token < G.patches


@triton.jit
def _scores(own, other, seen, G: tl.constexpr):
    return tl.where(seen, _dot(own, tl.trans(other), None) * (G.scale * LOG2_E), float("-inf"))


@triton.jit
def _upstream(grad, out, norms, clip, frame, token, head, valid, G: tl.constexpr):
    """Of some queries: the output's gradient, the softmax's norms, the weights' mean gradient."""
    douts = _load(grad, clip, frame, token, head, valid, G)
    outs = _load(out, clip, frame, token, head, valid, G)
    kept = _rows(norms, clip, frame, token, head, G)
    top, share = tl.load(kept, valid, 0.0), tl.load(kept + 1, valid, 0.0)
    return douts, top, share, tl.sum(douts.to(tl.float32) * outs.to(tl.float32), 1)


@triton.jit
def _dot(a, b, total):
    # The default would round float32 inputs to 10 bits.
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _rows(tensor, clip, frame, token, head, G: tl.constexpr):
    base = tensor[0] + clip.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[4]
    if G.offset > 0:
        base += tl.cast(tensor[3], tl.int64) * G.offset
    return base + (frame.to(tl.int64) * tensor[2] + token.to(tl.int64) * tensor[3])


@triton.jit
def _load(tensor, clip, frame, token, head, valid, G: tl.constexpr):
    channel = tl.arange(0, G.block_d)[None, :]
    pointers = _rows(tensor, clip, frame, token, head, G)[:, None] + channel
    return tl.load(pointers, valid[:, None] & (channel < G.width), 0.0)


@triton.jit
def _store(tensor, clip, frame, token, head, valid, values, G: tl.constexpr):
    channel = tl.arange(0, G.block_d)[None, :]
    pointers = _rows(tensor, clip, frame, token, head, G)[:, None] + channel
    tl.store(pointers, values, valid[:, None] & (channel < G.width))
