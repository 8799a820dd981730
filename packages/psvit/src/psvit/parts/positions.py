"""Position embeddings: learned, sinusoidal and rotary."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from psvit.config import PSViTConfig

# Clips and grids are tens of steps long, not the thousands of a language model.
_POSITION_BASE = 100.0


class PositionEmbedding(nn.Module):
    """Learned or sinusoidal positions, added to the patches. An axis with RoPE has none."""

    space: Tensor | None
    time: Tensor | None

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        axes = [_sinusoids(axis, config.width // 2) for axis in _coordinates(config.grid())]
        for name, scheme, waves in (
            ("space", config.space_positions, torch.cat(axes, dim=-1)),
            ("time", config.time_positions, _sinusoids(torch.arange(config.context), config.width)),
        ):
            if name == "space" and config.sprites:  # which have no order, and know their places
                self.register_buffer(name, None)
            elif scheme == "learned":
                self.register_parameter(name, nn.Parameter(0.3 * torch.randn_like(waves)))
            else:
                self.register_buffer(name, None if scheme == "rotary" else waves, persistent=False)

    def forward(self, patches: Tensor, start: int) -> Tensor:
        if self.space is not None:
            patches = patches + self.space
        if self.time is not None:
            patches = patches + self.time[start : start + patches.shape[1], None]
        return patches


@dataclass(frozen=True)
class RoPE:
    """Rotary position embedding for the frames of one pass, whose layers share its tables."""

    config: PSViTConfig
    times: Tensor
    device: torch.device
    tables: dict[tuple[tuple[int, int] | None, bool], Tensor] = field(default_factory=dict)

    def rotate(self, x: Tensor, grid: tuple[int, int] | None, in_time: bool) -> Tensor:
        """Rotate (B, T, S, heads, D) by the axes that an attention spans."""
        grid = grid if self.config.space_positions == "rotary" else None
        in_time = in_time and self.config.time_positions == "rotary"
        if grid is None and not in_time:
            return x
        if (grid, in_time) not in self.tables:
            self.tables[grid, in_time] = self._table(grid, in_time)
        turn, pairs = self.tables[grid, in_time], x.unflatten(-1, (-1, 2))
        if x.element_size() <= 4 and not torch.compiler.is_compiling():
            # Few passes over memory, but complex numbers do not compile.
            turned = torch.view_as_complex(pairs.float()) * torch.view_as_complex(turn)
            return torch.view_as_real(turned).flatten(-2).to(x.dtype)
        (a, b), (cos, sin) = pairs.unbind(-1), turn.unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)

    def _table(self, grid: tuple[int, int] | None, in_time: bool) -> Tensor:
        """(T, S, heads, D/2, 2), where T or S may be 1. Each axis turns its own share of a head."""
        config, axes = self.config, [self.times[:, None]] if in_time else []
        if grid is not None:
            axes += [functional.pad(x, (0, config.registers))[None] for x in _coordinates(grid)]
        places = torch.broadcast_tensors(*axes)
        shares = [(config.head_dim // 2 + i) // len(axes) for i in range(len(axes))]
        angles = torch.cat([_angles(*axis) for axis in zip(places, shares, strict=True)], dim=-1)
        turn = torch.stack([angles.cos(), angles.sin()], dim=-1).float().to(self.device)
        return turn[:, :, None].repeat(1, 1, config.heads, 1, 1)


def _angles(places: Tensor, count: int) -> Tensor:
    """float64 keeps a long rollout's angles exact."""
    return places[..., None] * _POSITION_BASE ** -(torch.arange(count, dtype=torch.float64) / count)


def _sinusoids(places: Tensor, width: int) -> Tensor:
    angles = _angles(places, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float()


def _coordinates(grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    patches = torch.arange(grid[0] * grid[1])
    return patches // grid[1], patches % grid[1]
