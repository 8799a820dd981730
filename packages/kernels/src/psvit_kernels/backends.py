"""Which implementation serves a call, and why.

The CPU's rules are in `cpu_rules`. No GPU has been timed, so its rules follow from the bytes that
each path moves. `self_check` is imported late: it loads torch's compiler.
"""

import operator
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from psvit_kernels.checks import compute_dtype
from psvit_kernels.cpu_rules import attention_path
from psvit_kernels.pattern import Pattern

Backend = Literal["auto", "triton", "torch", "reference"]
"""The values of every operation's `backend`."""
_KERNEL_DEVICE = "cuda"
_WIDEST_HEAD, _WIDEST_MERGE = 128, 4096
_MOST_ROWS = 2**31 - 1024  # programs and rows are counted in int32, with a tile to spare
_ASKED = "it was asked for"
_CHECKED = "the kernel moves the fewest bytes, and it matched the torch path on this device"


class Choice(NamedTuple):
    """What `explain` says that a call would run.

    Attributes:
        backend: "triton", "torch" or "reference".
        path: The implementation within it, such as "sdpa" or "chunked".
        reason: Why, in words.
    """

    backend: str
    path: str
    reason: str


def choose_attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float | None, backend: Backend
) -> Choice:
    if backend not in ("auto", "torch"):
        return _as_asked(backend, q, _WIDEST_HEAD)
    if backend == "auto" and q.device.type == _KERNEL_DEVICE:
        reason = _why_not_fused_attention(q, k, pattern, scale)
        return Choice("torch", "sdpa", reason) if reason else Choice("triton", "fused", _CHECKED)
    if q.device.type != "cpu":
        return Choice("torch", "sdpa", "the other torch paths are tuned for a CPU")
    return Choice("torch", *attention_path(q, k, v, pattern))


def choose_merging(x: Tensor, operation: str, grid: tuple[int, int], backend: Backend) -> Choice:
    """`operation` is "merge", "unmerge" or "unmerge with skip"."""
    if backend not in ("auto", "torch"):
        return _as_asked(backend, x, _WIDEST_MERGE)
    if backend == "auto" and x.device.type == _KERNEL_DEVICE:
        reason = _why_not_fused_merging(x, operation, grid)
        return Choice("torch", "linear", reason) if reason else Choice("triton", "fused", _CHECKED)
    return Choice("torch", "linear", _ASKED if backend == "torch" else "the kernels need a GPU")


def _as_asked(backend: Backend, x: Tensor, widest: int) -> Choice:
    if backend == "reference":
        return Choice("reference", "definition", _ASKED)
    if backend != "triton":
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}; got {backend!r}")
    if obstacle := _obstacle(x, widest):
        raise RuntimeError(f'backend="triton" cannot run: {obstacle}. Use backend="auto".')
    return Choice("triton", "fused", _ASKED)


def _obstacle(x: Tensor, widest: int) -> str:
    from psvit_kernels import self_check

    if obstacle := self_check.device_obstacle(x.device, compute_dtype(x)):
        return obstacle
    if x.shape[-1] > widest:
        return f"the kernels take widths up to {widest}, not {x.shape[-1]}"
    if x.shape.numel() > _MOST_ROWS * x.shape[-1]:
        return f"the kernels take fewer than 2**31 rows, and the shape is {tuple(x.shape)}"
    return ""


def _why_not_fused_attention(q: Tensor, k: Tensor, pattern: Pattern, scale: float | None) -> str:
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    from psvit_kernels import self_check

    frames = pattern.frames_seen(q.shape[1], k.shape[1])
    if pattern.is_global and (pattern.window == 1 or not pattern.hides_frames(q.shape[1], frames)):
        return "attention with no mask is what SDPA is built for"
    if obstacle := _obstacle(k, _WIDEST_HEAD):
        return obstacle
    if not pattern.is_temporal:
        # The frame count picks no other code here, and the torch path is quadratic in it.
        frames, window = 3, 1 if pattern.window == 1 else 2
    else:
        frames, window = 12 if frames <= 16 else 24 if frames <= 32 else 40, 9
    # operator.index and guard_scalar turn traced numbers into plain ones.
    numbers = tuple(operator.index(size) for size in pattern._replace(window=window).encode())
    shape = frames, *(operator.index(size) for size in q.shape[2:])
    plain_scale = None if scale is None else guard_scalar(scale)
    return self_check.attention_fault(q.device, compute_dtype(q), numbers, shape, plain_scale)


def _why_not_fused_merging(x: Tensor, operation: str, grid: tuple[int, int]) -> str:
    from psvit_kernels import self_check

    if obstacle := _obstacle(x, _WIDEST_MERGE):
        return obstacle
    if compute_dtype(x) == torch.float32:
        return "in float32 the matrix product dominates, and torch's is tuned for it"
    rows, cols, width = (operator.index(size) for size in (*grid, x.shape[-1]))
    dtypes = x.dtype, compute_dtype(x)
    return self_check.merging_fault(x.device, dtypes, operation, (rows, cols), width)
