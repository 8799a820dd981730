"""Where the kernels can run."""

import functools
import importlib.util
import os

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WIDEST_HEAD = 128
WIDEST_MERGE = 4096
MOST_ROWS = 2**31 - 1024  # programs and rows are counted in int32, with a tile to spare


@functools.cache
def device_obstacle(device: torch.device, dtype: torch.dtype) -> str:
    """Why no kernel can run, or "" if they can."""
    if dtype not in DTYPES:
        return f"the kernels take float32, float16 and bfloat16, not {dtype}"
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not (is_interpreted and device.type == "cpu"):
        return f"the kernels need a CUDA device, and the tensors are on {device}"
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed (pip install triton, on Linux)"
    if is_interpreted:
        return "Triton's interpreter computes bfloat16 wrongly" if dtype == torch.bfloat16 else ""
    if torch.version.hip:
        return "the kernels are built for NVIDIA GPUs, and this torch is for ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the kernels need compute capability 8.0 or more, and {device} has {major}.{minor}"
    return ""


def size_obstacle(shape: torch.Size, widest: int) -> str:
    if shape[-1] > widest:
        return f"the kernels take widths up to {widest}, not {shape[-1]}"
    if shape.numel() > MOST_ROWS * shape[-1]:
        return f"the kernels take fewer than 2**31 rows, and the shape is {tuple(shape)}"
    return ""
