"""Where a model runs."""

import torch

from psvit.errors import InputError, first_line


def chosen_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name}: {first_line(error)}") from error
