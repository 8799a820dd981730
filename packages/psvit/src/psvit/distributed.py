"""DDP and FSDP, over the processes that `accelerate launch` or `torchrun` started."""

import atexit
import gc
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from psvit._common.devices import resolve_device
from psvit._common.errors import InputError
from psvit.parts.layers import Layer

Result = TypeVar("Result")


class Processes:
    def __init__(self, device: str | torch.device) -> None:
        self.device, self.rank, self.count = resolve_device(device), 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            # Imported later, as an optimiser does, its default arguments keep the group alive.
            from accelerate import PartialState
            from torch.distributed import nn as _  # noqa: F401

            if not distributed.is_initialized():
                atexit.register(_leave)
            state = PartialState(cpu=self.device.type == "cpu")
            self.rank, self.count = state.process_index, state.num_processes
            self.device = self.device if self.device.type == "cpu" else state.device
        self.is_main = self.rank == 0

    def wrap(self, model: nn.Module) -> nn.Module:
        """accelerate's own FSDP wrapping runs on GPUs alone, so it could not be tested."""
        if self.count > 1 and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            from torch.distributed import device_mesh, fsdp

            mesh = device_mesh.init_device_mesh(self.device.type, (self.count,))
            # torch's caches keep the mesh for ever, and it must let go of the group: see `_leave`.
            atexit.register(getattr(mesh, "_pg_registry", {}).clear)
            for part in [*(m for m in model.modules() if isinstance(m, Layer)), model]:
                fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=True)
            fsdp.register_fsdp_forward_method(model, "rollout")
        elif self.count > 1:
            return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        return model

    def mean(self, value: Tensor) -> float:
        if self.count > 1:
            distributed.all_reduce(value := value.clone())
        return float(value) / self.count

    def on_main(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Every process gets the main one's result, or its error."""
        if self.count == 1:
            return work(*arguments)
        try:
            outcome: list[Any] = [work(*arguments) if self.is_main else None]
        except InputError as error:
            outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]


def _leave() -> None:
    """End the group's threads. One that frees a tensor as Python shuts down aborts the process."""
    if distributed.is_initialized() and distributed.get_backend() == "gloo":
        gc.collect()  # a wrapped model holds the group
        distributed.destroy_process_group()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    """The whole of an FSDP shard. Every process must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def sharded_like(tensor: Tensor, other: Any) -> Tensor:
    if not is_sharded(other):
        return tensor.to(other.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
