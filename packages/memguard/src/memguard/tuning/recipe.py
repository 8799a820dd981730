"""How to fine-tune, and with how much privacy."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from memguard._common.errors import InputError

Tune = Literal["full", "lora", "top"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to fine-tune. The optimiser is AdamW, with the learning rate decayed linearly to zero.

    Attributes:
        tune: All weights, a LoRA adapter on every linear layer, or the `top_layers` only.
        top_layers: How many layers train with `tune="top"`.
        lora_rank: The adapter's rank with `tune="lora"`. Its alpha is twice that.
        epochs: Passes over the data.
        learning_rate: By default 5e-5, or 2e-4 for LoRA.
        batch_size: Records in a forward pass, on each process.
        accumulation: Forward passes in an optimiser step.
        seed: Seeds the order of the records, dropout and an adapter's starting weights.
        device: "auto", "cpu" or "cuda". Choose among GPUs with CUDA_VISIBLE_DEVICES.
    """

    tune: Tune = "full"
    top_layers: int = 2
    lora_rank: int = 16
    epochs: float = 3
    learning_rate: float | None = None
    batch_size: int = 8
    accumulation: int = 1
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.tune not in ("full", "lora", "top"):
            raise InputError("tune must be full, lora or top.")
        if self.device not in ("auto", "cpu", "cuda"):
            raise InputError("device must be auto, cpu or cuda. Pick GPUs by CUDA_VISIBLE_DEVICES.")
        if not 0 <= self.seed < 2**31:
            raise InputError("seed must be from 0 to 2**31 - 1.")
        for name in ("top_layers", "lora_rank", "epochs", "rate", "batch_size", "accumulation"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{'learning_rate' if name == 'rate' else name} must be over 0.")

    @property
    def rate(self) -> float:
        """The learning rate, with its default filled in."""
        if self.learning_rate is not None:
            return self.learning_rate
        return 2e-4 if self.tune == "lora" else 5e-5


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Train with differential privacy (DP-SGD). It needs the opacus package.

    The unit that it protects is a person under `group_by`, or else a record with its exact copies.

    Attributes:
        epsilon: The whole run's budget. The smaller, the stronger the guarantee.
        delta: The chance allowed for the bound to fail. It must be under 1 / units. By default
            1e-5, or a smaller power of ten beyond 10,000 units.
        batch_units: About how many units a step draws. By default 5 times the square root of their
            number. The recipe's `batch_size` sets only how many records are read at once.
        clip_norm: The greatest length that one unit's gradient may have.
        learning_rate: In place of the recipe's. If neither has one, 5e-4, or 2e-3 for LoRA.
        public_start: The starting model is a fine-tune, but of data that needs no protection.
    """

    epsilon: float
    delta: float | None = None
    batch_units: int | None = None
    clip_norm: float = 0.1
    learning_rate: float | None = None
    public_start: bool = False

    def __post_init__(self) -> None:
        # Beyond these, numerical accounting fails, or takes hours.
        if not 0.05 <= self.epsilon <= 100:
            raise InputError("epsilon must be from 0.05 to 100. Usual values are 1 to 8.")
        if self.delta is not None and not 1e-12 <= self.delta < 1:
            raise InputError("delta must be from 1e-12 to under 1 / units, such as 1e-5.")
        for name in ("batch_units", "clip_norm", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be over 0.")

    def tuned(self, recipe: Recipe) -> Recipe:
        """The recipe with its learning rate for private training, which takes few, large steps.

        Args:
            recipe: As it would be used without privacy.

        Raises:
            InputError: If it accumulates gradients, which `batch_units` takes the place of.
        """
        if recipe.accumulation != 1:
            raise InputError("With --epsilon, --batch-units sets a step. Leave out --accumulation.")
        default = 2e-3 if recipe.tune == "lora" else 5e-4
        return replace(recipe, learning_rate=self.learning_rate or recipe.learning_rate or default)
