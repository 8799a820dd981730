"""How one call is split: into small attention problems, and those into chunks."""

import functools
import itertools
from collections.abc import Sequence

import torch

from psvit_kernels.cpu import tiles
from psvit_kernels.cpu.gathering import Gatherer, Permuted, Tiled
from psvit_kernels.pattern import Pattern

CPU = torch.device("cpu")


class Layout:
    """The problems of one call. `tile` is the rows and columns of a tile, or () for no tiles."""

    def __init__(
        self,
        pattern: Pattern,
        tile: tuple[int, ...],
        frames: tuple[int, int],
        tokens: int,
        dtype: torch.dtype,
    ) -> None:
        self.queries: Gatherer
        self.keys: Gatherer
        self.splits_tokens = pattern.is_temporal
        self.sizes = problem_sizes(pattern, tile, frames, tokens)
        if pattern.is_temporal:
            self.queries, self.keys = (Permuted((0, 2, 3, 1), n, dtype) for n in frames)
            masks = [torch.ones(1, 1, 1, dtype=torch.bool)]
        elif not tile:
            self.queries, self.keys = (Permuted((0, 3, 1, 2), n * tokens, dtype) for n in frames)
            masks = [pattern.token_mask(tokens, CPU)[None]]
        else:
            groups = tiles.cut(pattern, tokens, (tile[0], tile[1]))
            self.queries = Tiled([q for q, _ in groups], frames[0], tokens, dtype)
            self.keys = Tiled([k for _, k in groups], frames[1], tokens, dtype)
            # A spare slot sees every key, since a row that saw none would give NaN.
            masks = [pattern.sees(q[..., None], k[:, None]) | (q[..., None] < 0) for q, k in groups]
        in_time = pattern.frame_mask(*frames, CPU)[None, :, None, :, None]
        masks = [(in_time & mask[:, None, :, None]).flatten(3).flatten(1, 2) for mask in masks]
        self.biases = [mask.to(dtype).log() for mask in masks]

    def chunks(self, shape: Sequence[int], elements: int) -> list[tuple[slice, ...]]:
        """Slices of (B, T, S, H) whose largest temporary has about `elements` elements."""
        batch, _, tokens, heads, width = shape
        per_head = sum(count * keys * max(queries, width) for count, queries, keys in self.sizes)
        clips = _even_step(batch, elements // (per_head * heads))
        token_step, head_step = tokens, heads
        if self.splits_tokens:
            token_step = _even_step(tokens, elements * tokens // (per_head * heads))
        else:
            head_step = _even_step(heads, elements // per_head)
        axes = (batch, clips), (tokens, token_step), (heads, head_step)
        cuts = [[slice(at, at + step) for at in range(0, size, step)] for size, step in axes]
        return [(b, slice(None), s, h) for b, s, h in itertools.product(*cuts)]


def problem_sizes(
    pattern: Pattern, tile: Sequence[int], frames: tuple[int, int], tokens: int
) -> list[tuple[int, int, int]]:
    """For each group: its problems in one head of one clip, and the queries and keys of each."""
    if pattern.is_temporal:
        sizes = [(tokens, 1, 1)]
    elif not tile:
        sizes = [(1, tokens, tokens)]
    else:
        sizes = tiles.tile_sizes(pattern, tokens, (tile[0], tile[1]))
    return [(count, frames[0] * queries, frames[1] * keys) for count, queries, keys in sizes]


@functools.lru_cache(maxsize=64)
def cached_layout(
    pattern: Pattern,
    tile: tuple[int, ...],
    frames: tuple[int, int],
    tokens: int,
    dtype: torch.dtype,
) -> Layout:
    with CPU:
        return Layout(pattern, tile, frames, tokens, dtype)


def _even_step(size: int, most: int) -> int:
    """The step that cuts `size` into the fewest near-equal pieces of at most `most`."""
    pieces = -(-size // max(most, 1))
    return -(-size // pieces) if size else 1
