"""The attention kernels as registered operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from psvit_kernels.pattern import Pattern


def attention(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Tensor:
    out: Tensor = forward_op(q, k, v, pattern.encode())[0]
    return out


@torch.library.custom_op("psvit_kernels::fused_attention", mutates_args=())
def forward_op(q: Tensor, k: Tensor, v: Tensor, pattern: Sequence[int]) -> tuple[Tensor, Tensor]:
    from psvit_kernels.fused import attention_launches

    outputs = forward_outputs(q)
    attention_launches.forward((q, k, v), outputs, Pattern.decode(pattern)).run()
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
) -> tuple[Tensor, Tensor, Tensor]:
    from psvit_kernels.fused import attention_launches

    gradients, sight = backward_outputs(q, k, v), Pattern.decode(pattern)
    attention_launches.backward((q, k, v), (out, norms), grad, gradients, sight).run()
    return gradients


def forward_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(*q.shape[:-1], 2, dtype=torch.float32)


def backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.pattern = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *backward_op(*ctx.saved_tensors, grad, ctx.pattern), None


forward_op.register_fake(forward_outputs)
backward_op.register_fake(backward_outputs)
forward_op.register_autograd(_gradients, setup_context=_save)
