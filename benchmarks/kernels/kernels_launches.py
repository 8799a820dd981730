"""The kernel launches behind a case, forward and backward, for compiling and tuning them alone."""

import importlib
from typing import Any, NamedTuple


class Pass(NamedTuple):
    """A launch; the least bytes that its job needs; the bytes of every tensor that it touches."""

    launch: Any
    least_bytes: int
    touched_bytes: int


def benchmark_of(case):
    """Imported late, since it imports triton."""
    return importlib.import_module(f"benchmark_triton_{case.family}")


def passes(case, tensors, config=None):
    """The forward and the backward pass. Running the first makes the second's inputs valid."""
    return benchmark_of(case).passes(case, tensors, config)


def nbytes(*tensors):
    return sum(tensor.nbytes for tensor in tensors)
