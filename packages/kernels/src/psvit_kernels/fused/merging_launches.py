"""Tile sizes and arguments of the merging kernels. `grid` is the coarse one throughout."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from psvit_kernels.fused import merging_kernels as kernels
from psvit_kernels.fused.launch import Config, Launch, ceil_div, constants, padded, strided

SUMMED_ROWS = 32  # in one part of the unmerge's sums


class Geometry(NamedTuple):
    """The constants of a kernel."""

    rows: int
    cols: int
    width: int
    blends: bool
    block_m: int  # rows of a tile
    block_n: int  # its channels
    block_k: int  # input channels in one step of a product
    n_blocks: int
    k_steps: int


def product_config(weight: Tensor) -> Config:
    """Tiles that spill nothing on sm_80 and sm_90. None has been timed."""
    width = padded(min(weight.shape))
    if weight.element_size() == 4:
        return Config(32, min(width, 64), 4, 2, 16)
    return Config(128, min(width, 128), 8, 3, min(width, 32))


def merge(
    x: Tensor,
    projection: tuple[Tensor, Tensor],
    out: Tensor,
    grid: Sequence[int],
    eps: float,
    config: Config | None = None,
) -> Launch:
    config = config or product_config(projection[0])
    shape, count, tiles = _tiling(x, grid, config, blends=False)
    arguments = strided(x, 3), *projection, strided(out, 3), count, x.shape[1], eps, shape
    return Launch(kernels.merge_forward, tiles, arguments, config, x.device)


def merge_backward(
    x: Tensor, dnormed: Tensor, normed: Tensor, dx: Tensor, grid: Sequence[int], eps: float
) -> Launch:
    width = padded(x.shape[-1])
    config = Config(1, width, min(max(width // 128, 1), 16))
    shape, count, _ = _tiling(x, grid, config, blends=False)
    arguments = strided(x, 3), dnormed, normed, strided(dx, 3), x.shape[1], eps, shape
    return Launch(kernels.merge_backward, count, arguments, config, x.device)


def unmerge(
    x: Tensor,
    projection: tuple[Tensor, Tensor],
    blending: tuple[Tensor, Tensor] | None,
    out: Tensor,
    grid: Sequence[int],
    config: Config | None = None,
) -> Launch:
    config = config or product_config(projection[0])
    shape, count, tiles = _tiling(x, grid, config, blends=blending is not None)
    skip = (strided(blending[0], 3), blending[1]) if blending else (None, None)
    arguments = strided(x, 3), *projection, *skip, strided(out, 3), count, x.shape[1], shape
    return Launch(kernels.unmerge_forward, 4 * tiles, arguments, config, x.device)


def unmerge_backward(
    grad: Tensor,
    blending: tuple[Tensor, Tensor] | None,
    outputs: tuple[Tensor, Tensor, Tensor],
    grid: Sequence[int],
) -> Launch:
    """`outputs` are the gathered gradient, the skip's gradient and the partial sums."""
    gathered, dskip, sums = outputs
    config = Config(SUMMED_ROWS, min(padded(grad.shape[-1]), 128), 4)
    shape, count, tiles = _tiling(grad, grid, config, blends=blending is not None)
    skip = (strided(blending[0], 3), blending[1]) if blending else (None, None)
    results = gathered, strided(dskip, 3) if blending else None, sums
    arguments = strided(grad, 3), *skip, *results, count, grad.shape[1], shape
    return Launch(kernels.unmerge_backward, 4 * tiles, arguments, config, grad.device)


def _tiling(
    x: Tensor, grid: Sequence[int], config: Config, *, blends: bool
) -> tuple[Geometry, int, int]:
    """The constants, the number of rows, and the number of tiles that cover (rows, C)."""
    (rows, cols), width = grid, x.shape[-1]
    blocks = config.block_m, config.block_n, config.block_k
    n_blocks, k_steps = ceil_div(width, config.block_n), ceil_div(width, config.block_k or width)
    count = x.shape[0] * x.shape[1] * rows * cols
    shape = Geometry(rows, cols, width, blends, *blocks, n_blocks, k_steps)
    return constants(shape), count, ceil_div(count, config.block_m) * n_blocks
