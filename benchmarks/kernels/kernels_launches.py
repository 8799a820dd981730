"""The kernel launches behind a case, forward and backward, for compiling and tuning them alone."""

from typing import NamedTuple

import torch

from psvit_kernels.fused import attention, attention_launches, merging_launches
from psvit_kernels.fused.launch import Launch, ceil_div


class Pass(NamedTuple):
    """A launch; the least bytes that its job needs; the bytes of every tensor that it touches."""

    launch: Launch
    least_bytes: int
    touched_bytes: int


def passes(case, tensors, config=None):
    """The forward and the backward pass. Running the first makes the second's inputs valid."""
    if case.is_attention:
        return _attention(case, tensors, config)
    return (_merge if case.operation == "patch_merge" else _unmerge)(case, tensors, config)


def _attention(case, tensors, config):
    inputs, sight = (tensors["q"], tensors["k"], tensors["v"]), case.pattern
    outputs, gradients = attention.forward_outputs(*inputs), attention.backward_outputs(*inputs)
    grad = torch.ones_like(outputs[0])
    forward = attention_launches.forward(inputs, outputs, sight, config)
    backward = attention_launches.backward(inputs, outputs, grad, gradients, sight, config)

    def touched(launch):
        return _bytes(*(given[0] for given in launch.arguments if type(given) is tuple))

    return (
        Pass(forward, _bytes(*inputs, grad), touched(forward)),
        Pass(backward, _bytes(*inputs, grad, *gradients), touched(backward)),
    )


def _merge(case, tensors, config):
    x, weight = tensors["x"], tensors["weight"]
    rows, cols = (side // 2 for side in case.options["grid"])
    patches = x[:, :, : 4 * rows * cols]
    out = x.new_empty(*x.shape[:2], rows * cols, x.shape[3])
    bias = x.new_zeros(len(weight), dtype=torch.float32)
    dnormed, normed = weight.new_ones(patches.shape), weight.new_empty(patches.shape)
    forward = merging_launches.merge(x, (weight, bias), out, (rows, cols), 1e-5, config)
    dx = torch.empty_like(x)
    backward = merging_launches.merge_backward(x, dnormed, normed, dx, (rows, cols), 1e-5)
    # Two products of torch's complete the backward: they write dnormed and read normed.
    products = _bytes(out, weight, dnormed, out, normed, weight)
    return (
        Pass(forward, *[_bytes(patches, weight, out)] * 2),
        Pass(
            backward,
            _bytes(patches, weight, out, patches, weight),
            _bytes(patches, dnormed, normed, patches) + products,
        ),
    )


def _unmerge(case, tensors, config):
    x, weight, grid = tensors["x"], tensors["weight"], case.options["grid"]
    patches = x[:, :, : grid[0] * grid[1]]
    out = x.new_ones(*x.shape[:2], 4 * patches.shape[2], x.shape[3])
    bias = x.new_zeros(len(weight), dtype=torch.float32)
    blending = (tensors["skip"], tensors["blend"].float()) if "skip" in tensors else None
    skip = out.nbytes if blending else 0
    parts = ceil_div(patches.shape[:3].numel(), merging_launches.SUMMED_ROWS)
    gathered, sums = weight.new_empty(out.shape), bias.new_empty(2, parts, len(weight))
    outputs = gathered, torch.empty_like(out), sums
    forward = merging_launches.unmerge(x, (weight, bias), blending, out, grid, config)
    backward = merging_launches.unmerge_backward(out, blending, outputs, grid)
    least = _bytes(out, patches, weight, patches, weight) + 2 * skip
    return (
        Pass(forward, *[_bytes(patches, weight, out) + skip] * 2),
        # The gathered gradient is written once and read by two products of torch's.
        Pass(backward, least, least + 3 * gathered.nbytes + 2 * sums.nbytes),
    )


def _bytes(*tensors):
    return sum(tensor.nbytes for tensor in tensors)
