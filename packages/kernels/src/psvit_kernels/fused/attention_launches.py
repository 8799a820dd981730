"""Tile sizes and arguments of the attention kernels."""

from typing import NamedTuple

from torch import Tensor

from psvit_kernels.fused import attention_kernels as kernels
from psvit_kernels.fused.launch import Config, Launch, ceil_div, constants, padded, strided
from psvit_kernels.pattern import Pattern


class Geometry(NamedTuple):
    """The constants of a kernel. Batch, frames and window are not among them."""

    temporal: bool
    shared: bool
    heads: int
    width: int
    scale: float
    tokens: int
    patches: int
    rows: int
    cols: int
    radius: int
    block_m: int  # slots of a tile
    block_n: int  # slots of a block that it meets
    block_d: int
    span: int  # frames of a tile
    tiles: int  # in a span: those of patches, then those of registers
    patch_tiles: int
    tiles_across: int
    tile_rows: int
    tile_cols: int
    halo_rows: int
    halo_cols: int
    patch_keys: int  # that a tile of patches meets in a frame
    patch_steps: int
    registers_see_from: int
    register_steps: int


def geometry(pattern: Pattern, q: Tensor, config: Config) -> Geometry:
    _, _, tokens, heads, width = q.shape
    block_m, block_n = config.block_m, config.block_n
    registers = tokens - pattern.patches
    # As square as powers of two allow, which makes the halo smallest; thin grids get thin tiles.
    tile_rows = 1 << (block_m.bit_length() - 1) // 2
    while tile_rows >= 2 * pattern.rows > 0:
        tile_rows //= 2
    while block_m // tile_rows >= 2 * pattern.cols > 0 and tile_rows < pattern.rows:
        tile_rows *= 2
    tile_cols = block_m // tile_rows
    halo_rows = min(tile_rows + 2 * pattern.radius, pattern.rows)
    halo_cols = min(tile_cols + 2 * pattern.radius, pattern.cols)
    tiles_across = ceil_div(pattern.cols, tile_cols)
    patch_tiles = ceil_div(pattern.rows, tile_rows) * tiles_across
    patch_keys = halo_rows * halo_cols + (registers if pattern.shared else 0)
    registers_see_from = 0 if pattern.shared else pattern.patches
    return Geometry(
        temporal=pattern.is_temporal,
        shared=pattern.shared,
        heads=heads,
        width=width,
        scale=width**-0.5,
        tokens=tokens,
        patches=pattern.patches,
        rows=pattern.rows,
        cols=pattern.cols,
        radius=pattern.radius,
        block_m=block_m,
        block_n=block_n,
        block_d=padded(width),
        span=block_m if pattern.is_temporal else 1,
        tiles=tokens if pattern.is_temporal else patch_tiles + ceil_div(registers, block_m),
        patch_tiles=patch_tiles,
        tiles_across=tiles_across,
        tile_rows=tile_rows,
        tile_cols=tile_cols,
        halo_rows=halo_rows,
        halo_cols=halo_cols,
        patch_keys=patch_keys,
        patch_steps=ceil_div(patch_keys, block_n),
        registers_see_from=registers_see_from,
        register_steps=ceil_div(tokens - registers_see_from, block_n),
    )


def default_config(pattern: Pattern, q: Tensor, frames: int, *, is_backward: bool) -> Config:
    """Small tiles that spill nothing on sm_80 and sm_90. None has been timed."""
    width = padded(q.shape[-1])
    if q.element_size() == 4:
        # Exact float32 products run outside the tensor cores, with their operands in registers.
        return Config(16, 16, 2 if width == 16 else 4 if width <= 64 else 8)
    wide = 2 if width > 64 else 1
    # Narrow heads get fewer warps, so that each thread still has 16 bytes to load.
    most = width // 8
    if pattern.is_temporal:
        if frames <= 16 or (frames > 32 and width == 16):
            return Config(16, 16, wide)
        return Config(32, 32, min(2 * wide, most // 2))
    if pattern.is_global:
        return Config(64, 32, 4 * wide, 2) if is_backward else Config(64, 64 // wide, 4, 2)
    return Config(32, 32, min(4, most)) if is_backward else Config(32, 64 // wide, 2 * wide, 2)


def forward(
    inputs: tuple[Tensor, Tensor, Tensor],
    outputs: tuple[Tensor, Tensor],
    pattern: Pattern,
    config: Config | None = None,
) -> Launch:
    """From q, k and v, to the result and each softmax's top score and 1 / sum."""
    q, k, _ = inputs
    config = config or default_config(pattern, q, k.shape[1], is_backward=False)
    return _launch(kernels.attention_forward, (*inputs, *outputs), q.shape[1], pattern, config)


def backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor],
    pattern: Pattern,
    config: Config | None = None,
) -> Launch:
    frames = inputs[1].shape[1]
    config = config or default_config(pattern, grad, frames, is_backward=True)
    if pattern.is_temporal and frames <= config.block_m:
        kernel, tensors = kernels.short_temporal_backward, [*inputs, grad, *gradients]
    else:
        kernel, tensors = kernels.attention_backward, [*inputs, *outputs, grad, *gradients]
    return _launch(kernel, tuple(tensors), frames, pattern, config)


def _launch(
    kernel: object, tensors: tuple[Tensor, ...], owned_frames: int, pattern: Pattern, config: Config
) -> Launch:
    q, frames = tensors[0], tensors[1].shape[1]
    shape = geometry(pattern, q, config)
    programs = q.shape[0] * ceil_div(owned_frames, shape.span) * shape.tiles * shape.heads
    times = frames - q.shape[1], frames, min(pattern.window or frames, frames)
    arguments = *(strided(tensor, 4) for tensor in tensors), *times, constants(shape)
    return Launch(kernel, programs, arguments, config, q.device)
