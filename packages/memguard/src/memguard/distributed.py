"""Several processes in one job: joining them, what they tell each other, and sharded weights."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn

from memguard._common.devices import resolve_device
from memguard._common.errors import InputError, note

Item = TypeVar("Item")
Result = TypeVar("Result")
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass(frozen=True)
class Ranks:
    """This process's index among those of the job."""

    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result, on every rank. One's InputError is raised on all, so none hangs."""
        if self.count == 1:
            return [work()]
        try:
            mine: Result | InputError = work()
        except InputError as error:
            mine = error
        # Not accelerate's gather_for_metrics, which truncates on an epoch's last batch.
        results: list[Any] = [None] * self.count
        dist.all_gather_object(results, mine)
        for result in results:
            if isinstance(result, InputError):
                raise result
        return results

    def on_main(self, work: Callable[[], Result]) -> Result:
        return cast(Result, self.each(work if self.is_main else lambda: None)[0])

    def share(self, work: Callable[[list[Item]], list[Result]], items: list[Item]) -> list[Result]:
        """Each rank works on its part of the items, and gets the results of all, in their order."""
        by_rank = self.each(lambda: work(items[self.index :: self.count]))
        return [by_rank[at % self.count][at // self.count] for at in range(len(items))]


def warn(*messages: str) -> None:
    """Once for the whole job, and not once for each process."""
    for message in messages if Ranks.current().is_main else ():
        note(f"memguard: {message}")


@contextmanager
def launched(device: str) -> Iterator[tuple[Ranks, str]]:
    """Yield this process's place among them, and its own device."""
    if all(os.environ.get(name, "1") == "1" for name in _SIZES):
        yield Ranks(), device
        return
    # Imported later, as an optimiser does, its default arguments keep the group alive.
    from torch.distributed import nn as _  # noqa: F401

    is_ours = not dist.is_initialized()
    state = PartialState(cpu=resolve_device(device).type == "cpu")
    try:
        yield Ranks.current(), "cpu" if state.device.type == "cpu" else str(state.device)
        if dist.get_backend() == "gloo":
            # Its threads free the last tensors late, and abort the process if Python is exiting.
            dist.barrier()
    finally:
        if is_ours:
            gc.collect()  # a wrapped model holds the group, and with it the threads
            dist.destroy_process_group()


def is_shard(weight: Tensor) -> bool:
    """One rank's part of a weight, as FSDP2 keeps it."""
    return hasattr(weight, "full_tensor")


def sharding_of(model: nn.Module) -> Literal["FSDP1", "FSDP2", "DeepSpeed ZeRO-3"] | None:
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        return "DeepSpeed ZeRO-3"
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        return "FSDP1"
    return "FSDP2" if any(map(is_shard, model.parameters())) else None
