"""Check, time and tune the Triton attention kernels on a GPU. It takes `gpu.py`'s flags.

python benchmarks/kernels/benchmark_triton_attention.py --out DIR
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu"))

import gpu  # first, since it puts the package on the path

# isort: split
import torch
from kernels_launches import Pass, nbytes

from psvit_kernels import triton_attention
from psvit_kernels.triton_launch import Config


def candidates(case):
    """Tile sizes to time beside the shipped ones."""
    if case.pattern.is_temporal:
        return [Config(16, 16, warps) for warps in (1, 2, 4)]
    tiles = (16, 16, 1), (16, 64, 2), (32, 64, 4), (64, 32, 4), (64, 64, 4)
    return [Config(*tile, stages=2) for tile in tiles]


def passes(case, tensors, config):
    inputs, options = (tensors["q"], tensors["k"], tensors["v"]), (case.pattern, case.scale, config)
    outputs = triton_attention.forward_outputs(*inputs)
    gradients = triton_attention.backward_outputs(*inputs)
    grad = torch.ones_like(outputs[0])
    forward = triton_attention.forward_launch((*inputs, *outputs), *options)
    backward = triton_attention.backward_launch((*inputs, *outputs, grad, *gradients), *options)

    def touched(launch):
        return nbytes(*(given[0] for given in launch.arguments if type(given) is tuple))

    return (
        Pass(forward, nbytes(*inputs, grad), touched(forward)),
        Pass(backward, nbytes(*inputs, grad, *gradients), touched(backward)),
    )


if __name__ == "__main__":
    sys.exit(gpu.main(operation="attention"))
