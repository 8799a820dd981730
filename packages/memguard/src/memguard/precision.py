"""Running memguard's own forward passes in the mixed precision that training uses.

Outside it FlashAttention refuses float32 weights, and the starting model's probabilities would
differ from training's by rounding alone.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.state import AcceleratorState

# As accelerate and Lightning name them.
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


def autocast_now(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast_of_trainer(trainer: Any) -> torch.dtype | None:
    """accelerate puts it on the model only once train() has begun, and never on a copy."""
    accelerator = trainer.accelerator
    return DTYPES.get(accelerator.mixed_precision) if accelerator.native_amp else None


def autocast_of_loop(model: Any, loader: Any = None) -> torch.dtype | None:
    """The one in force, or accelerate's if that prepared the model or the loader."""
    is_prepared = any(getattr(one, "_is_accelerate_prepared", False) for one in (model, loader))
    prepared = DTYPES.get(AcceleratorState().mixed_precision) if is_prepared else None
    return autocast_now(_device(model)) or prepared


def autocasting(model: Any, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    if dtype is None:
        return nullcontext()
    # The cache would hold a second copy of the weights, and a stale one after a rollback.
    return torch.autocast(_device(model).type, dtype, cache_enabled=False)


def _device(model: Any) -> torch.device:
    device: torch.device = next(
        weight.device for weight in model.parameters() if not weight.is_meta
    )
    return device
