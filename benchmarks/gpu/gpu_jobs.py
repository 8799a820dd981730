"""Each package's main jobs, compared between a device and the CPU.

A job is a function of a folder. It builds its models and data there, and returns a function of a
device, which does the work and returns measures: by name, some numbers and the error allowed them.
That is called for the CPU first, so it may read what the CPU's call left in `folder / "cpu"`.
"""

import contextlib
import functools
import importlib
import math
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from stand_in import stand_in

# Errors allowed, as a share of the CPU result's norm. cuDNN's float32 convolutions round as TF32
# does. Training compounds the rounding of bfloat16, and Adam makes a whole step of a tiny gradient.
EXACT, FLOAT32, BFLOAT16, TRAINED = 0.0, 5e-3, 5e-2, 0.3

# The main ones first. The first word names the module, and the rest its function and arguments.
JOBS = (
    "psvit train small",
    "memguard audit",
    "memguard finetune",
    "memguard repair",
    "probes chats",
    "framecast train text-classification",
    "psvit train sprites",
    "psvit train fields",
    "psvit train video",
    "psvit train object",
    "psvit train tiny",
    "framecast train tracking",
    "framecast train colorization",
    "psvit analyses",
    "psvit conditions",
    "probes sweep",
    "probes arrays",
    "probes finetune",
    "probes trees",
    "probes vision",
    "kernels backends",
)
NEED_FLOAT64 = ("probes trees", "probes vision")
LEAST_BYTES = 2**10  # on the device: more than a job that only asks whether it works


def jobs(run):
    """The script's stage."""
    for name in JOBS:
        yield name, functools.partial(_checked, name, run.is_rehearsal)


def _checked(name, is_rehearsal):
    with tempfile.TemporaryDirectory() as folder:
        work = prepared(name, Path(folder))
        wanted = work("cpu")
        with on_gpu(is_rehearsal):
            errors = compared(work("cuda"), wanted)
    worst = max(errors, key=errors.get)
    return {"furthest": worst, "its error": errors[worst], "errors": errors}


@contextlib.contextmanager
def on_gpu(is_rehearsal):
    """Fails if the work within leaves the GPU or a kernel unused. A rehearsal has the stand-in."""
    with stand_in() if is_rehearsal else contextlib.nullcontext(), warnings.catch_warnings():
        # A kernel that fails its first-use check gives way to torch, and the job would pass.
        warnings.filterwarnings("error", "psvit_kernels uses torch")
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.max_memory_allocated()
        yield
        assert torch.cuda.max_memory_allocated() > held + LEAST_BYTES, "the GPU was left unused"


def prepared(name, folder):
    package, function, *arguments = name.split()
    return getattr(importlib.import_module(f"gpu_{package}"), function)(folder, *arguments)


def compared(got, wanted):
    """Each measure's error. Raises if any is over what it is allowed."""
    errors = {name: relative_error(got[name][0], values) for name, (values, _) in wanted.items()}
    faults = [
        f"{name} differs from the CPU's by {error:.2g}, where {wanted[name][1]} is allowed"
        for name, error in errors.items()
        if not error <= wanted[name][1]
    ]
    assert not faults, "; ".join(faults)
    return errors


def relative_error(got, wanted):
    """NaN if either has a NaN, or if `wanted` is empty or all zeros and so could show nothing."""
    got, wanted = _numbers(got), _numbers(wanted)
    if got.shape != wanted.shape:
        return math.inf
    size = np.linalg.norm(wanted)
    return float(np.linalg.norm(got - wanted) / size) if size else math.nan


def _numbers(value):
    """All that there are, however deep in lists and dicts."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return np.concatenate([np.empty(0), *map(_numbers, parts)])
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().float().numpy()
    return np.empty(0) if value is None or isinstance(value, str) else np.ravel(value).astype(float)
