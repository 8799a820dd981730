"""Which implementation serves a call, and why.

The CPU rules come from `benchmarks/kernels/cpu.py`. No GPU has been timed, so its rules follow
from the bytes that each path moves. `self_check` is imported late: it loads torch's compiler.
"""

import operator
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from psvit_kernels.checks import compute_dtype
from psvit_kernels.chunked_attention import tile_sizes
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


def choose_attention(q: Tensor, k: Tensor, pattern: Pattern, backend: Backend) -> Choice:
    if backend not in ("auto", "torch"):
        return _as_asked(backend, q, _WIDEST_HEAD)
    if backend == "auto" and q.device.type == _KERNEL_DEVICE:
        reason = _why_not_fused_attention(q, k, pattern)
        return Choice("torch", "sdpa", reason) if reason else Choice("triton", "fused", _CHECKED)
    if q.device.type != "cpu":
        return Choice("torch", "sdpa", "the other torch paths are tuned for a CPU")
    path, reason = _cpu_attention(q, pattern)
    return Choice("torch", path, reason)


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


def _why_not_fused_attention(q: Tensor, k: Tensor, pattern: Pattern) -> str:
    from psvit_kernels import self_check

    frames = pattern.frames_seen(q.shape[1], k.shape[1])
    if pattern.is_global and (pattern.window == 1 or q.shape[1] == 1):
        return "attention with no mask is what SDPA is built for"
    if obstacle := _obstacle(k, _WIDEST_HEAD):
        return obstacle
    if not pattern.is_temporal:
        # The frame count picks no other code here, and the torch path is quadratic in it.
        frames, window = 3, 1 if pattern.window == 1 else 2
    else:
        frames, window = 12 if frames <= 16 else 24 if frames <= 32 else 40, 9
    # operator.index turns a traced size into a plain number.
    sizes = pattern.rows, pattern.cols, pattern.radius, int(pattern.shared), window
    numbers = tuple(operator.index(size) for size in sizes)
    shape = frames, *(operator.index(size) for size in q.shape[2:])
    return self_check.attention_fault(q.device, compute_dtype(q), numbers, shape)


def _why_not_fused_merging(x: Tensor, operation: str, grid: tuple[int, int]) -> str:
    from psvit_kernels import self_check

    if obstacle := _obstacle(x, _WIDEST_MERGE):
        return obstacle
    if compute_dtype(x) == torch.float32:
        return "in float32 the matrix product dominates, and torch's is tuned for it"
    rows, cols, width = (operator.index(size) for size in (*grid, x.shape[-1]))
    dtypes = x.dtype, compute_dtype(x)
    return self_check.merging_fault(x.device, dtypes, operation, (rows, cols), width)


def _cpu_attention(q: Tensor, pattern: Pattern) -> tuple[str, str]:
    batch, frames, tokens, heads, _ = q.shape
    if pattern.is_temporal:
        if frames == 1:
            return "one frame", "on a CPU, one query frame is fastest with the cache left in place"
        if batch * tokens * heads >= 512 and frames <= 64:
            return "chunked", "on a CPU, many short sequences are fastest in batched products"
        return "sdpa", "on a CPU, SDPA is fastest on few or long sequences"
    if pattern.is_global:
        return "sdpa", "on a CPU, SDPA is fastest when a frame is seen whole"
    tile = _best_tile(pattern, frames, tokens)
    if tile:
        return tile, "on a CPU, tiles skip enough masked scores to pay for copying their halos"
    return "sdpa", "on a CPU, masked SDPA is fastest when the neighbourhood is much of the grid"


def _best_tile(pattern: Pattern, frames: int, tokens: int) -> str:
    """Tiles need a frame with several times more tokens than a halo. More frames share the cost."""
    if tokens < 100 and (pattern.window == 1 or frames == 1):
        return ""
    if pattern.window == 1:
        count, queries, keys = tile_sizes(pattern, tokens, (4, 4))[0]
        return "tiles 4x4" if 2 * count * queries * keys <= tokens * tokens else ""
    keys = tile_sizes(pattern, tokens, (2, 2))[0][2]
    if frames == 1:
        return "tiles 2x2" if 5 * keys <= tokens else ""
    if pattern.patches >= 64 and pattern.radius == 1:
        return "tiles 1x2"
    return "tiles 2x2" if 3 * keys <= 2 * tokens else ""
