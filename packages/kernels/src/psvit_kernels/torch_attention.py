"""Attention in plain torch. Every path expects k and v cut to the frames that q sees."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from psvit_kernels.pattern import Pattern


def sdpa(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Tensor:
    frames = pattern.frame_mask(q.shape[1], k.shape[1], q.device)
    if pattern.is_temporal:
        return _attend(q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3), frames).reshape(q.shape)
    tokens = pattern.token_mask(q.shape[2], q.device)
    if pattern.window == 1:
        mask = None if pattern.is_global else tokens
        return _attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), mask).reshape(q.shape)
    mask = torch.kron(frames, tokens)
    return _attend(q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2), mask).reshape(q.shape)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


PATHS = {"sdpa": sdpa}
