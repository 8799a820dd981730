"""The public operations: each checks its input, chooses a backend and calls it.

The Triton backend is imported on first use, so that everything else works without triton.
"""

import inspect
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from psvit_kernels import reference, torch_attention, torch_merging
from psvit_kernels.backends import Backend, Choice, choose_attention, choose_merging
from psvit_kernels.checks import check_attention, check_axes, check_grid, check_like, compute_dtype
from psvit_kernels.pattern import Pattern, spacetime_pattern, spatial_pattern, temporal_pattern

Arguments = ParamSpec("Arguments")


def temporal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: int | None = None, backend: Backend = "auto"
) -> Tensor:
    """Return causal attention over time, in q's shape. Each token sees only its own past.

    Args:
        q: (B, Tq, S, H, D) queries. If Tq < Tk they are the last frames, as in cached decoding.
        k: (B, Tk, S, H, D) keys.
        v: Values, with k's shape.
        window: How many frames a query sees, counting its own. None is all so far.
        backend: "auto", "triton", "torch" or "reference".

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_attention(q, k, v)
    return _attend(q, k, v, temporal_pattern(window), backend)


def spatial_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return attention within each frame, in q's shape. Registers see and are seen by all.

    Args:
        q: (B, Tq, S, H, D) queries. If Tq < Tk they are the last frames, as in cached decoding.
        k: (B, Tk, S, H, D) keys.
        v: Values, with k's shape.
        grid: The (rows, cols) of patches. Any tokens after them are registers.
        radius: How many rows and columns away a patch sees: 1 is 3x3. None is the whole frame.
        backend: "auto", "triton", "torch" or "reference".

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_attention(q, k, v)
    return _attend(q, k, v, spatial_pattern(q.shape[2], grid, radius), backend)


def spacetime_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None,
    window: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return causal attention over nearby patches of all frames in one softmax, in q's shape.

    Args:
        q: (B, Tq, S, H, D) queries. If Tq < Tk they are the last frames, as in cached decoding.
        k: (B, Tk, S, H, D) keys.
        v: Values, with k's shape.
        grid: The (rows, cols) of patches. Any tokens after them are registers.
        radius: How many rows and columns away a patch sees. A register sees only its own past.
            With None, every token sees every token.
        window: How many frames a query sees, counting its own. None is all so far.
        backend: "auto", "triton", "torch" or "reference".

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_attention(q, k, v)
    return _attend(q, k, v, spacetime_pattern(q.shape[2], grid, radius, window), backend)


def _attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, backend: Backend) -> Tensor:
    choice = choose_attention(q, k, pattern, backend)
    dtype = compute_dtype(q)
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if choice.backend == "reference":
        return reference.attention(q, k, v, pattern)
    unseen = k.shape[1] - pattern.frames_seen(q.shape[1], k.shape[1])
    if unseen:
        k, v = k[:, unseen:], v[:, unseen:]
    if choice.backend == "triton":
        from psvit_kernels import triton_attention

        return triton_attention.attention(q, k, v, pattern)
    return torch_attention.run(choice.path, q, k, v, pattern)


def temporal_attention_weights(q: Tensor, k: Tensor, *, window: int | None = None) -> Tensor:
    """Return the attention map of `temporal_attention`, as (B, S, H, Tq, Tk).

    Args:
        q: (B, Tq, S, H, D) queries.
        k: (B, Tk, S, H, D) keys.
        window: How many frames a query sees, counting its own. None is all so far.
    """
    check_attention(q, k)
    visible = temporal_pattern(window).frame_mask(q.shape[1], k.shape[1], q.device)
    return _masked_softmax("btshd,bushd->bshtu", q, k, visible)


def spatial_attention_weights(
    q: Tensor, k: Tensor, *, grid: tuple[int, int], radius: int | None = None
) -> Tensor:
    """Return the attention map of `spatial_attention`, as (B, Tq, H, S, S).

    Args:
        q: (B, Tq, S, H, D) queries.
        k: (B, Tk, S, H, D) keys.
        grid: The (rows, cols) of patches. Any tokens after them are registers.
        radius: How many rows and columns away a patch sees: 1 is 3x3. None is the whole frame.
    """
    check_attention(q, k)
    visible = spatial_pattern(q.shape[2], grid, radius).token_mask(q.shape[2], q.device)
    return _masked_softmax("btshd,btrhd->bthsr", q, k[:, -q.shape[1] :], visible)


def spacetime_attention_weights(
    q: Tensor, k: Tensor, *, grid: tuple[int, int], radius: int | None, window: int | None = None
) -> Tensor:
    """Return the attention map of `spacetime_attention`, as a dense (B, H, Tq, S, Tk, S).

    Args:
        q: (B, Tq, S, H, D) queries.
        k: (B, Tk, S, H, D) keys.
        grid: The (rows, cols) of patches. Any tokens after them are registers.
        radius: How many rows and columns away a patch sees: 1 is 3x3. None is the whole frame.
        window: How many frames a query sees, counting its own. None is all so far.
    """
    check_attention(q, k)
    return reference.attention_weights(q, k, spacetime_pattern(q.shape[2], grid, radius, window))


def _masked_softmax(product: str, q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
    scores: Tensor = torch.einsum(product, q, k) * q.shape[-1] ** -0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def patch_merge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    grid: tuple[int, int],
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    backend: Backend = "auto",
) -> Tensor:
    """Gather 2x2 blocks of patches, apply LayerNorm to their 4C channels, and project them to C.

    Args:
        x: (B, T, S, C) tokens. A block's 4C channels are its corners in row-major order.
        weight: (C, 4C) the projection.
        bias: (C,) its bias.
        grid: x's (rows, cols) of patches, both even. The R tokens after them are registers.
        norm_weight: (4C,) LayerNorm's scale.
        norm_bias: (4C,) its shift.
        eps: Its epsilon.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (B, T, rows * cols / 4 + R, C), in x's dtype even under autocast. Registers are unchanged.

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_axes("x", x, "BTSC")
    rows, cols = check_grid(grid, x.shape[2])
    if rows % 2 or cols % 2:
        raise ValueError(f"patch_merge needs even rows and cols; got grid ({rows}, {cols})")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more; got {eps}")
    width = x.shape[-1]
    check_like("weight", weight, (width, 4 * width), x)
    _check_given(x, (width,), bias=bias)
    _check_given(x, (4 * width,), norm_weight=norm_weight, norm_bias=norm_bias)
    merge, _ = _merging_functions(choose_merging(x, "merge", (rows, cols), backend))
    return merge(x, weight, bias, (rows, cols), reference.Norm(norm_weight, norm_bias, eps))


