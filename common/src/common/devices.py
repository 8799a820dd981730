"""Where a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .errors import InputError, first_line

_CPU = torch.device("cpu")


def resolve_device(name: str | torch.device, *, float64: bool = False) -> torch.device:
    """`auto` takes a GPU if there is one, but only a CUDA one for work that needs `float64`."""
    if name == "auto":
        available = {
            "cuda": torch.cuda.is_available(),
            "xpu": torch.xpu.is_available() and not float64,
            "mps": torch.backends.mps.is_available() and not float64,
        }
        return torch.device(next((kind for kind in available if available[kind]), "cpu"))
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Device {name!r} cannot be used ({first_line(error)}). Try --device auto."
        ) from error


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the CPU and this device for a while. `torch.manual_seed` would seed every GPU."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if others:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
