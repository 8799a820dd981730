"""Which implementation serves a call."""

from typing import Literal, NamedTuple

from torch import Tensor

from psvit_kernels.pattern import Pattern

Backend = Literal["auto", "triton", "torch", "reference"]


class Choice(NamedTuple):
    """A backend, the path within it, and why."""

    backend: str
    path: str
    reason: str


def choose_attention(q: Tensor, k: Tensor, pattern: Pattern, backend: Backend) -> Choice:
    return _choose("sdpa", backend)


def choose_merging(x: Tensor, operation: str, backend: Backend) -> Choice:
    return _choose("linear", backend)


def _choose(path: str, backend: Backend) -> Choice:
    if backend == "reference":
        return Choice("reference", "dense", "it was asked for")
    if backend not in ("auto", "torch"):
        raise ValueError(f"backend must be auto, torch or reference; got {backend!r}")
    return Choice("torch", path, "it is the only fast path")
