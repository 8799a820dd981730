"""Refusal of bad input before any backend sees it, and what else is asked of the input."""

import math

import torch
from torch import Tensor


def check_count(name: str, value: int | None, *, least: int) -> None:
    if value is not None and not _is_count(value, least):
        raise ValueError(f"{name} must be None or an integer of at least {least}; got {value!r}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False; got {value!r}")


def check_scale(scale: float | None) -> None:
    is_number = isinstance(scale, int | float) and not isinstance(scale, bool)
    if scale is not None and not (is_number and 0 < scale < math.inf):
        raise ValueError(
            f"scale must be None or a positive number (multiply q by a learned one); got {scale!r}"
        )


def check_grid(grid: tuple[int, int], tokens: int) -> tuple[int, int]:
    is_pair = isinstance(grid, tuple | list) and len(grid) == 2
    if not (is_pair and _is_count(grid[0], 1) and _is_count(grid[1], 1)):
        raise ValueError(f"grid must be (rows, cols), two positive integers; got {grid!r}")
    rows, cols = grid
    if rows * cols > tokens:
        raise ValueError(
            f"grid ({rows}, {cols}) needs at least {rows * cols} tokens a frame; got {tokens}"
        )
    return rows, cols


def check_axes(name: str, tensor: Tensor, axes: str) -> None:
    """`axes` has one letter an axis. Only the first, the batch, may be empty."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.ndim != len(axes) or 0 in tensor.shape[1:]:
        raise ValueError(
            f"{name} must have shape ({', '.join(axes)}), with no empty axis but {axes[0]}; "
            f"got {tuple(tensor.shape)}"
        )
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point; got {tensor.dtype}")


def check_like(name: str, tensor: Tensor, shape: tuple[int, ...], first: Tensor) -> None:
    """A further argument, whose shape, device and dtype follow from the first one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(tensor.shape)}")
    if tensor.device != first.device:
        raise ValueError(f"{name} must be on {first.device}; got {tensor.device}")
    if tensor.dtype != first.dtype and compute_dtype(tensor) != compute_dtype(first):
        raise TypeError(f"{name} must have dtype {first.dtype}; got {tensor.dtype}")


def check_attention(q: Tensor, k: Tensor, *values: Tensor) -> None:
    check_axes("q", q, "BTSHD")
    check_axes("k", k, "BTSHD")
    batch, frames, tokens, heads, width = q.shape
    shape = batch, k.shape[1], tokens, heads, width
    check_like("k", k, shape, q)
    for v in values:
        check_like("v", v, shape, q)
    if frames > shape[1]:
        raise ValueError(f"q holds the last frames of k, so at most {shape[1]}; got {frames}")


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take this tensor, given autocast."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor.dtype
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def needs_gradient(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def is_traced(tensor: Tensor) -> bool:
    """If so, its sizes may be symbols, and nothing made for it may be cached."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor


def _is_count(value: object, least: int) -> bool:
    is_integer = isinstance(value, int | torch.SymInt) and not isinstance(value, bool)
    return is_integer and value >= least  # type: ignore[operator]
