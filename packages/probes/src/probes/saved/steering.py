"""Adding a probe's direction to a running model, or removing it."""

from collections.abc import Callable

import torch
from torch import Tensor

from probes._common.errors import InputError, check_choice
from probes.saved.storage import Stored

# An attention sink has over this many times a usual token's norm. Its share of any direction is
# huge and means nothing, so removing that would be a hard push that every later token attends to.
_SINK = 10


def class_towards(stored: Stored, towards: str | None) -> int:
    """The row of `directions` to steer along."""
    classes = stored.settings.classes
    name = stored.settings.positive if towards is None else towards
    if not classes and towards is None:
        return 0
    if name is None:
        raise InputError(f"Name the class to steer towards (--towards): {', '.join(classes)}.")
    name = str(name) if str(name) in classes else str(name).lower()  # as True is read
    check_choice("class", name, classes)
    return classes.index(name)


def direction_of(stored: Stored, towards: str | None, random: int | None = None) -> Tensor:
    """With a seed for `random`, a random direction of the same length."""
    direction = stored.directions[class_towards(stored, towards)]
    if not direction.any():
        raise InputError(
            f"The classes' means are equal at layer {stored.settings.layer}, so there is no "
            "direction. Train the probe on another layer, or with another --pooling."
        )
    if random is None:
        return direction
    noise = torch.randn(len(direction), generator=torch.Generator().manual_seed(random))
    return noise * float(direction.norm() / noise.norm())


def edit(
    stored: Stored, direction: Tensor, strength: float, *, remove: bool
) -> Callable[[Tensor], Tensor]:
    """Removal leaves every token at train's mean along the direction, and comes first."""
    parts = torch.stack([direction * strength, direction / direction.norm(), stored.centre])
    limit = _SINK * float(stored.identity.states.norm(dim=1).median())

    def change(state: Tensor) -> Tensor:
        nonlocal parts
        step, unit, mean = parts = parts.to(state.device)
        moved = state.float()
        if remove:
            along = ((moved - mean) @ unit).where(moved.norm(dim=-1) < limit, 0)
            moved = moved - along[..., None] * unit
        return torch.add(moved, step).to(state.dtype)

    return change
