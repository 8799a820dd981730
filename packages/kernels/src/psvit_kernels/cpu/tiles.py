"""Local attention cut into tiles: a block of query patches, and the halo of keys around it."""

import torch
from torch import Tensor

from psvit_kernels.pattern import Pattern

SPARE = -1  # in a query slot that holds no token


def tile_sizes(pattern: Pattern, tokens: int, tile: tuple[int, int]) -> list[tuple[int, int, int]]:
    """For each group that `cut` returns: its tiles, and the queries and keys of each."""
    registers = tokens - pattern.patches
    count, queries, keys = 1, 1, 1
    for length, side in ((pattern.rows, tile[0]), (pattern.cols, tile[1])):
        count *= -(-length // side)
        queries *= min(side, length)
        keys *= halo_length(length, side, pattern.radius)
    if not registers:
        return [(count, queries, keys)]
    if pattern.shared:
        return [(count, queries, keys + registers), (1, registers, tokens)]
    return [(count, queries, keys), (registers, 1, 1)]


def cut(pattern: Pattern, tokens: int, tile: tuple[int, int]) -> list[tuple[Tensor, Tensor]]:
    """Token numbers of queries (N, Q) and keys (N, K): for the patches, then for any registers."""
    own_rows, halo_rows = _spans(pattern.rows, tile[0], pattern.radius)
    own_cols, halo_cols = _spans(pattern.cols, tile[1], pattern.radius)
    queries = _cross(own_rows, own_cols, pattern.cols)
    keys = _cross(halo_rows, halo_cols, pattern.cols)
    everything = torch.arange(tokens)[None]
    registers = everything[:, pattern.patches :]
    if not registers.numel():
        return [(queries, keys)]
    if pattern.shared:
        keys = torch.cat([keys, registers.expand(len(keys), -1)], 1)
        return [(queries, keys), (registers, everything)]
    return [(queries, keys), (registers.T, registers.T)]


def halo_length(length: int, side: int, radius: int) -> int:
    """The longest halo along one axis, once cut off at the borders."""
    starts = range(0, length, side)
    return max(min(start + side + radius, length) - max(start - radius, 0) for start in starts)


def _spans(length: int, side: int, radius: int) -> tuple[Tensor, Tensor]:
    """Each tile's own and halo positions along one axis. A halo slides to stay in the grid."""
    halo = halo_length(length, side, radius)
    starts = torch.arange(0, length, side)[:, None]
    own = starts + torch.arange(min(side, length))
    around = (starts - radius).clamp(0, length - halo) + torch.arange(halo)
    return own.masked_fill(own >= length, SPARE), around


def _cross(rows: Tensor, cols: Tensor, row_length: int) -> Tensor:
    rows, cols = rows[:, None, :, None], cols[None, :, None, :]
    tokens = (rows * row_length + cols).masked_fill((rows == SPARE) | (cols == SPARE), SPARE)
    return tokens.flatten(0, 1).flatten(1)
