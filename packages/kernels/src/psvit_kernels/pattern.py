"""Which keys a query sees, and where a frame's patches are. One description serves all backends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from psvit_kernels.checks import check_count, check_flag, check_grid


class Pattern(NamedTuple):
    """A query sees the tokens of `token_mask` in each of the frames of `frame_mask`.

    Patches see each other within `radius` rows and columns. Registers see and are seen by every
    token if `shared`, and otherwise only themselves. With no patches, that gives global attention
    and temporal attention. `offset` registers come before the patches: none, or all of them.
    """

    rows: int
    cols: int
    radius: int
    shared: bool
    window: int | None
    causal: bool = True
    offset: int = 0

    @property
    def patches(self) -> int:
        return self.rows * self.cols

    @property
    def is_temporal(self) -> bool:
        return self.patches == 0 and not self.shared

    @property
    def is_global(self) -> bool:
        return self.patches == 0 and self.shared

    def encode(self) -> list[int]:
        """As the plain integers that a registered operator can take."""
        in_space = self.rows, self.cols, self.radius, int(self.shared)
        return [*in_space, self.window or 0, int(self.causal), self.offset]

    @classmethod
    def decode(cls, numbers: Sequence[int]) -> "Pattern":
        rows, cols, radius, shared, window, causal, offset = (int(number) for number in numbers)
        return cls(rows, cols, radius, bool(shared), window or None, bool(causal), offset)

    def frames_seen(self, q_frames: int, k_frames: int) -> int:
        """How many of the last key frames any query sees."""
        return k_frames if self.window is None else min(k_frames, q_frames + self.window - 1)

    def hides_frames(self, q_frames: int, k_frames: int) -> bool:
        """Whether some query cannot see all of those frames."""
        return q_frames > 1 and (self.causal or (self.window or k_frames) < k_frames)

    def token_mask(self, tokens: int, device: torch.device) -> Tensor:
        """(S, S), true where the row's token sees the column's. It is symmetric."""
        mask = torch.full((tokens, tokens), self.shared, device=device)
        mask.diagonal().fill_(True)
        # Built from rows and columns, since `sees` would take a dozen passes over a large mask.
        rows, cols = (
            _band(n, n, -self.radius, self.radius, device) for n in (self.rows, self.cols)
        )
        patches = slice(self.offset, self.offset + self.patches)
        near = rows[:, None, :, None] & cols[:, None]
        mask[patches, patches] = near.view(self.patches, self.patches)
        return mask

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Entries of the token mask, for token numbers that broadcast against each other."""
        query, key, cols = query - self.offset, key - self.offset, max(self.cols, 1)
        near = (query // cols - key // cols).abs() <= self.radius
        near = near & ((query % cols - key % cols).abs() <= self.radius)
        both_patches = (query >= 0) & (query < self.patches) & ((key >= 0) & (key < self.patches))
        return torch.where(both_patches, near, (query == key) | self.shared)

    def frame_mask(self, q_frames: int, k_frames: int, device: torch.device) -> Tensor:
        """(Tq, Tk), true where the row's frame sees the column's. Queries are the last frames."""
        first, reach = k_frames - q_frames, (self.window or k_frames) - 1
        ahead = 0 if self.causal else reach
        return _band(q_frames, k_frames, first - reach, first + ahead, device)


def _band(rows: int, cols: int, lowest: int, highest: int, device: torch.device) -> Tensor:
    """True between two diagonals, and on them."""
    return torch.ones(rows, cols, dtype=torch.bool, device=device).triu(lowest).tril(highest)


def temporal_pattern(window: int | None = None, causal: bool = True) -> Pattern:
    check_count("window", window, least=1)
    check_flag("causal", causal)
    return Pattern(0, 0, 0, False, window, causal)


def spatial_pattern(
    tokens: int, grid: tuple[int, int], radius: int | None, registers_first: bool = False
) -> Pattern:
    rows, cols, offset = _place_patches(tokens, grid, radius, registers_first)
    if radius is None or radius >= max(rows, cols) - 1:
        return Pattern(0, 0, 0, True, 1)
    return Pattern(rows, cols, radius, True, 1, True, offset)


def spacetime_pattern(
    tokens: int,
    grid: tuple[int, int],
    radius: int | None,
    window: int | None = None,
    causal: bool = True,
    registers_first: bool = False,
) -> Pattern:
    rows, cols, offset = _place_patches(tokens, grid, radius, registers_first)
    in_time = temporal_pattern(window, causal)
    if radius is None:
        return Pattern(0, 0, 0, True, window, causal)
    if radius == 0:
        return in_time
    return Pattern(rows, cols, min(radius, max(rows, cols)), False, window, causal, offset)


def _place_patches(
    tokens: int, grid: tuple[int, int], radius: int | None, registers_first: bool
) -> tuple[int, int, int]:
    """Their rows, columns and offset, once the arguments are checked."""
    rows, cols = check_grid(grid, tokens)
    check_count("radius", radius, least=0)
    check_flag("registers_first", registers_first)
    return rows, cols, tokens - rows * cols if registers_first else 0


def score_scale(q: Tensor, scale: float | None) -> float:
    """What multiplies the products of queries and keys."""
    return float(q.shape[-1] ** -0.5 if scale is None else scale)


def split_tokens(x: Tensor, patches: int, registers_first: bool) -> tuple[Tensor, Tensor]:
    """Views of the patches and of the registers.

    Unlike two slices, a split has a backward pass that fills no tensor with zeros.
    """
    cut = x.shape[2] - patches if registers_first else patches
    before, after = x.split([cut, x.shape[2] - cut], 2)
    return (after, before) if registers_first else (before, after)


def join_tokens(patches: Tensor, registers: Tensor, registers_first: bool) -> Tensor:
    return torch.cat([registers, patches] if registers_first else [patches, registers], 2)
