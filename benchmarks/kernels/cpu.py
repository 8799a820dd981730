"""Time every CPU path beside plain SDPA, in float32, in turns, and print two tables.

python benchmarks/kernels/cpu.py
"""

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "packages" / "kernels"
sys.path += [str(PACKAGE / "src"), str(PACKAGE / "tests")]

import kernels_kit as kit
import kernels_peers
import torch

from psvit_kernels import explain

COLUMNS = (
    "Case",
    "`auto` takes",
    "ms",
    "Speed over the best peer",
    "Best path",
    "Chosen / best",
    "Whole call / best",
)
LARGE = [
    kit.temporal((4, 12, 256, 4, 32)),
    kit.spatial((1, 6, 1024, 4, 32), (32, 32), 1),
]
# psvit's `tiny`, then single clips of `small` and `medium`. One query frame is cached decoding.
MODEL = [
    kit.temporal((8, 12, 68, 4, 32), window=8),
    kit.temporal((8, 16, 64, 4, 16), window=12),
    kit.temporal((8, 12, 20, 4, 32), window=8),
    kit.temporal((16, 8, 16, 4, 16), window=4),
    kit.temporal((8, 12, 8, 4, 32), window=8),
    kit.temporal((8, 8, 4, 4, 16)),
    kit.spatial((8, 12, 68, 4, 32), (8, 8), 1),
    kit.spatial((8, 8, 64, 4, 16), (8, 8), 1),
    kit.spatial((8, 12, 20, 4, 32), (4, 4), 1),
    kit.spatial((16, 8, 16, 4, 16), (4, 4)),
    kit.spacetime((4, 12, 68, 4, 16), (8, 8), 1, window=8),
    kit.spacetime((8, 12, 20, 4, 32), (4, 4), 1, window=8),
    kit.spacetime((8, 12, 8, 4, 32), (2, 2), 1, window=8),
    kit.temporal((8, 8, 68, 4, 32), q_frames=1),
    kit.temporal((8, 8, 20, 4, 16), q_frames=1),
    kit.spatial((8, 1, 68, 4, 32), (8, 8), 1, q_frames=1),
    kit.spacetime((8, 8, 20, 4, 32), (4, 4), 1, q_frames=1),
    kit.temporal((1, 12, 260, 12, 64)),
    kit.temporal((1, 12, 20, 12, 128)),
    kit.spatial((1, 4, 260, 12, 64), (16, 16), 1),
    kit.spatial((1, 12, 68, 12, 128), (8, 8), 1),
    kit.spatial((1, 12, 20, 12, 64), (4, 4)),
    kit.spacetime((1, 12, 20, 12, 128), (4, 4), 1),
    kit.merge((8, 12, 68, 64), (8, 8)),
    kit.unmerge((8, 12, 20, 64), (4, 4)),
]


def own_paths(case):
    """Every path that can serve the case, with no checks or choosing."""
    if not case.is_attention:
        return {"linear": functools.partial(case, backend="torch")}
    return {path: functools.partial(kit.forced, path, case) for path in kit.paths(case)}


def stepper(function, tensors, grad):
    """Forward, and backward too if there is a `grad`."""
    if grad is None:
        return torch.no_grad()(lambda: function(tensors))
    return lambda: torch.autograd.grad(function(tensors), list(tensors.values()), grad)


def race(steps, seconds):
    """Times by name, from rounds taken in turn. Those far behind leave after three rounds."""
    times = {name: [] for name in steps}
    running, end = list(steps), time.perf_counter() + seconds
    shuffle = torch.Generator().manual_seed(0)
    while len(times["auto"]) < 5 or time.perf_counter() < end:
        for index in torch.randperm(len(running), generator=shuffle).tolist():
            began = time.perf_counter()
            steps[running[index]]()
            times[running[index]].append(time.perf_counter() - began)
        if len(times["auto"]) == 3:
            limit = 3 * min(times["auto"])
            running = [name for name in running if min(times[name]) < limit]
    return times


def ratio(slow, fast):
    """The median over rounds, which a change in the machine's load leaves alone."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=False))


def row(case, seconds):
    tensors = case.tensors()
    if case.q_frames:
        tensors |= {name: tensors[name].contiguous() for name in "kv"}
    else:
        tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    paths, reference = own_paths(case), {"reference": functools.partial(case, backend="reference")}
    peers = kernels_peers.sdpa_peers(case, "cpu") if case.is_attention else reference
    grad = None if case.q_frames else torch.randn_like(case(tensors))
    functions = {"auto": case, **paths, **peers}
    steps = {name: stepper(function, tensors, grad) for name, function in functions.items()}
    wanted = steps["auto"]()
    for step in steps.values():
        torch.testing.assert_close(step(), wanted, rtol=1e-3, atol=1e-3)
    times = race(steps, seconds)
    over_auto = {name: ratio(taken, times["auto"]) for name, taken in times.items()}
    best = min(paths, key=over_auto.get)
    chosen = explain(case.function, **tensors, **case.options).path
    cells = [case, chosen, f"{statistics.median(times['auto']) * 1e3:.2f}"]
    cells += [f"{min(over_auto[name] for name in peers):.2f}", best]
    cells += [f"{ratio(times[name], times[best]):.2f}" for name in (chosen, "auto")]
    return "| " + " | ".join(map(str, cells)) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.5, help="for each of the model's rows")
    parser.add_argument("--only", default="", help="keep the rows whose name holds this text")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    for cases, seconds in ((LARGE, 3 * options.seconds), (MODEL, options.seconds)):
        print(f"\n| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", sep="\n")
        for case in cases:
            if options.only in str(case):
                print(row(case, seconds), flush=True)


if __name__ == "__main__":
    main()
