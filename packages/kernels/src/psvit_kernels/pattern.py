"""Which keys a query sees. One description serves all three attentions and every backend."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from psvit_kernels.checks import check_count, check_grid


class Pattern(NamedTuple):
    """A query sees the tokens of `token_mask` in each of the frames of `frame_mask`.

    Patches see each other within `radius` rows and columns. Registers see and are seen by every
    token if `shared`, and otherwise only themselves. With no patches, that gives global attention
    and temporal attention.
    """

    rows: int
    cols: int
    radius: int
    shared: bool
    window: int | None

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
        return [self.rows, self.cols, self.radius, int(self.shared), self.window or 0]

    @classmethod
    def decode(cls, numbers: Sequence[int]) -> "Pattern":
        rows, cols, radius, shared, window = (int(number) for number in numbers)
        return cls(rows, cols, radius, bool(shared), window or None)

    def frames_seen(self, q_frames: int, k_frames: int) -> int:
        """How many of the last key frames any query sees."""
        return k_frames if self.window is None else min(k_frames, q_frames + self.window - 1)

    def token_mask(self, tokens: int, device: torch.device) -> Tensor:
        """(S, S), true where the row's token sees the column's. It is symmetric."""
        token = torch.arange(tokens, device=device)
        return self.sees(token[:, None], token)

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Entries of the token mask, for token numbers that broadcast against each other."""
        cols = max(self.cols, 1)
        near = (query // cols - key // cols).abs() <= self.radius
        near = near & ((query % cols - key % cols).abs() <= self.radius)
        both_patches = (query < self.patches) & (key < self.patches)
        return torch.where(both_patches, near, (query == key) | self.shared)

    def frame_mask(self, q_frames: int, k_frames: int, device: torch.device) -> Tensor:
        """(Tq, Tk), true where the row's frame sees the column's. Queries are the last frames."""
        mask = torch.ones(q_frames, k_frames, dtype=torch.bool, device=device)
        mask = mask.tril(k_frames - q_frames)
        return mask if self.window is None else mask.triu(k_frames - q_frames - self.window + 1)


def temporal_pattern(window: int | None) -> Pattern:
    check_count("window", window, least=1)
    return Pattern(0, 0, 0, False, window)


def spatial_pattern(tokens: int, grid: tuple[int, int], radius: int | None) -> Pattern:
    rows, cols = check_grid(grid, tokens)
    check_count("radius", radius, least=0)
    if radius is None or radius >= max(rows, cols) - 1:
        return Pattern(0, 0, 0, True, 1)
    return Pattern(rows, cols, radius, True, 1)


def spacetime_pattern(
    tokens: int, grid: tuple[int, int], radius: int | None, window: int | None
) -> Pattern:
    rows, cols = check_grid(grid, tokens)
    check_count("radius", radius, least=0)
    check_count("window", window, least=1)
    if radius is None:
        return Pattern(0, 0, 0, True, window)
    if radius == 0:
        return temporal_pattern(window)
    return Pattern(rows, cols, min(radius, max(rows, cols)), False, window)
