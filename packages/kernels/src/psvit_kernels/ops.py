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
from psvit_kernels.checks import (
    check_attention,
    check_axes,
    check_flag,
    check_grid,
    check_like,
    check_scale,
    compute_dtype,
)
from psvit_kernels.pattern import (
    Pattern,
    score_scale,
    spacetime_pattern,
    spatial_pattern,
    temporal_pattern,
)

Arguments = ParamSpec("Arguments")


def temporal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return attention over time, in q's shape. Each token sees itself in other frames.

    Args:
        q: (B, Tq, S, H, D) queries. If Tq < Tk they are the last frames, as in cached decoding.
        k: (B, Tk, S, H, D) keys.
        v: Values, with k's shape.
        window: How many frames back a query sees, counting its own. None is all.
        causal: Whether later frames are hidden. If not, `window` reaches as far ahead as back.
        scale: What multiplies the scores before the softmax. None is `D ** -0.5`.
        backend: "auto", "triton", "torch" or "reference".

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_attention(q, k, v)
    return _attend(q, k, v, temporal_pattern(window, causal), scale, backend)


def spatial_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None = None,
    registers_first: bool = False,
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return attention within each frame, in q's shape. Registers see and are seen by all.

    Args:
        q: (B, Tq, S, H, D) queries. If Tq < Tk they are the last frames, as in cached decoding.
        k: (B, Tk, S, H, D) keys.
        v: Values, with k's shape.
        grid: The (rows, cols) of patches. Any other tokens are registers.
        radius: How many rows and columns away a patch sees: 1 is 3x3. None is the whole frame.
        registers_first: Whether the registers come before the patches, as in a ViT.
        scale: What multiplies the scores before the softmax. None is `D ** -0.5`.
        backend: "auto", "triton", "torch" or "reference".

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_attention(q, k, v)
    return _attend(
        q, k, v, spatial_pattern(q.shape[2], grid, radius, registers_first), scale, backend
    )


def spacetime_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None,
    window: int | None = None,
    causal: bool = True,
    registers_first: bool = False,
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return attention over nearby patches of all frames in one softmax, in q's shape.

    Args:
        q: (B, Tq, S, H, D) queries. If Tq < Tk they are the last frames, as in cached decoding.
        k: (B, Tk, S, H, D) keys.
        v: Values, with k's shape.
        grid: The (rows, cols) of patches. Any other tokens are registers.
        radius: How many rows and columns away a patch sees. A register sees only itself.
            With None, every token sees every token.
        window: How many frames back a query sees, counting its own. None is all.
        causal: Whether later frames are hidden. If not, `window` reaches as far ahead as back.
        registers_first: Whether the registers come before the patches, as in a ViT.
        scale: What multiplies the scores before the softmax. None is `D ** -0.5`.
        backend: "auto", "triton", "torch" or "reference".

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_attention(q, k, v)
    pattern = spacetime_pattern(q.shape[2], grid, radius, window, causal, registers_first)
    return _attend(q, k, v, pattern, scale, backend)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: float | None, backend: Backend
) -> Tensor:
    check_scale(scale)
    choice = choose_attention(q, k, v, pattern, scale, backend)
    dtype = compute_dtype(q)
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if choice.backend == "reference":
        return reference.attention(q, k, v, pattern, scale)
    unseen = k.shape[1] - pattern.frames_seen(q.shape[1], k.shape[1])
    if unseen:
        k, v = k[:, unseen:], v[:, unseen:]
    if choice.backend == "triton":
        from psvit_kernels import triton_attention

        return triton_attention.attention(q, k, v, pattern, scale)
    return torch_attention.run(choice.path, q, k, v, pattern, scale)


def temporal_attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    window: int | None = None,
    causal: bool = True,
    scale: float | None = None,
) -> Tensor:
    """Return the attention map of `temporal_attention`, as (B, S, H, Tq, Tk).

    Args:
        q: (B, Tq, S, H, D) queries.
        k: (B, Tk, S, H, D) keys.
        window: How many frames back a query sees, counting its own. None is all.
        causal: Whether later frames are hidden. If not, `window` reaches as far ahead as back.
        scale: What multiplies the scores before the softmax. None is `D ** -0.5`.
    """
    check_attention(q, k)
    visible = temporal_pattern(window, causal).frame_mask(q.shape[1], k.shape[1], q.device)
    return _masked_softmax("btshd,bushd->bshtu", q, k, visible, scale)


