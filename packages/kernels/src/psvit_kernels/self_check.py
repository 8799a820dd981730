"""Whether the Triton kernels can run on a device, and agree there with the torch path.

Each function returns what is wrong, or "". `auto` asks before it first uses a kernel.
"""

import functools
import importlib.util
import math
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor

from psvit_kernels import torch_attention
from psvit_kernels.pattern import Pattern
from psvit_kernels.reference import Grid, Norm

Spec = tuple[tuple[int, ...], torch.dtype]
Call = Callable[..., Tensor]

# Of the error's norm over the result's. Rounding stays several times below; a wrong mask is above.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_answers: dict[tuple[object, ...], str] = {}


def _once(question: Callable[..., str]) -> Callable[..., str]:
    """An answer holds for the life of the process, so torch.compile may take it as a constant."""

    @functools.wraps(question)
    def answer(*arguments: Any) -> str:
        if (key := (question, *arguments)) not in _answers:
            _answers[key] = question(*arguments)
        return _answers[key]

    return cast(Callable[..., str], torch.compiler.assume_constant_result(answer))


@_once
def device_obstacle(device: torch.device, dtype: torch.dtype) -> str:
    if dtype not in _TOLERANCE:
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


@_once
def attention_fault(
    device: torch.device,
    dtype: torch.dtype,
    numbers: tuple[int, ...],
    shape: tuple[int, ...],
    scale: float | None,
) -> str:
    """`numbers` is an encoded pattern, and `shape` is (T, S, H, D)."""
    pattern = Pattern.decode(numbers)
    # The tolerances are for scores near 1, so q makes up for the scale, by an exact power of two.
    gain = 1.0 if scale is None else 2.0 ** -round(math.log2(scale * shape[-1] ** 0.5))

    def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from psvit_kernels import triton_attention  # here, so that a broken triton is a fault too

        return triton_attention.attention(q * gain, k, v, pattern, scale)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch_attention.sdpa(q * gain, k, v, pattern, scale)

    return _fault("attention", fused, plain, [((2, *shape), dtype)] * 3, device, dtype)


@_once
def merging_fault(
    device: torch.device, dtypes: Sequence[torch.dtype], operation: str, grid: Grid, width: int
) -> str:
    """`operation` is "merge", "unmerge" or "unmerge with skip". `dtypes`: x's, the weight's.

    The kernels see only patches, so the place of the registers needs no check of its own.
    """
    tokens, product = dtypes
    patches = grid[0] * grid[1]
    specs: list[Spec] = [((2, 3, patches + 1, width), tokens)]
    if operation == "merge":
        specs += [((width, 4 * width), product), ((width,), product)]
    else:
        specs += [((4 * width, width), product), ((4 * width,), product)]
    if operation == "unmerge with skip":
        specs += [((2, 3, 4 * patches + 1, width), tokens), ((width,), tokens)]

    def call(backend: str, *args: Tensor) -> Any:
        module = importlib.import_module(f"psvit_kernels.{backend}_merging")
        if operation == "merge":
            return module.merge(*args, grid, Norm(), False)
        return module.unmerge(*args[:3], grid, args[3:] or None, False)

    fused, plain = functools.partial(call, "triton"), functools.partial(call, "torch")
    return _fault(operation, fused, plain, specs, device, product)


def _fault(
    name: str, fused: Call, plain: Call, specs: list[Spec], device: torch.device, dtype: torch.dtype
) -> str:
    # A new thread is free of the caller's autocast, inference mode, checkpointing and tracing.
    with ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(_largest_error, fused, plain, specs, device).result()
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            fault = f"could not be checked ({type(failure).__name__}: {failure})"
        else:
            # With TF32 allowed, torch's own float32 products are only as exact as float16's.
            is_loose = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
            if error <= max(_TOLERANCE[dtype], _TOLERANCE[torch.float16] if is_loose else 0):
                return ""
            fault = f"differs from the torch path (relative error {error:.1e})"
    fault = f"the Triton {name} kernel in {dtype} on {device} {fault}"
    warnings.warn(f"psvit_kernels uses torch: {fault}", RuntimeWarning, stacklevel=2)
    return fault


def _largest_error(fused: Call, plain: Call, specs: Sequence[Spec], device: torch.device) -> float:
    """Over the result and every gradient; NaN if either path gives one."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    inputs = [draw(shape, dtype).requires_grad_() for shape, dtype in specs]
    exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
    out, wanted = fused(*inputs), plain(*exact)
    grad = draw(out.shape, out.dtype)
    pairs = zip(
        (out, *torch.autograd.grad(out, inputs, grad)),
        (wanted, *torch.autograd.grad(wanted, exact, grad.float())),
        strict=True,
    )
    # With one key in sight the gradients of q and k are zero, hence the floor.
    errors = [
        (got - want).norm() / want.norm().clamp(min=want.numel() ** 0.5 / 10) for got, want in pairs
    ]
    return torch.stack(errors).max().item()
