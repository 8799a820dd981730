"""Whether, and how, a model's weights are spread over the ranks."""

from typing import Literal

from torch import Tensor, nn

Sharding = Literal["FSDP1", "FSDP2", "DeepSpeed ZeRO-3"]


def is_shard(weight: Tensor) -> bool:
    """One rank's part of a weight, as FSDP2 keeps it."""
    return hasattr(weight, "full_tensor")


def sharding_of(model: nn.Module) -> Sharding | None:
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        return "DeepSpeed ZeRO-3"
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        return "FSDP1"
    return "FSDP2" if any(map(is_shard, model.parameters())) else None
