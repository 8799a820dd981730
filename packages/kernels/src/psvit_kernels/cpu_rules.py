"""Which torch path serves attention on a CPU. `benchmarks/kernels/sweep.py` tests these rules.

SDPA serves unless another path should be clearly faster. The choice follows from the call alone,
never from a timing or from the machine, so that a resumed run computes the same bits.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from psvit_kernels.checks import is_traced, needs_gradient
from psvit_kernels.chunked_attention import tile_sizes
from psvit_kernels.pattern import Pattern
from psvit_kernels.torch_attention import TILES

Sizes = list[tuple[int, int, int]]  # for each group of equal problems: how many, queries, keys


class Prices(NamedTuple):
    """Picoseconds in float32 on one core of an AMD EPYC, by least squares over random shapes."""

    product: int  # a channel of a score
    score: int
    key: int  # a channel of a key, with its value
    query: int  # a channel of a query, with its result
    problem: int
    call: int

    def of_a_head(self, sizes: Sizes, frames: tuple[int, int], width: int) -> int:
        total = 0
        for count, queries, keys in sizes:
            rows, cols = frames[0] * queries, frames[1] * keys
            total += count * rows * cols * (self.product * width + self.score)
            total += count * ((cols * self.key + rows * self.query) * width + self.problem)
        return total


# Without a backward pass, then with one. A call to the tiles is priced at twice what it took,
# since a second thread does not shorten it.
_SDPA = (
    Prices(47, 1130, 530, 1400, 440_000, 40_000_000),
    Prices(160, 3220, 3100, 3100, 1_660_000, 90_000_000),
)
_TILED = (
    Prices(37, 2440, 1470, 2390, 320_000, 210_000_000),
    Prices(100, 5200, 4290, 6650, 630_000, 660_000_000),
)
# The percentage of SDPA's speed that tiles must promise. It covers the fit's error, and other CPUs.
_MARGINS = 145, 120


def attention_path(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> tuple[str, str]:
    """The path, and the reason for it."""
    frames = q.shape[1], pattern.frames_seen(q.shape[1], k.shape[1])
    trains = needs_gradient(q, k, v)
    if pattern.is_temporal:
        return _temporal_path(q, frames, trains)
    if pattern.is_global:
        return "sdpa", "on a CPU, SDPA is fastest when a frame is seen whole"
    batch, _, tokens, heads, width = q.shape
    if pattern.window == 1:
        batch, frames = batch * frames[0], (1, 1)
    compare = _best_tiles if is_traced(q) else _kept_best_tiles
    path, saving, toll = compare(pattern, frames, tokens, width, trains)
    if batch * heads * saving > toll:
        return path, "on a CPU, tiles skip enough masked scores to pay for copying their halos"
    return "sdpa", "on a CPU, tiles would skip too few masked scores to beat SDPA clearly"


def _temporal_path(q: Tensor, frames: tuple[int, int], trains: bool) -> tuple[str, str]:
    (batch, _, tokens, heads, width), (q_frames, k_frames) = q.shape, frames
    sequences = batch * tokens * heads
    is_short = k_frames <= 8 if width <= 32 and not trains else k_frames * width <= 128
    # That path makes copies as large as the cache, which must not outgrow the CPU's own.
    if q_frames == 1 and is_short and sequences * k_frames * width <= 2**21:
        return "one frame", "on a CPU, one query frame is fastest with a short cache left in place"
    # SDPA's toll on each sequence is what chunks save. Long or wide ones outweigh it, and torch
    # has only a slow loop for batched products of fewer than 400 terms.
    if not trains:
        most = 16 if width > 16 else 12
        wins = sequences >= 2048 and width <= 32 and q_frames >= 8 and k_frames <= most
    elif width <= 32:
        wins = sequences >= 512 and q_frames >= 4 and k_frames <= 24
    else:
        wins = sequences >= 2048 and width <= 64 and q_frames >= 8 and k_frames <= 12
    if wins and q_frames * k_frames * width >= 400:
        return "chunked", "on a CPU, many short sequences are fastest in batched products"
    return "sdpa", "on a CPU, only many short and narrow sequences are faster outside SDPA"


def _best_tiles(
    pattern: Pattern, frames: tuple[int, int], tokens: int, width: int, trains: bool
) -> tuple[str, int, int]:
    """The cheapest tiles, what they save on each head of each clip, and what they add to a call."""
    mode = 1 if trains else 0
    sdpa, tiled, margin = _SDPA[mode], _TILED[mode], _MARGINS[mode]
    whole = sdpa.of_a_head([(1, tokens, tokens)], frames, width) * 100
    best, least = "sdpa", whole
    for path, tile in TILES.items():
        price = tiled.of_a_head(tile_sizes(pattern, tokens, tile), frames, width) * margin
        if price < least:
            best, least = path, price
    groups = 2 if tokens > pattern.patches else 1
    return best, whole - least, groups * tiled.call * margin - sdpa.call * 100


_kept_best_tiles = functools.lru_cache(maxsize=256)(_best_tiles)
