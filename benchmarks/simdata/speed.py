"""How fast simdata generates and reads clips of 100 frames at 128x128.

python benchmarks/simdata/speed.py --out DIR [--digits t10k-images-idx3-ubyte.gz] [SYSTEM ...]
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import baseline
import h5py
import numpy as np

from simdata import ClipDataset, Simulator
from simdata.storage import Shard, write_shard

CLIPS = {"pendulum": 5000, "moon": 5000, "roller": 5000, "balls2d": 1000, "moving-mnist": 500}
CLIPS |= {"balls3d": 200, "wave": 200, "fluid": 40, "gray-scott": 40}


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def whole_command(name, out, digits):
    """Seconds with two workers, start-up included, and the largest process in MB."""
    options = ["--clips", str(CLIPS[name]), "--size", "128", "--workers", "2", "--out", out]
    options += ["--digits", digits] if name == "moving-mnist" else []
    command, began = [sys.executable, "-m", "simdata", "generate", name], time.perf_counter()
    process = subprocess.Popen(command + options, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{name} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def one_core(simulator, out, count):
    """Seconds a clip: everything, and compressing and writing alone."""
    shard, clips = Shard(out / "one.h5", "train", 0, count, ""), []

    def remembered():
        for clip in itertools.islice(simulator.stream(), count):
            clips.extend([clip] * (len(clips) < 8))
            yield clip

    everything = timed(lambda: write_shard(shard, remembered()))
    again = itertools.islice(itertools.cycle(clips), count)
    return everything / count, timed(lambda: write_shard(shard, again)) / count


def usual_way(simulator, out, count):
    def work():
        with h5py.File(out / "baseline.h5", "w") as file:
            shape, make = (100, 1, 128, 128), getattr(baseline, simulator.system.name)
            layout = {"chunks": (1, *shape), "compression": "gzip", "compression_opts": 1}
            frames = file.create_dataset("frames", (count, *shape), "uint8", **layout)
            for index in range(count):
                parameters = simulator.trial(index).parameters
                frames[index] = make(parameters, simulator.system.frame_interval)

    return timed(work) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--digits", help="without them, moving-mnist is left out")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("systems", nargs="*", default=list(CLIPS))
    arguments = parser.parse_args()
    for name in arguments.systems:
        if name == "moving-mnist" and not arguments.digits:
            print(f"{name}: left out, as it needs --digits")
            continue
        out = arguments.out / name
        seconds, memory = whole_command(name, out, arguments.digits)
        windows = ClipDataset(out, window=13)
        clips = sum(windows.info["splits"].values())
        size = sum(path.stat().st_size for path in out.iterdir()) / clips / 1e3
        picks = np.random.default_rng(0).integers(len(windows), size=300)
        read = timed(lambda: [windows[pick] and None for pick in picks]) / len(picks)  # noqa: B023
        settings = {"digits": arguments.digits} if name == "moving-mnist" else {}
        simulator = Simulator(name, size=128, settings=settings)
        ours, writing = one_core(simulator, out, max(CLIPS[name] // 50, 3))
        line = f"{name}: {clips} clips in {seconds:.1f} s, {clips / seconds:.1f} a second, "
        line += f"{memory:.0f} MB, {size:.0f} kB a clip; one core {ours * 1e3:.1f} ms a clip, "
        line += f"{ours / writing:.1f}x writing alone; a window in {read * 1e3:.2f} ms"
        if hasattr(baseline, name):
            usual = usual_way(simulator, out, 10)
            line += f"; baseline {usual * 1e3:.0f} ms, {usual / ours:.1f}x ours"
        print(line, flush=True)
        shutil.rmtree(out)


if __name__ == "__main__":
    main()
