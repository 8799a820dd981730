"""The few things that processes of one job tell each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch.distributed as dist

from memguard._common.errors import InputError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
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
