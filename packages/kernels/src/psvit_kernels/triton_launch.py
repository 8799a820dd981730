"""A kernel call as a value, so that what is run, compiled offline and tuned is one thing."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.language import constexpr


class Config(NamedTuple):
    """Tile sizes and scheduling. What `block_m`, `block_n` and `block_k` count is the kernel's."""

    block_m: int
    block_n: int
    warps: int
    stages: int = 1
    block_k: int = 0


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    config: Config
    device: torch.device

    def run(self) -> None:
        if not self.programs:
            return
        call, config = self.kernel[(self.programs,)], self.config
        # Triton launches on the current GPU, wherever the tensors are. An index of -1 is none.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            call(*self.arguments, num_warps=config.warps, num_stages=config.stages)


def strided(tensor: Tensor, axes: int) -> tuple[Any, ...]:
    """A tensor as a kernel takes it: with the strides of its first axes, and dense after them."""
    if tensor.ndim > axes and tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    return tensor, *tensor.stride()[:axes]


@functools.lru_cache(maxsize=256)
def constants(geometry: Any) -> Any:
    """A named tuple as a kernel's constant. Triton 3.6 needs each field marked as well."""
    return geometry._make(map(constexpr, geometry))


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int) -> int:
    """The next power of two that a tensor core takes."""
    return max(16, 1 << (size - 1).bit_length())
