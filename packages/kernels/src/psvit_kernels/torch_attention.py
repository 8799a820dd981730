"""Attention in plain torch. Every path expects k and v cut to the frames that q sees."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from psvit_kernels.cpu import attention as chunked
from psvit_kernels.pattern import Pattern

TILES = {"chunked": (), "tiles 1x2": (1, 2), "tiles 2x2": (2, 2), "tiles 4x4": (4, 4)}
MOST_PROGRAMS = 65_535  # SDPA's GPU kernels put batch and heads on grid axes that end here


def run(path: str, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Tensor:
    if path == "sdpa":
        return sdpa(q, k, v, pattern)
    if path == "one frame":
        return one_frame(q, k, v)
    return chunked.attention(q, k, v, pattern, TILES[path])


def sdpa(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Tensor:
    shape, q_frames, k_frames = q.shape, q.shape[1], k.shape[1]
    in_time = None if q_frames == 1 else pattern.frame_mask(q_frames, k_frames, q.device)
    if pattern.is_temporal:
        axes, mask = (2, 3), in_time
    elif pattern.window == 1:
        axes, mask = (0, 1), None if pattern.is_global else pattern.token_mask(shape[2], q.device)
    elif pattern.is_global and in_time is None:
        axes, mask = (1, 2), None
    else:
        axes, mask = (1, 2), pattern.token_mask(shape[2], q.device).repeat(q_frames, k_frames)
        if in_time is not None:
            mask &= in_time.repeat_interleave(shape[2], 0).repeat_interleave(shape[2], 1)
    q, k, v = (x.flatten(*axes).transpose(1, 2) for x in (q, k, v))
    return _in_pieces(q, k, v, mask).transpose(1, 2).reshape(shape)


def one_frame(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Temporal attention for one query frame, by broadcasting, so that the cache is not moved."""
    dtype, width = q.dtype, q.shape[-1]
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v))
        # A matrix-vector product sums short rows several times faster than sum() does.
        scores = (q * k) @ q.new_full((width,), width**-0.5)
        return (scores.softmax(1)[..., None] * v).sum(1, keepdim=True).to(dtype)


def _in_pieces(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    for axis in (0, 1):
        if q.shape[axis] > MOST_PROGRAMS:
            pieces = zip(*(x.split(MOST_PROGRAMS, axis) for x in (q, k, v)), strict=True)
            return torch.cat([_in_pieces(a, b, c, mask) for a, b, c in pieces], axis)
    return scaled_dot_product_attention(q, k, v, mask)
