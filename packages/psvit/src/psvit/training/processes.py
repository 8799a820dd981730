"""The processes of a run, as `accelerate launch` or `torchrun` started them."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from psvit._common.devices import resolve_device
from psvit._common.errors import InputError
from psvit.model.layers import Layer

Result = TypeVar("Result")


class Processes:
    def __init__(self, device: str | torch.device) -> None:
        self.device, self.rank, self.count = resolve_device(device), 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import PartialState

            state = PartialState(cpu=self.device.type == "cpu")
            self.rank, self.count = state.process_index, state.num_processes
            self.device = self.device if self.device.type == "cpu" else state.device
        self.is_main = self.rank == 0
        self.shards = self.count > 1 and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"

    def spread(self, model: nn.Module) -> nn.Module:
        """accelerate's own FSDP wrapping runs on GPUs alone, so it could not be tested."""
        if self.shards:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

            mesh = init_device_mesh(self.device.type, (self.count,))
            for part in [*(m for m in model.modules() if isinstance(m, Layer)), model]:
                fully_shard(part, mesh=mesh, reshard_after_forward=True)
            register_fsdp_forward_method(model, "rollout")
        elif self.count > 1:
            return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        return model

    def mean(self, value: Tensor) -> float:
        if self.count > 1:
            distributed.all_reduce(value := value.clone())
        return float(value) / self.count

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Every process gets the main one's result, or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except InputError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]