def spatial_attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None = None,
    registers_first: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Return the attention map of `spatial_attention`, as (B, Tq, H, S, S).

    Args:
        q: (B, Tq, S, H, D) queries.
        k: (B, Tk, S, H, D) keys.
        grid: The (rows, cols) of patches. Any other tokens are registers.
        radius: How many rows and columns away a patch sees: 1 is 3x3. None is the whole frame.
        registers_first: Whether the registers come before the patches, as in a ViT.
        scale: What multiplies the scores before the softmax. None is `D ** -0.5`.
    """
    check_attention(q, k)
    pattern = spatial_pattern(q.shape[2], grid, radius, registers_first)
    visible = pattern.token_mask(q.shape[2], q.device)
    return _masked_softmax("btshd,btrhd->bthsr", q, k[:, -q.shape[1] :], visible, scale)


def spacetime_attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    grid: tuple[int, int],
    radius: int | None,
    window: int | None = None,
    causal: bool = True,
    registers_first: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Return the attention map of `spacetime_attention`, as a dense (B, H, Tq, S, Tk, S).

    Args:
        q: (B, Tq, S, H, D) queries.
        k: (B, Tk, S, H, D) keys.
        grid: The (rows, cols) of patches. Any other tokens are registers.
        radius: How many rows and columns away a patch sees: 1 is 3x3. None is the whole frame.
        window: How many frames back a query sees, counting its own. None is all.
        causal: Whether later frames are hidden. If not, `window` reaches as far ahead as back.
        registers_first: Whether the registers come before the patches, as in a ViT.
        scale: What multiplies the scores before the softmax. None is `D ** -0.5`.
    """
    check_attention(q, k)
    check_scale(scale)
    pattern = spacetime_pattern(q.shape[2], grid, radius, window, causal, registers_first)
    return reference.attention_weights(q, k, pattern, scale)


def _masked_softmax(
    product: str, q: Tensor, k: Tensor, visible: Tensor, scale: float | None
) -> Tensor:
    check_scale(scale)
    scores: Tensor = torch.einsum(product, q, k) * score_scale(q, scale)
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
    registers_first: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Gather 2x2 blocks of patches, apply LayerNorm to their 4C channels, and project them to C.

    Args:
        x: (B, T, S, C) tokens. A block's 4C channels are its corners in row-major order.
        weight: (C, 4C) the projection.
        bias: (C,) its bias.
        grid: x's (rows, cols) of patches, both even. The R other tokens are registers.
        norm_weight: (4C,) LayerNorm's scale.
        norm_bias: (4C,) its shift.
        eps: Its epsilon.
        registers_first: Whether the registers come before the patches, here and in the result.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (B, T, rows * cols / 4 + R, C), in x's dtype even under autocast. Registers are unchanged.

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_axes("x", x, "BTSC")
    rows, cols = check_grid(grid, x.shape[2])
    check_flag("registers_first", registers_first)
    if rows % 2 or cols % 2:
        raise ValueError(f"patch_merge needs even rows and cols; got grid ({rows}, {cols})")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more; got {eps}")
    width = x.shape[-1]
    check_like("weight", weight, (width, 4 * width), x)
    _check_given(x, (width,), bias=bias)
    _check_given(x, (4 * width,), norm_weight=norm_weight, norm_bias=norm_bias)
    merge, _ = _merging_functions(choose_merging(x, "merge", (rows, cols), backend))
    norm = reference.Norm(norm_weight, norm_bias, eps)
    return merge(x, weight, bias, (rows, cols), norm, registers_first)


def patch_unmerge(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    grid: tuple[int, int],
    skip: Tensor | None = None,
    blend: Tensor | None = None,
    registers_first: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Project each patch to 4C channels, and scatter them to a 2x2 block of patches.

    Args:
        x: (B, T, S, C) tokens.
        weight: (4C, C) the projection.
        bias: (4C,) its bias.
        grid: x's (rows, cols) of patches. The R other tokens are registers.
        skip: A skip connection with the result's shape. Its registers are unused.
        blend: (C,) to go with `skip`: the patches become `lerp(unmerged, skip, blend)`.
        registers_first: Whether the registers come before the patches, here and in the result.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (B, T, 4 * rows * cols + R, C), in x's dtype even under autocast. Registers are unchanged.

    Raises:
        ValueError: If a shape, device or option is wrong. A wrong dtype is a `TypeError`.
    """
    check_axes("x", x, "BTSC")
    batch, frames, tokens, width = x.shape
    rows, cols = check_grid(grid, tokens)
    check_flag("registers_first", registers_first)
    check_like("weight", weight, (4 * width, width), x)
    _check_given(x, (4 * width,), bias=bias)
    _check_given(x, (width,), blend=blend)
    if (skip is None) != (blend is None):
        given = "blend" if skip is None else "skip"
        raise ValueError(f"skip and blend go together; got only {given}")
    _check_given(x, (batch, frames, tokens + 3 * rows * cols, width), skip=skip)
    operation = "unmerge" if skip is None else "unmerge with skip"
    _, unmerge = _merging_functions(choose_merging(x, operation, (rows, cols), backend))
    blending = None if skip is None else (skip, blend)
    return unmerge(x, weight, bias, (rows, cols), blending, registers_first)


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
    q, k, v, scale, backend = (given.pop(name) for name in ("q", "k", "v", "scale", "backend"))
    check_attention(q, k, v)
    check_scale(scale)
    if function is temporal_attention:
        pattern = temporal_pattern(**given)
    else:
        make = spatial_pattern if function is spatial_attention else spacetime_pattern
        pattern = make(q.shape[2], **given)
    return choose_attention(q, k, v, pattern, scale, backend)
