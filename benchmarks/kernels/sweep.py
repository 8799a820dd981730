"""Time `auto` beside masked SDPA on a CPU, over grids, radii and extra tokens, in both modes.

python benchmarks/kernels/sweep.py [--threads 2] [--dtype bfloat16] [--seed 1]

Each geometry gets heads, a width, frames and a memory layout at random, so a new seed tries new
shapes. It exits with 1 if a call is under 0.9 of SDPA's speed and over 0.2 ms behind it.
"""

import argparse
import itertools
import random
import statistics
import sys
from typing import NamedTuple

import cpu  # first, since it puts the package on the path

# isort: split
import kernels_kit as kit
import kernels_peers
import torch

from psvit_kernels import explain

SIDES = (4, 6, 8, 10, 11, 12, 14, 16, 18, 20, 24, 28, 32, 48, 64)
RADII, EXTRAS = (1, 2, 3), (0, 1, 5)
HEADS, WIDTHS, FRAMES = (2, 4, 6, 12), (16, 32, 64, 64, 128), (2, 4, 8, 12, 16, 32)
MOST_WORK = 2e8  # scores times (width + 16): about 12 ms of SDPA's forward pass
VITS = [
    kit.spatial((1, 8, 197, 12, 64), (14, 14), 1, registers_first=True),
    kit.spatial((1, 16, 197, 4, 32), (14, 14), 2, registers_first=True),
    kit.spatial((1, 4, 122, 12, 64), (11, 11), 1, registers_first=True),
    kit.spatial((1, 8, 257, 6, 64), (16, 16), 3, registers_first=True),
]
COLUMNS = "Attention", "Mode", "Calls", "Not SDPA", "Worst", "Least gain", "Median", "Most"
MODES = {"forward": False, "with backward": True}


class Timing(NamedTuple):
    case: kit.Case
    mode: str
    path: str
    speed: float  # over SDPA's
    behind_ms: float

    @property
    def loses(self):
        return self.speed < 0.9 and self.behind_ms > 0.2

    def __str__(self):
        return f"| {self.case} | {self.mode} | {self.path} | {self.speed:.2f} |"


def cases(draw):
    for side, radius, extra in itertools.product(SIDES, RADII, EXTRAS):
        grid, tokens = (side, side), side * side + extra
        first = {"registers_first": draw.random() < 0.5}
        yield _sized(draw, kit.spatial((1, 1, tokens), grid, radius, **first), tokens**2)
        frames = draw.choice(FRAMES)
        q_frames, in_time = draw.choice([None, None, 1]), {"causal": draw.random() < 0.7}
        shape, pairs = (1, frames, tokens), frames * (q_frames or frames)
        if pairs * tokens**2 * 100 <= MOST_WORK:
            case = kit.spacetime(shape, grid, radius, q_frames, **first, **in_time)
            yield _sized(draw, case, pairs * tokens**2)
        if side <= 32:
            # So short a sequence costs SDPA about as much as 16 more frames would.
            case = kit.temporal(shape, q_frames, **in_time)
            yield _sized(draw, case, (frames + 16) * ((q_frames or frames) + 16) * tokens)


def _sized(draw, case, scores):
    """With heads, a width and a batch. `scores` are those of one head of one clip."""
    heads, width = draw.choice(HEADS), draw.choice(WIDTHS)
    room = max(1, int(MOST_WORK * 10 ** -draw.random() / (scores * (width + 16))))
    shape = min(max(room // heads, 1), 64), *case.shape[1:], min(heads, room), width
    return kit.Case(case.operation, shape, case.options, case.q_frames)


def measure(case, tensors, mode, seconds):
    """A call that seems to lose is timed again for longer, since a burst of load can feign that."""
    leaves = {name: x.detach().requires_grad_(MODES[mode]) for name, x in tensors.items()}
    grad = torch.randn_like(tensors["q"], memory_format=torch.contiguous_format)
    functions = {"auto": case, "SDPA": kernels_peers.sdpa_peers(case, "cpu")["SDPA"]}
    steps = {
        name: cpu.stepper(function, leaves, grad if MODES[mode] else None)
        for name, function in functions.items()
    }
    rtol = 1e-3 if grad.dtype == torch.float32 else 0.2
    torch.testing.assert_close(steps["auto"](), steps["SDPA"](), rtol=rtol, atol=rtol)
    path = explain(case.function, **leaves, **case.options).path
    for length in (seconds, 1 + seconds):
        times = cpu.race(steps, length)
        gaps = [ours - theirs for ours, theirs in zip(times["auto"], times["SDPA"], strict=False)]
        speed = cpu.ratio(times["SDPA"], times["auto"])
        timing = Timing(case, mode, path, speed, 1e3 * statistics.median(gaps))
        if not timing.loses:
            break
    return timing


def summary(timings):
    """The worst speed is of the calls over 0.2 ms behind. The gains are of those not on SDPA."""
    print(f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", sep="\n")
    for name, mode in itertools.product(("spatial", "spacetime", "temporal"), MODES):
        group = [t for t in timings if t.case.operation.startswith(name) and t.mode == mode]
        own = [t.speed for t in group if t.path != "sdpa"]
        behind = [t.speed for t in group if t.behind_ms > 0.2]
        figures = (behind, min), (own, min), (own, statistics.median), (own, max)
        cells = [f"{pick(speeds):.2f}" if speeds else "none" for speeds, pick in figures]
        print(f"| {name} | {mode} | {len(group)} | {len(own)} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="time only every n-th shape")
    parser.add_argument("--rows", action="store_true", help="print each call as it is timed")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {options.threads} thread(s), {options.dtype}\n")
    draw, timings = random.Random(options.seed), []
    for case in [*VITS, *list(cases(draw))[:: options.every]]:
        tensors = case.tensors(getattr(torch, options.dtype))
        if draw.random() < 0.5 or case.q_frames or case in VITS:
            tensors = {name: x.contiguous() for name, x in tensors.items()}
        for mode in MODES:
            timings.append(measure(case, tensors, mode, 1.0 if case in VITS else 0.02))
            if options.rows or case in VITS:
                print(timings[-1], flush=True)
    print()
    summary(timings)
    losses = [timing for timing in timings if timing.loses]
    print(f"\n{len(losses)} of {len(timings)} calls lose.", *losses, sep="\n")
    return bool(losses)


if __name__ == "__main__":
    sys.exit(main())
