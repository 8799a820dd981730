"""How to fine-tune."""

import math
from dataclasses import dataclass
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
