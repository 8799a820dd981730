"""Positions: added to the tokens, or applied to queries and keys as rotations.

T frames    S tokens of a frame    W model width    H heads    D head width
"""

import torch
from torch import Tensor, nn

from psvit.model.config import PSViTConfig

# Clips and grids are tens of steps long, not the thousands of a language model.
_LONGEST_WAVE = 100.0


def _angles(places: Tensor, count: int) -> Tensor:
    """float64 keeps a long rollout's angles exact."""
    rates = _LONGEST_WAVE ** -(torch.arange(count, dtype=torch.float64) / count)
    return places[..., None] * rates


def _coordinates(grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    patches = torch.arange(grid[0] * grid[1])
    return patches // grid[1], patches % grid[1]


def _waves(places: Tensor, width: int) -> Tensor:
    angles = _angles(places, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float()


class AddedPositions(nn.Module):
    space: Tensor | None
    time: Tensor | None

    def __init__(self, config: PSViTConfig) -> None:
        super().__init__()
        axes = [_waves(axis, config.width // 2) for axis in _coordinates(config.grid())]
        tables = {
            "space": (config.space_positions, torch.cat(axes, dim=-1)),
            "time": (config.time_positions, _waves(torch.arange(config.context), config.width)),
        }
        for name, (scheme, waves) in tables.items():
            if scheme == "learned":
                self.register_parameter(name, nn.Parameter(0.3 * torch.randn_like(waves)))
            else:
                table = waves if scheme == "sinusoidal" else None
                self.register_buffer(name, table, persistent=False)

    def forward(self, patches: Tensor, start: int) -> Tensor:
        if self.space is not None:
            patches = patches + self.space
        if self.time is not None:
            patches = patches + self.time[start : start + patches.shape[1], None]
        return patches


class Rotations:
    """The rotations of one pass, which its layers share."""

    def __init__(self, config: PSViTConfig, start: int, frames: int, device: torch.device) -> None:
        self._config, self._times = config, torch.arange(start, start + frames)
        self._device = device
        self._tables: dict[tuple[tuple[int, int] | None, bool], Tensor] = {}

    def fresh(self) -> "Rotations":
        return Rotations(self._config, int(self._times[0]), len(self._times), self._device)

    def apply(self, x: Tensor, *, grid: tuple[int, int] | None, time: bool) -> Tensor:
        """Rotate (B, T, S, H, D) by the axes that an attention spans."""
        grid = grid if self._config.space_positions == "rotary" else None
        time = time and self._config.time_positions == "rotary"
        if grid is None and not time:
            return x
        if (grid, time) not in self._tables:
            self._tables[grid, time] = self._table(grid, time)
        turn, pairs = self._tables[grid, time], x.unflatten(-1, (-1, 2))
        if x.element_size() <= 4 and not torch.compiler.is_compiling():
            # Few passes over memory, but complex numbers do not compile.
            turned = torch.view_as_complex(pairs.float()) * torch.view_as_complex(turn)
            return torch.view_as_real(turned).flatten(-2).to(x.dtype)
        (a, b), (cos, sin) = pairs.unbind(-1), turn.unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)

    def _table(self, grid: tuple[int, int] | None, time: bool) -> Tensor:
        """(T, S, H, D/2, 2), where T or S may be 1. Each axis turns its own share of a head."""
        axes = [self._times[:, None]] if time else []
        if grid is not None:
            padding = (0, self._config.registers)
            axes += [nn.functional.pad(axis, padding)[None] for axis in _coordinates(grid)]
        pairs = self._config.head_dim // 2
        places = torch.broadcast_tensors(*axes)
        shares = [(pairs + i) // len(axes) for i in range(len(axes))]
        angles = torch.cat([_angles(*axis) for axis in zip(places, shares, strict=True)], dim=-1)
        turn = torch.stack([angles.cos(), angles.sin()], dim=-1).float().to(self._device)
        return turn[:, :, None].repeat(1, 1, self._config.heads, 1, 1)
