"""Patch merging and its inverse, on (B, T, S, C).

The 4C channels of a 2x2 block are its corners in row-major order. Under autocast the projection
runs in the lower precision and the result keeps x's dtype, as a residual stream needs.
"""

from torch import Tensor

from psvit_kernels import reference, torch_merging
from psvit_kernels.checks import check_axes, check_companion, check_grid
from psvit_kernels.choice import Backend, choose_merging
from psvit_kernels.fused import merging as fused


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
    """Gather 2x2 blocks, LayerNorm their 4C channels and project them with `weight`, (C, 4C).

    Returns (B, T, rows * cols / 4 + R, C). The R registers pass through unchanged.
    """
    check_axes("x", x, "BTSC")
    rows, cols = check_grid(grid, x.shape[2])
    if rows % 2 or cols % 2:
        raise ValueError(f"patch_merge needs even rows and cols; got grid ({rows}, {cols})")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more; got {eps}")
    width = x.shape[-1]
    check_companion("weight", weight, (width, 4 * width), x)
    _check_vector("bias", bias, width, x)
    _check_vector("norm_weight", norm_weight, 4 * width, x)
    _check_vector("norm_bias", norm_bias, 4 * width, x)
    chosen = choose_merging(x, "merge", (rows, cols), backend).backend
    run = {"reference": reference.merge, "torch": torch_merging.merge, "triton": fused.merge}
    return run[chosen](x, weight, bias, (rows, cols), norm_weight, norm_bias, eps)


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
    """Project each patch of x's `grid` with `weight`, (4C, C), and scatter it to a 2x2 block.

    Returns (B, T, 4 * rows * cols + R, C). Given a `skip` of that shape and a (C,) `blend`, the
    patches are `lerp(unmerged, skip, blend)`. The registers are x's; those of `skip` are unused.
    """
    check_axes("x", x, "BTSC")
    batch, frames, tokens, width = x.shape
    rows, cols = check_grid(grid, tokens)
    check_companion("weight", weight, (4 * width, width), x)
    _check_vector("bias", bias, 4 * width, x)
    _check_vector("blend", blend, width, x)
    if (skip is None) != (blend is None):
        given = "blend" if skip is None else "skip"
        raise ValueError(f"skip and blend go together; got only {given}")
    if skip is not None:
        check_companion("skip", skip, (batch, frames, tokens + 3 * rows * cols, width), x)
    operation = "unmerge" if skip is None else "unmerge with skip"
    chosen = choose_merging(x, operation, (rows, cols), backend).backend
    run = {"reference": reference.unmerge, "torch": torch_merging.unmerge, "triton": fused.unmerge}
    return run[chosen](x, weight, bias, (rows, cols), skip, blend)


def _check_vector(name: str, vector: Tensor | None, size: int, x: Tensor) -> None:
    if vector is not None:
        check_companion(name, vector, (size,), x)
