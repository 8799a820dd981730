"""The operator, with its backward pass written out.

Video makes many tiny attention problems. SDPA pays a fixed cost for each, and whole-tensor matmul
and softmax pay for a dozen full-size temporaries. Here a chunk is read once, stays in cache and
is written once, in both directions. Half precision is computed in float32. Every product writes
to a given tensor, which autocast leaves alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from psvit_kernels.cpu.layout import Layout, cached_layout, problem_sizes
from psvit_kernels.pattern import Pattern

CHUNK_ELEMENTS = 250_000  # of a chunk's largest temporary, for each thread


def attention(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, tile: Sequence[int]) -> Tensor:
    """`tile` is the rows and columns of a tile of queries, or () for no tiles."""
    keep = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    shape = q.shape
    if pattern.window == 1:
        q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
    # The dispatcher's toll on a Python operator shows at these sizes, so only tracing pays it.
    is_traced = torch.compiler.is_compiling() or type(q) is not Tensor
    run: Any = forward_op if is_traced else _Eager.apply
    out: Tensor = run(q, k, v, pattern.encode(), tile, keep)[0]
    return out.view(shape) if pattern.window == 1 else out


def _forward(
    q: Tensor, k: Tensor, v: Tensor, pattern: Sequence[int], tile: Sequence[int], keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The result; if `keep`, the weights of every chunk; and the chunk size that ordered them."""
    layout, scale, used = _layout(q, k, pattern, tile), q.shape[-1] ** -0.5, 0
    out, kept, elements = _allocate(q, layout.sizes if keep else [])
    elements.fill_(CHUNK_ELEMENTS * torch.get_num_threads())
    for chunk in layout.chunks(q.shape, int(elements)):
        inputs = layout.queries.gather(q[chunk]), *(layout.keys.gather(x[chunk]) for x in (k, v))
        results = []
        for bias, queries, keys, values in zip(layout.biases, *inputs, strict=True):
            shape = len(queries), *bias.shape[1:]
            scores = torch.bmm(queries, keys.mT, out=keys.new_empty(shape))
            by_head = scores.view(-1, *bias.shape)
            torch.add(bias, by_head, alpha=scale, out=by_head)
            weights = kept[used : used + scores.numel()].view(shape) if keep else scores
            used += scores.numel()
            torch.softmax(scores, -1, out=weights)
            results.append(torch.bmm(weights, values, out=queries))
        layout.queries.scatter(results, out[chunk])
    return out, kept, elements


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kept: Tensor,
    elements: Tensor,
    pattern: Sequence[int],
    tile: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _backward_outputs(grad, q, k, v)
    layout, scale, used = _layout(q, k, pattern, tile), q.shape[-1] ** -0.5, 0
    for chunk in layout.chunks(q.shape, int(elements)):
        douts, qs = (layout.queries.gather(x[chunk]) for x in (grad, q))
        ks, vs = (layout.keys.gather(x[chunk]) for x in (k, v))
        # Each gradient overwrites a buffer that is no longer needed and is still in cache.
        for dout, queries, keys, values in zip(douts, qs, ks, vs, strict=True):
            shape = len(queries), queries.shape[1], keys.shape[1]
            dweights = torch.bmm(dout, values.mT, out=keys.new_empty(shape))
            weights = kept[used : used + dweights.numel()].view(shape)
            used += dweights.numel()
            torch.bmm(weights.mT, dout, out=values)
            dscores = torch._softmax_backward_data(dweights, weights, -1, weights.dtype)
            dout.baddbmm_(dscores, keys, beta=0, alpha=scale)
            keys.baddbmm_(dscores.mT, queries, beta=0, alpha=scale)
        layout.queries.scatter(douts, dq[chunk])
        layout.keys.scatter(ks, dk[chunk])
        layout.keys.scatter(vs, dv[chunk])
    return dq, dk, dv


def _layout(q: Tensor, k: Tensor, pattern: Sequence[int], tile: Sequence[int]) -> Layout:
    frames = q.shape[1], k.shape[1]
    dtype = torch.promote_types(q.dtype, torch.float32)
    return cached_layout(Pattern.decode(pattern), tuple(tile), frames, q.shape[2], dtype)


def _allocate(q: Tensor, sizes: list[tuple[int, int, int]]) -> tuple[Tensor, Tensor, Tensor]:
    weights = q.shape[0] * q.shape[3] * sum(count * rows * cols for count, rows, cols in sizes)
    kept = q.new_empty(weights, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(q.shape), kept, q.new_empty((), dtype=torch.int64)


def _forward_outputs(
    q: Tensor, k: Tensor, v: Tensor, pattern: Sequence[int], tile: Sequence[int], keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    sizes = problem_sizes(Pattern.decode(pattern), tile, (q.shape[1], k.shape[1]), q.shape[2])
    return _allocate(q, sizes if keep else [])


def _backward_outputs(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, ctx.pattern, ctx.tile, _ = inputs
    ctx.save_for_backward(q, k, v, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(run: Any, ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    return *run(grad, *ctx.saved_tensors, ctx.pattern, ctx.tile), None, None, None


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        return _gradients(_backward, ctx, grad)


forward_op = torch.library.custom_op(
    "psvit_kernels::chunked_attention", _forward, mutates_args=(), device_types="cpu"
)
backward_op = torch.library.custom_op(
    "psvit_kernels::chunked_attention_backward", _backward, mutates_args=(), device_types="cpu"
)
forward_op.register_fake(_forward_outputs)
backward_op.register_fake(_backward_outputs)
forward_op.register_autograd(
    lambda ctx, grad, *_: _gradients(backward_op, ctx, grad), setup_context=_save
)