def patch_unmerge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    grid: tuple[int, int],
    skip: Tensor | None = None,
    blend: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Project each patch to 4C channels, and scatter them to a 2x2 block of patches.

    Args:
        x: (B, T, S, C) tokens.
        weight: (4C, C) the projection.
        bias: (4C,) its bias.
        grid: x's (rows, cols) of patches. The R tokens after them are registers.
        skip: A skip connection with the result's shape. Its registers are unused.
        blend: (C,) to go with `skip`: the patches become `lerp(unmerged, skip, blend)`.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (B, T, 4 * rows * cols + R, C), in x's dtype even under autocast. Registers are unchanged.

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_axes("x", x, "BTSC")
    batch, frames, tokens, width = x.shape
    rows, cols = check_grid(grid, tokens)
    check_like("weight", weight, (4 * width, width), x)
    _check_given(x, (4 * width,), bias=bias)
    _check_given(x, (width,), blend=blend)
    if (skip is None) != (blend is None):
        given = "blend" if skip is None else "skip"
        raise ValueError(f"skip and blend go together; got only {given}")
    _check_given(x, (batch, frames, tokens + 3 * rows * cols, width), skip=skip)
    operation = "unmerge" if skip is None else "unmerge with skip"
    _, unmerge = _merging_functions(choose_merging(x, operation, (rows, cols), backend))
    return unmerge(x, weight, bias, (rows, cols), None if skip is None else (skip, blend))


def _check_given(x: Tensor, shape: tuple[int, ...], **optional: Tensor | None) -> None:
    for name, tensor in optional.items():
        if tensor is not None:
            check_like(name, tensor, shape, x)


def _merging_functions(choice: Choice) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    if choice.backend == "triton":
        from psvit_kernels import triton_merging

        return triton_merging.merge, triton_merging.unmerge
    module = reference if choice.backend == "reference" else torch_merging
    return module.merge, module.unmerge


def explain(
    operation: Callable[Arguments, Tensor], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Choice:
    """Return the backend and path that a call would take, and the reason.

    Args:
        operation: One of the three attentions, `patch_merge` or `patch_unmerge`.
        *args: The call's arguments.
        **kwargs: Its keyword arguments.

    Raises:
        ValueError: If `operation` is any other function.
    """
    function: object = operation
    known = temporal_attention, spatial_attention, spacetime_attention, patch_merge, patch_unmerge
    if function not in known:
        names = ", ".join(one.__name__ for one in known)
        raise ValueError(f"operation must be one of the functions {names}; got {operation!r}")
    call = inspect.signature(operation).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if function in (patch_merge, patch_unmerge):
        check_axes("x", given["x"], "BTSC")
        grid = check_grid(given["grid"], given["x"].shape[2])
        unmerge = "unmerge" if given.get("skip") is None else "unmerge with skip"
        name = "merge" if function is patch_merge else unmerge
        return choose_merging(given["x"], name, grid, given["backend"])
    q, k = given["q"], given["k"]
    check_attention(q, k, given["v"])
    if function is temporal_attention:
        pattern = temporal_pattern(given["window"])
    elif function is spatial_attention:
        pattern = spatial_pattern(q.shape[2], given["grid"], given["radius"])
    else:
        pattern = spacetime_pattern(q.shape[2], given["grid"], given["radius"], given["window"])
    return choose_attention(q, k, pattern, given["backend"])
