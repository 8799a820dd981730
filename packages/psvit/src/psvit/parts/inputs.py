"""From frames, masks, constant fields and actions to what the first layer reads."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from psvit._common.errors import InputError
from psvit.config import PSViTConfig, stem_ages

# A force shows in the frames only some steps after it acts, so a token is told the last few.
ACTION_AGES = 3


@dataclass(frozen=True)
class Conditions:
    """What a model is told beside the frames, normalised."""

    actions: Tensor | None = None  # (B, T, ACTION_AGES * A)
    constants: Tensor | None = None  # (B, K, H, W)

    def during(self, start: int, stop: int | None = None) -> Conditions:
        return self if self.actions is None else replace(self, actions=self.actions[:, start:stop])


class Scale(nn.Module):
    """Normalises the `count` quantities along axis 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("std", torch.ones(count))

    def fit(self, sample: Tensor) -> None:
        self.mean[:], std = moments(sample, 1)
        self.std[:] = std.where(std > 0, 1)

    def forward(self, values: Tensor) -> Tensor:
        return ((values.to(self.mean).movedim(1, -1) - self.mean) / self.std).movedim(-1, 1)


def moments(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation at each place along an axis, of what is not missing."""
    rows = values.movedim(axis, 0).flatten(1).double()
    mean, count = rows.nanmean(dim=1).nan_to_num(), (~rows.isnan()).sum(dim=1)
    return mean, ((rows - mean[:, None]).square().nansum(dim=1) / (count - 1).clamp(min=1)).sqrt()


def whitener(rows: Tensor, least_variance: float) -> Tensor:
    """The (..., n, n) that leaves the columns of (..., N, n) uncorrelated, and of one size."""
    rows = rows.double()
    variances, patterns = torch.linalg.eigh(rows.mT @ rows / rows.shape[-2])
    return patterns * (variances[..., None, :] + least_variance).rsqrt() @ patterns.mT  # type: ignore[no-any-return]


def check_given(name: str, given: Tensor | None, *shapes: tuple[int, ...]) -> None:
    """It must have one of the shapes, or be None where the model takes none of it."""
    if 0 in shapes[-1]:
        if given is not None:
            raise InputError(f"This model was trained without {name}. Leave them out.")
    elif given is None or given.shape not in shapes:
        found = "none" if given is None else tuple(given.shape)
        raise InputError(f"This model needs {name} of shape {shapes[0]}, and got {found}.")


def with_earlier(actions: Tensor) -> Tensor:
    """(B, T, A) to (B, T, ACTION_AGES * A). Those before the first are taken as average."""
    return functional.pad(actions, [0, 0, ACTION_AGES - 1, 0]).unfold(1, ACTION_AGES, 1).flatten(2)


def input_planes(config: PSViTConfig) -> int:
    """Each frame's channels, the oldest first; then the last one's mask, and the constants."""
    return (len(stem_ages(config)) + config.masked) * config.channels + len(config.constants)


def padded(planes: Tensor, reach: int, periodic: str, mirror: Tensor | None = None) -> Tensor:
    """Extend (..., P, H, W) around a periodic axis, and beyond a wall with zeros or its mirror.

    `mirror` is (2, P, 1, 1): the sign of each plane's image, in the walls of y and of x.
    """
    for axis, name in ((-2, "y"), (-1, "x")):
        side = planes.shape[axis]
        first, last = planes.narrow(axis, 0, reach), planes.narrow(axis, side - reach, reach)
        if name in periodic:
            before, after = last, first
        elif mirror is None:
            before = after = torch.zeros_like(first)
        else:
            before, after = (mirror[axis] * edge.flip(axis) for edge in (first, last))
        planes = torch.cat([before, planes, after], dim=axis)
    return planes


def patches(planes: Tensor, config: PSViTConfig) -> Tensor:
    """(B, T, P, H, W) to (B, T, patches, values), each with its overlap."""
    overlap, step = config.stem_overlap, config.patch_size
    planes = padded(planes, overlap, config.periodic) if overlap else planes
    tiles = planes.unfold(3, step + 2 * overlap, step).unfold(4, step + 2 * overlap, step)
    return tiles.permute(0, 1, 3, 4, 2, 5, 6).flatten(4).flatten(2, 3)
