"""Attention as maps in space and in time, whatever the layout, and how far it reaches.

T frames    H heads    S tokens of a frame    P its patches
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from psvit.errors import InputError
from psvit.model.network import PSViT


@dataclass(frozen=True)
class Maps:
    """One attention on one clip. One that spans both axes gives a map for each."""

    name: str
    axis: Literal["space", "time"]
    grid: tuple[int, int]
    weights: Tensor  # query, then key: (H, T, S, S) in space, and (H, S, T, T) in time

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    def received(self) -> Tensor:
        """(H, T, P), in space: the share of the patches' attention that each one gets."""
        return self.weights[..., : self.patches, : self.patches].mean(dim=2)

    def read_by_registers(self) -> Tensor:
        """(registers, T, P), in space, over all heads."""
        return self.weights[..., self.patches :, : self.patches].mean(dim=0).transpose(0, 1)

    def frames_back(self) -> Tensor:
        """(H, T, P), in time: the mean age of the frames that a patch attends to."""
        times = torch.arange(self.weights.shape[-1])
        return (self.weights[:, : self.patches] * (times[:, None] - times)).sum(dim=3).mT

    def distance(self) -> Tensor:
        """(H,), in space: 0 is a patch's own place, and 1 the farthest patch from it."""
        places = torch.tensor([*itertools.product(*map(range, self.grid))], dtype=torch.float32)
        gaps: Tensor = (places[:, None] - places).norm(dim=2)
        gaps /= gaps.amax(dim=1, keepdim=True).clamp(min=1)
        weights = self.weights[..., : self.patches, : self.patches]
        return ((weights * gaps).sum(dim=3) / weights.sum(dim=3).clamp(min=1e-12)).mean(dim=(1, 2))


def attention_maps(model: PSViT, frames: Tensor) -> Iterator[Maps]:
    """For one clip, (T, C, H, W)."""
    for name, found in model.trace(frames[None]).attention.items():
        weights = found[0].float().cpu()
        if not weights.isfinite().all():
            raise InputError(f"The model's attention reaches NaN or infinity in {name}.")
        if weights.ndim == 5:  # heads, then the query's frame and token, then the key's
            grid = model.config.grid_of(weights.shape[-1])
            yield Maps(name, "space", grid, weights.sum(dim=3))
            yield Maps(name, "time", grid, weights.sum(dim=4).transpose(1, 2))
        elif name.endswith("space"):
            grid = model.config.grid_of(weights.shape[-1])
            yield Maps(name, "space", grid, weights.transpose(0, 1))
        else:
            yield Maps(name, "time", model.config.grid_of(len(weights)), weights.transpose(0, 1))


def position_similarity(model: PSViT) -> dict[str, Tensor]:
    """Cosines between the learned positions, for each axis that has them."""
    tables = dict(model.positions.named_parameters())
    units = {axis: torch.nn.functional.normalize(x.detach().cpu()) for axis, x in tables.items()}
    return {axis: unit @ unit.T for axis, unit in units.items()}
