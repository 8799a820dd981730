"""Compile the shipped kernels for sm_80 and sm_90, with no GPU, and table what they need.

python benchmarks/kernels/compile_table.py [--all]
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).resolve().parents[2] / "packages" / "kernels"
sys.path += [str(PACKAGE / "src"), str(PACKAGE / "tests")]

import kernels_kit as kit
import kernels_launches
import torch
import triton
from triton.backends.compiler import GPUTarget

ARCHITECTURES = (80, 90)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SHARED_LIMIT = 99 * 1024  # of sm_86 and sm_89, the least since sm_80


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    widest_load: int  # in bytes
    narrow_loads: int  # instructions that load half-precision values one by one
    tensor_cores: bool

    def faults(self):
        found = {
            "spills": self.spilled_bytes > 0,
            "needs too much shared memory": self.shared_bytes > SHARED_LIMIT,
            "is not vectorised": self.widest_load < 16 or self.narrow_loads > 0,
        }
        return [fault for fault, holds in found.items() if holds]


class OfflineDriver:
    """Stands in for a GPU, so that Triton specialises the arguments as in a real launch."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def cases(width):
    """psvit's finest level at one head width; merging is at four times that width."""
    shape, tokens = (32, 12, 260, 12, width), (32, 12, 260, 4 * width)
    options = {"causal": False, "scale": 0.3}
    return {
        "temporal, 12 frames": kit.temporal(shape),
        "temporal, 32 frames": kit.temporal((8, 32, *shape[2:])),
        "temporal, 64 frames": kit.temporal((8, 64, *shape[2:])),
        "local": kit.spatial(shape, (16, 16), 1),
        "local space-time": kit.spacetime(shape, (16, 16), 1),
        "global space-time": kit.spacetime(shape, (16, 16), None),
        "temporal, all options": kit.temporal(shape, **options),
        "long temporal, all options": kit.temporal((8, 64, *shape[2:]), **options),
        "local, all options": kit.spatial(shape, (16, 16), 1, registers_first=True, scale=0.3),
        "local space-time, all options": kit.spacetime(
            shape, (16, 16), 1, registers_first=True, **options
        ),
        "global space-time, all options": kit.spacetime(shape, (16, 16), None, **options),
        "merge": kit.merge(tokens, (16, 16)),
        "unmerge": kit.unmerge((32, 12, 68, 4 * width), (8, 8)),
    }


def meta_passes(case, dtype, config=None, tokens_dtype=None):
    """`tokens_dtype` is that of x and the skip, if autocast makes it differ from the weight's."""
    tensors = case.tensors(dtype, "meta")
    for name in tensors.keys() & {"x", "skip"}:
        tensors[name] = tensors[name].to(tokens_dtype or dtype)
    return kernels_launches.passes(case, tensors, config)


def usage(launch, architecture):
    triton.runtime.driver.set_active(OfflineDriver(architecture))
    schedule = {"num_warps": launch.config.warps, "num_stages": launch.config.stages}
    compiled = launch.kernel.warmup(*launch.arguments, grid=(launch.programs,), **schedule)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    ptx = compiled.asm["ptx"]
    loads = [
        int(lanes or 1) * int(bits) // 8
        for lanes, bits in re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    ]
    loads += [int(size, 0) for size in re.findall(r"cp\.async\.c[ag].*?\], (0x\w+|\d+)", ptx)]
    spilled = used["STACK"] + used["LOCAL"]
    shared = compiled.metadata.shared
    return Usage(used["REG"], spilled, shared, max(loads), loads.count(2), "mma" in ptx)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every dtype, and widths 16 to 128")
    parser.add_argument("--only", default="", help="keep the cases whose name holds this text")
    options = parser.parse_args()
    widths, dtypes = ((16, 32, 64, 128), DTYPES) if options.all else ((64, 128), DTYPES[:1])
    print(f"triton {triton.__version__}. Pairs are sm_80 / sm_90.\n")
    print("| Kernel | Pass | Width | Dtype | Registers | Spilled | Shared KiB ", end="")
    print("| Load bytes | Moved / least |", "|---" * 9 + "|", sep="\n")
    faults, names = [], [name for name in cases(16) if options.only in name]
    for name, width, dtype in itertools.product(names, widths, dtypes):
        case = cases(width)[name]
        for direction, step in zip(("forward", "backward"), meta_passes(case, dtype), strict=True):
            usages = [usage(step.launch, architecture) for architecture in ARCHITECTURES]
            registers, spilled, shared, loads, *_ = zip(*usages, strict=True)
            pairs = registers, spilled, [-(-size // 1024) for size in shared], loads
            label = [name, direction, str(case.shape[-1]), str(dtype).removeprefix("torch.")]
            cells = [*label, *(f"{a} / {b}" for a, b in pairs)]
            print(
                "|",
                " | ".join(cells),
                f"| {step.touched_bytes / step.least_bytes:.2f} |",
                flush=True,
            )
            faults += [f"{', '.join(label)} {fault}" for one in usages for fault in one.faults()]
    print("", *faults or ["No faults."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
