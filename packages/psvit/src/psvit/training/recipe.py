"""How a model is trained, and each preset's way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from psvit._common.errors import InputError, unknown
from psvit.checks import check_fields, check_names

Loss = Literal["cross-entropy", "mse", "l1", "ssim", "ms-ssim"]

_LARGE = {"batch_size": 32, "learning_rate": 1e-3, "steps": 50_000}
_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "tiny": {"steps": 5000},
    "hourglass": {"steps": 10_000, "batch_size": 12, "extra_frames": 12, "rollout_frames": 12},
    "small": _LARGE,
    "medium": _LARGE,
    "thesis": {
        "epochs": 500,
        "loss": "ssim",
        "loss_power": 1.0,
        "optimiser": "adam",
        "learning_rate": 3e-5,
        "weight_decay": 1e-4,
        "schedule": "constant",
        "batch_size": 32,
        "extra_frames": 0,
        "noise": "patches",
        "noise_share": 0.2,
        "self_feeding": 0.0,
    },
}
BUDGETS = ("steps", "minutes", "epochs")
_LIMITS: dict[str, tuple[float, float]] = {"loss_power": (0.05, 1), "self_feeding_from": (0, 1)}
_LIMITS |= dict.fromkeys(
    ("weight_decay", "extra_frames", "rollout_frames", "workers"), (0, math.inf)
)
_LIMITS |= {"noise_share": (0, 1), "self_feeding": (0, 1), "seed": (0, 2**32 - 1)}
# These change how fast a run goes, not where it ends, so a resume may change them.
INCIDENTAL = ("accumulation", "activation_checkpointing", "compile", "workers")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    # One of these three is the budget. The last two become steps, once.
    steps: int | None = None
    minutes: float | None = None
    epochs: float | None = None
    seed: int = 0
    loss: Loss | None = None  # cross-entropy for pixels, mse for fields
    loss_power: float = 0.35  # of each frame's loss; under 1, easy frames are made exact too
    optimiser: Literal["muon", "adamw", "adam"] = "muon"
    learning_rate: float | None = None  # by default 0.01, and less for runs of over 3,000 steps
    weight_decay: float = 0.05
    schedule: Literal["linear", "constant"] = "linear"
    batch_size: int = 8  # over all processes
    extra_frames: int = 4  # beyond the context, so that a full window is trained at several places
    noise: Literal["wear", "patches", "none"] = "wear"
    noise_share: float = 0.5  # of the clips for wear, and of the patches for patches
    self_feeding: float = 0.25  # the share of late steps that train on the model's own rollout
    self_feeding_from: float = 0.5  # the share of the run before those
    rollout_frames: int = 4  # `extra_frames`, in those steps
    validations: int | None = None  # by default one for each 500 steps, and ten at most
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    accumulation: int = 1
    activation_checkpointing: bool = False
    compile: bool = False
    workers: int | None = None  # processes that load data

    def __post_init__(self) -> None:
        check_fields(self, _LIMITS)
        if sum(getattr(self, name) is not None for name in BUDGETS) != 1:
            raise InputError("Give one of steps, minutes and epochs.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        if name not in _PRESETS:
            raise unknown("preset", name, _PRESETS)
        check_names(cls, changes, "training setting")
        settings = dict(_PRESETS[name])
        if any(changes.get(budget) is not None for budget in BUDGETS):
            settings |= dict.fromkeys(BUDGETS)
        return cls(**settings | changes)


def is_self_fed(recipe: Recipe, step: int, steps: int) -> bool:
    share, first = recipe.self_feeding, recipe.self_feeding_from * steps
    return step >= first and int((step + 1) * share) > int(step * share)


def rate_at(recipe: Recipe, step: int, steps: int) -> float:
    # At a high rate, a long run spends most of its steps among its own noise.
    peak = recipe.learning_rate or min(1e-2, max(30 / steps, 1e-3))
    if recipe.schedule == "constant":
        return peak
    warm_up = min(max(30, steps // 100), max(1, steps // 5))
    return peak * min((step + 1) / warm_up, (steps - step) / steps)
