"""Attention weights, for analysis. Plain torch; hidden keys have weight exactly zero."""

import torch
from torch import Tensor

from psvit_kernels import reference
from psvit_kernels.checks import check_attention
from psvit_kernels.pattern import spacetime_pattern, spatial_pattern, temporal_pattern


def temporal_attention_weights(q: Tensor, k: Tensor, *, window: int | None = None) -> Tensor:
    """(B, S, H, Tq, Tk): for each token, the weight of a query frame on a key frame."""
    check_attention(q, k)
    visible = temporal_pattern(window).frame_mask(q.shape[1], k.shape[1], q.device)
    return _masked_softmax("btshd,bushd->bshtu", q, k, visible)


def spatial_attention_weights(
    q: Tensor, k: Tensor, *, grid: tuple[int, int], radius: int | None = None
) -> Tensor:
    """(B, Tq, H, S, S): in each frame, the weight of a query token on a key token."""
    check_attention(q, k)
    visible = spatial_pattern(q.shape[2], grid, radius).token_mask(q.shape[2], q.device)
    return _masked_softmax("btshd,btrhd->bthsr", q, k[:, -q.shape[1] :], visible)


def spacetime_attention_weights(
    q: Tensor, k: Tensor, *, grid: tuple[int, int], radius: int | None, window: int | None = None
) -> Tensor:
    """(B, H, Tq, S, Tk, S): query frame and token, then key frame and token. It is dense."""
    check_attention(q, k)
    return reference.attention_weights(q, k, spacetime_pattern(q.shape[2], grid, radius, window))


def _masked_softmax(product: str, q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
    scores: Tensor = torch.einsum(product, q, k) * q.shape[-1] ** -0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)
