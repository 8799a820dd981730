"""Joining the processes that `accelerate launch` or torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from accelerate import PartialState

from memguard._common.devices import resolve_device
from memguard.ranks import Ranks

_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@contextmanager
def launched(device: str) -> Iterator[tuple[Ranks, str]]:
    """Yield this process's place among them, and its own device."""
    if all(os.environ.get(name, "1") == "1" for name in _SIZES):
        yield Ranks(), device
        return
    is_ours = not dist.is_initialized()
    state = PartialState(cpu=resolve_device(device).type == "cpu")
    try:
        yield Ranks.current(), "cpu" if state.device.type == "cpu" else str(state.device)
    finally:
        if is_ours:
            dist.destroy_process_group()
