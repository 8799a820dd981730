"""Check, time and tune the Triton merging kernels on a GPU. It takes `gpu.py`'s flags.

python benchmarks/kernels/benchmark_triton_merging.py --out DIR
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu"))

import gpu  # first, since it puts the package on the path

# isort: split
import torch
from kernels_launches import Pass, nbytes

from psvit_kernels import triton_merging
from psvit_kernels.triton_launch import Config, ceil_div


def candidates(case):
    """Tile sizes to time beside the shipped ones."""
    return [
        Config(*tile, warps, stages, block_k)
        for tile, warps in (((128, 128), 8), ((128, 256), 8), ((64, 256), 4))
        for block_k, stages in ((32, 4), (64, 3))
    ]


def passes(case, tensors, config):
    return (_merge if case.operation == "patch_merge" else _unmerge)(case, tensors, config)


def _merge(case, tensors, config):
    x, weight = tensors["x"], tensors["weight"]
    rows, cols = (side // 2 for side in case.options["grid"])
    patches = x[:, :, : 4 * rows * cols]
    out = x.new_empty(*x.shape[:2], rows * cols, x.shape[3])
    bias = x.new_zeros(len(weight), dtype=torch.float32)
    dnormed, normed = weight.new_ones(patches.shape), weight.new_empty(patches.shape)
    forward = triton_merging.merge_launch((x, weight, bias, out), (rows, cols), 1e-5, config)
    dx = torch.empty_like(x)
    backward = triton_merging.merge_backward_launch((x, dnormed, normed, dx), (rows, cols), 1e-5)
    # Two products of torch's complete the backward: they write dnormed and read normed.
    products = nbytes(out, weight, dnormed, out, normed, weight)
    return (
        Pass(forward, *[nbytes(patches, weight, out)] * 2),
        Pass(
            backward,
            nbytes(patches, weight, out, patches, weight),
            nbytes(patches, dnormed, normed, patches) + products,
        ),
    )


def _unmerge(case, tensors, config):
    x, weight, grid = tensors["x"], tensors["weight"], case.options["grid"]
    patches = x[:, :, : grid[0] * grid[1]]
    out = x.new_ones(*x.shape[:2], 4 * patches.shape[2], x.shape[3])
    bias = x.new_zeros(len(weight), dtype=torch.float32)
    blending = (tensors["skip"], tensors["blend"].float()) if "skip" in tensors else (None, None)
    skip = out.nbytes if "skip" in tensors else 0
    parts = ceil_div(patches.shape[:3].numel(), triton_merging.SUMMED_ROWS)
    gathered, sums = weight.new_empty(out.shape), bias.new_empty(2, parts, len(weight))
    outputs = gathered, torch.empty_like(out), sums
    forward = triton_merging.unmerge_launch((x, weight, bias, *blending, out), grid, config)
    backward = triton_merging.unmerge_backward_launch((out, *blending, *outputs), grid)
    least = nbytes(out, patches, weight, patches, weight) + 2 * skip
    return (
        Pass(forward, *[nbytes(patches, weight, out) + skip] * 2),
        # The gathered gradient is written once and read by two products of torch's.
        Pass(backward, least, least + 3 * gathered.nbytes + 2 * sums.nbytes),
    )


if __name__ == "__main__":
    sys.exit(gpu.main(operation="merging"))
