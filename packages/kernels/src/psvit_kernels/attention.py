"""The three attentions.

q is (B, Tq, S, H, D) and k and v are (B, Tk, S, H, D), with any strides. If Tq < Tk, q holds the
last frames, as in cached decoding. Scores are scaled by D ** -0.5. The result has q's shape.
"""

from torch import Tensor

from psvit_kernels import reference, torch_attention
from psvit_kernels.checks import check_attention, compute_dtype
from psvit_kernels.choice import Backend, choose_attention
from psvit_kernels.fused import attention as fused
from psvit_kernels.pattern import Pattern, spacetime_pattern, spatial_pattern, temporal_pattern


def temporal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: int | None = None, backend: Backend = "auto"
) -> Tensor:
    """Each token attends to itself in its own and earlier frames, the last `window` if given."""
    check_attention(q, k, v)
    return _attend(q, k, v, temporal_pattern(window), backend)


def spatial_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each token attends within its frame: to all of it, or to patches within `radius`.

    `radius` counts rows and columns, so 1 is a 3x3 neighbourhood, cut off at the borders.
    Registers see and are seen by the whole frame.
    """
    check_attention(q, k, v)
    return _attend(q, k, v, spatial_pattern(q.shape[2], grid, radius), backend)


def spacetime_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None,
    window: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each patch attends to those within `radius` in its own and earlier frames, in one softmax.

    A register sees only its own past. With `radius=None`, every token sees all of those frames.
    """
    check_attention(q, k, v)
    return _attend(q, k, v, spacetime_pattern(q.shape[2], grid, radius, window), backend)


def _attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, backend: Backend) -> Tensor:
    choice = choose_attention(q, k, pattern, backend)
    dtype = compute_dtype(q)
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if choice.backend == "reference":
        return reference.attention(q, k, v, pattern)
    unseen = k.shape[1] - pattern.frames_seen(q.shape[1], k.shape[1])
    if unseen:
        k, v = k[:, unseen:], v[:, unseen:]
    if choice.backend == "triton":
        return fused.attention(q, k, v, pattern)
    return torch_attention.run(choice.path, q, k, v, pattern)
