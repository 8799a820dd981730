"""Keeping a bitsandbytes 4-bit base fit for training."""

from torch import nn


def forbid_repacking(model: nn.Module) -> None:
    """Call before any pass in eval mode.

    On a CPU with AVX512-BF16, that pass would repack the weights for good, for a kernel that has
    no backward pass. Training would go on with no error and wrong gradients.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
