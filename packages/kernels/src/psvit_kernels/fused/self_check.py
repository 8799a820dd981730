"""The first time that `auto` would use a kernel on a device, it is compared with the torch path."""

import functools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from psvit_kernels import torch_attention, torch_merging
from psvit_kernels.fused import attention, merging
from psvit_kernels.pattern import Pattern

Spec = tuple[tuple[int, ...], torch.dtype]

# Of the error's norm over the result's. Rounding stays several times below; a wrong mask is above.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@functools.cache
def attention_fault(
    device: torch.device, dtype: torch.dtype, numbers: tuple[int, ...], shape: tuple[int, ...]
) -> str:
    """What is wrong with the kernels for this encoded pattern and (T, S, H, D), or ""."""
    pattern = Pattern.decode(numbers)
    fused = functools.partial(attention.attention, pattern=pattern)
    plain = functools.partial(torch_attention.sdpa, pattern=pattern)
    return _fault("attention", fused, plain, [((2, *shape), dtype)] * 3, device, dtype)


@functools.cache
def merging_fault(
    device: torch.device,
    dtypes: tuple[torch.dtype, torch.dtype],
    operation: str,
    grid: tuple[int, int],
    width: int,
) -> str:
    """Likewise, for "merge", "unmerge" or "unmerge with skip". `dtypes`: x's and the weight's."""
    tokens, product = dtypes
    patches = grid[0] * grid[1]
    specs: list[Spec] = [((2, 3, patches + 1, width), tokens)]
    if operation == "merge":
        specs += [((width, 4 * width), product), ((width,), product)]
    else:
        specs += [((4 * width, width), product), ((4 * width,), product)]
    if operation == "unmerge with skip":
        specs += [((2, 3, 4 * patches + 1, width), tokens), ((width,), tokens)]

    def call(merge: Callable[..., Tensor], unmerge: Callable[..., Tensor], *args: Tensor) -> Tensor:
        if operation == "merge":
            return merge(*args, grid, None, None, 1e-5)
        return unmerge(*args[:3], grid, *(args[3:] or (None, None)))

    fused = functools.partial(call, merging.merge, merging.unmerge)
    plain = functools.partial(call, torch_merging.merge, torch_merging.unmerge)
    return _fault(operation, fused, plain, specs, device, product)


def _fault(
    name: str,
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    specs: Sequence[Spec],
    device: torch.device,
    dtype: torch.dtype,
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
            if error <= max(TOLERANCE[dtype], TOLERANCE[torch.float16] if is_loose else 0):
                return ""
            fault = f"differs from the torch path (relative error {error:.1e})"
    fault = f"the Triton {name} kernel in {dtype} on {device} {fault}"
    warnings.warn(f"psvit_kernels uses torch: {fault}", RuntimeWarning, stacklevel=2)
    return fault


def _largest_error(
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    specs: Sequence[Spec],
    device: torch.device,
) -> float:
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
