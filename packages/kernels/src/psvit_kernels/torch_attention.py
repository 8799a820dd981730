"""Attention in plain torch. Every path expects k and v cut to the frames that q sees."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from psvit_kernels import chunked_attention
from psvit_kernels.checks import is_traced, needs_gradient
from psvit_kernels.pattern import Pattern, score_scale

# 7 divides the 14 and 28 patches a side of a ViT, so its tiles have no spare slots.
TILES = {
    f"tiles {rows}x{cols}": (rows, cols)
    for rows, cols in ((1, 2), (2, 2), (2, 7), (4, 4), (7, 7), (8, 8))
}
LARGEST_KEPT_MASK = 2**20  # elements; beyond that, building it is a small share of the work
MOST_PROGRAMS = 65_535  # SDPA's GPU kernels put batch and heads on grid axes that end here


def run(
    path: str, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float | None
) -> Tensor:
    if path == "sdpa":
        return sdpa(q, k, v, pattern, scale)
    if path == "one frame":
        return one_frame(q, k, v, scale)
    tile = () if path == "chunked" else TILES[path]
    return chunked_attention.attention(q, k, v, pattern, scale, tile)


def sdpa(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float | None) -> Tensor:
    if q.is_cpu and q.element_size() < 4 and _is_faster_in_float32(q, k, v, pattern):
        with torch.autocast("cpu", enabled=False):
            return sdpa(q.float(), k.float(), v.float(), pattern, scale).to(q.dtype)
    shape, axis = q.shape, 2 if pattern.is_temporal else 0 if pattern.window == 1 else 1
    frames = shape[1], k.shape[1]
    is_whole = frames[0] == frames[1] <= (pattern.window or frames[1])
    if q.is_cpu and pattern.is_temporal and pattern.causal and is_whole:
        bias, is_causal = None, True  # on a CPU, a triangle is cheaper as a flag than as a mask
    else:
        bias, is_causal = _bias(pattern, frames, q), False
    q, k, v = (x.flatten(axis, axis + 1).transpose(1, 2) for x in (q, k, v))
    out = _in_pieces(q, k, v, attn_mask=bias, is_causal=is_causal, scale=scale)
    return out.transpose(1, 2).reshape(shape)


def _is_faster_in_float32(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> bool:
    """On a CPU, SDPA's backward pass is up to ten times slower in half precision.

    In a forward pass in bfloat16, the copies pay only for temporal attention with narrow heads.
    """
    if needs_gradient(q, k, v) or q.dtype != torch.bfloat16:
        return True
    return pattern.is_temporal and q.shape[-1] < 64


def one_frame(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Temporal attention for one query frame, by broadcasting, so that the cache is not moved."""
    if q.element_size() < 4:
        with torch.autocast(q.device.type, enabled=False):
            return one_frame(q.float(), k.float(), v.float(), scale).to(q.dtype)
    # Matrix products take both sums faster than sum() does.
    scores = (q * k) @ q.new_full(q.shape[-1:], score_scale(q, scale))
    weighted = (scores.softmax(1).unsqueeze(-1) * v).flatten(2)
    return torch.bmm(q.new_ones(k.shape[0], 1, k.shape[1]), weighted).view(q.shape)


def _in_pieces(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    for axis in (0, 1):
        if q.shape[axis] > MOST_PROGRAMS:
            pieces = zip(*(x.split(MOST_PROGRAMS, axis) for x in (q, k, v)), strict=True)
            return torch.cat([_in_pieces(a, b, c, **options) for a, b, c in pieces], axis)
    return scaled_dot_product_attention(q, k, v, **options)


def _bias(pattern: Pattern, frames: tuple[int, int], q: Tensor) -> Tensor | None:
    """The mask as SDPA would convert it, 0 or -inf; None if it hides nothing."""
    if pattern.window == 1 and not pattern.is_temporal:
        frames = 1, 1  # each frame is a sequence of its own
    if not pattern.patches and not pattern.hides_frames(*frames):
        return None
    tokens = 1 if pattern.is_temporal else q.shape[2]
    # A mask made during tracing or CUDA graph capture must not outlive it.
    is_small = frames[0] * frames[1] * tokens**2 <= LARGEST_KEPT_MASK
    is_kept = q.is_cpu and not is_traced(q) and is_small
    return (_kept_bias if is_kept else _new_bias)(pattern, frames, tokens, q.dtype, q.device)


def _new_bias(
    pattern: Pattern, frames: tuple[int, int], tokens: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A sum of two small biases, so that the large one takes a single pass."""
    masks = pattern.frame_mask(*frames, device), pattern.token_mask(tokens, device)
    zero = torch.zeros((), dtype=dtype, device=device)
    in_time, in_space = (zero.where(mask, -torch.inf) for mask in masks)
    if frames == (1, 1):
        return in_space
    return (in_time[:, None, :, None] + in_space[:, None]).view(-1, frames[1] * tokens)


@functools.lru_cache(maxsize=32)
def _kept_bias(*arguments: Any) -> Tensor:
    # A backward pass may need it later, and cannot save a tensor made in inference mode.
    with torch.inference_mode(False):
        return _new_bias(*arguments)
