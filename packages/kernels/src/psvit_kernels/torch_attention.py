"""Attention in plain torch. Every path expects k and v cut to the frames that q sees."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from psvit_kernels import chunked_attention
from psvit_kernels.pattern import Pattern

TILES = {"chunked": (), "tiles 1x2": (1, 2), "tiles 2x2": (2, 2), "tiles 4x4": (4, 4)}
LARGEST_KEPT_MASK = 2**20  # elements; beyond that, building it is a small share of the work
MOST_PROGRAMS = 65_535  # SDPA's GPU kernels put batch and heads on grid axes that end here


def run(path: str, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Tensor:
    if path == "sdpa":
        return sdpa(q, k, v, pattern)
    if path == "one frame":
        return one_frame(q, k, v)
    return chunked_attention.attention(q, k, v, pattern, TILES[path])


def sdpa(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Tensor:
    if q.is_cpu and q.element_size() < 4:
        # In half precision, its backward pass on a CPU is up to ten times slower at these sizes.
        with torch.autocast("cpu", enabled=False):
            return sdpa(q.float(), k.float(), v.float(), pattern).to(q.dtype)
    shape, axis = q.shape, 2 if pattern.is_temporal else 0 if pattern.window == 1 else 1
    sizes = shape[1], k.shape[1], shape[2]
    # A mask made during tracing or CUDA graph capture must not outlive it.
    is_plain = q.is_cpu and not torch.compiler.is_compiling() and type(q) is Tensor
    q, k, v = (x.flatten(axis, axis + 1).transpose(1, 2) for x in (q, k, v))
    is_kept = is_plain and q.shape[2] * k.shape[2] <= LARGEST_KEPT_MASK
    bias = (_kept_bias if is_kept else _bias)(pattern, sizes, q.dtype, q.device)
    return _in_pieces(q, k, v, bias).transpose(1, 2).reshape(shape)


def one_frame(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Temporal attention for one query frame, by broadcasting, so that the cache is not moved."""
    if q.element_size() < 4:
        with torch.autocast(q.device.type, enabled=False):
            return one_frame(q.float(), k.float(), v.float()).to(q.dtype)
    # Matrix products take both sums faster than sum() does.
    scores = (q * k) @ q.new_full(q.shape[-1:], q.shape[-1] ** -0.5)
    weighted = (scores.softmax(1).unsqueeze(-1) * v).flatten(2)
    return torch.bmm(q.new_ones(k.shape[0], 1, k.shape[1]), weighted).view(q.shape)


def _in_pieces(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    for axis in (0, 1):
        if q.shape[axis] > MOST_PROGRAMS:
            pieces = zip(*(x.split(MOST_PROGRAMS, axis) for x in (q, k, v)), strict=True)
            return torch.cat([_in_pieces(a, b, c, mask) for a, b, c in pieces], axis)
    return scaled_dot_product_attention(q, k, v, mask)


def _bias(
    pattern: Pattern, sizes: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> Tensor | None:
    """The mask as SDPA would convert it, 0 or -inf; None if it hides nothing."""
    q_frames, k_frames, tokens = sizes
    in_one_frame = pattern.window == 1 and not pattern.is_temporal
    if not pattern.patches and (q_frames == 1 or in_one_frame):
        return None
    if in_one_frame:
        mask = pattern.token_mask(tokens, device)
    else:
        mask = pattern.frame_mask(q_frames, k_frames, device)
        if not pattern.is_temporal:
            mask = mask[:, None, :, None] & pattern.token_mask(tokens, device)[:, None]
            mask = mask.reshape(q_frames * tokens, k_frames * tokens)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)


@functools.lru_cache(maxsize=32)
def _kept_bias(*arguments: Any) -> Tensor | None:
    # A backward pass may need it later, and cannot save a tensor made in inference mode.
    with torch.inference_mode(False):
        return _bias(*arguments)
