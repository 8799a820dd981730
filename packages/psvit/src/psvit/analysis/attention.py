"""Attention as maps in space and in time, whatever the layout, and how far it reaches.

T frames    H heads    S tokens of a frame    P its patches
"""

import functools
import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from psvit._common.errors import InputError
from psvit.analysis.switches import attentions
from psvit.model.config import grid_of
from psvit.model.layers import Attention, Pass
from psvit.model.network import PSViT

Axis = Literal["space", "time"]


@dataclass(frozen=True)
class Maps:
    """One attention on one clip. One that spans both axes gives a map for each."""

    name: str
    axis: Axis
    grid: tuple[int, int]
    weights: Tensor  # query, then key: (H, T, S, S) in space, and (H, S, T, T) in time
    has_readers: bool = False  # registers that see the patches, which local space-time's do not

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


def attention_maps(model: PSViT, frames: Tensor) -> list[Maps]:
    """For one clip, (T, C, H, W), in the order that the attentions run."""
    found: list[Maps] = []

    def record(name: str, part: Attention, inputs: tuple[Tensor, Pass]) -> None:
        q, k, _ = part.projected(*inputs)
        grid = grid_of(model.config, q.shape[2])
        is_local_in_time = part.span == "spacetime" and part.pattern["radius"] is not None
        has_readers = model.config.registers > 0 and not is_local_in_time
        for axis, weights in _by_axis(part, q, k).items():
            if axis == "space" and q.shape[2] == 1:
                continue  # a frame's only token has nowhere else to look
            if not weights.isfinite().all():
                raise InputError(f"The model's attention reaches NaN or infinity in {name}.")
            found.append(Maps(name, axis, grid, weights.float().cpu(), has_readers))

    with ExitStack() as stack:
        for name, part in attentions(model).items():
            stack.enter_context(part.register_forward_pre_hook(functools.partial(record, name)))
        model.trace(frames[None], attention=False)
    return found


def _by_axis(part: Attention, q: Tensor, k: Tensor) -> dict[Axis, Tensor]:
    if part.span != "spacetime":
        axis: Axis = "space" if part.span == "spatial" else "time"
        return {axis: part.weights(q, k)[0].transpose(0, 1)}
    _, length, tokens, heads, _ = q.shape
    space = q.new_empty(heads, length, tokens, tokens)
    time = q.new_zeros(heads, tokens, length, length)
    # A frame at a time: the whole weights, of (T * S)^2 a head, would take gigabytes.
    for frame in range(length):
        seen = slice(max(0, frame + 1 - part.config.context), frame + 1)
        weights = part.weights(q[:, frame : frame + 1], k[:, seen])[0, :, 0]
        space[:, frame], time[:, :, frame, seen] = weights.sum(dim=2), weights.sum(dim=3)
    return {"space": space, "time": time}


def position_similarity(model: PSViT) -> dict[str, Tensor]:
    """Cosines between the learned positions, for each axis that has them."""
    tables = dict(model.positions.named_parameters())
    units = {axis: torch.nn.functional.normalize(x.detach().cpu()) for axis, x in tables.items()}
    return {axis: unit @ unit.T for axis, unit in units.items()}
