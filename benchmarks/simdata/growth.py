"""How simdata's time grows when one input is ten times as large.

OMP_NUM_THREADS=1 python benchmarks/simdata/growth.py [WORD ...]
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import simdata

sys.path.append(str(Path(__file__).parents[1]))
import sweeping

# Enough of each to take a time that can be measured.
CLIPS = {"fluid": 1, "gray-scott": 1, "moving-mnist": 10, "wave": 10, "balls3d": 10}


def generating(folder, clips=10, shard_clips=None, **options):
    simulator = simdata.Simulator("pendulum", **{"size": 32, "frames": 20} | options)
    layout = {"clips": clips, "ood_clips": 0, "shard_clips": shard_clips}
    return partial(simdata.generate, simulator, folder / "set", workers=1, **layout)


def checking(folder, **options):
    generating(folder, **options)()
    return partial(simdata.check, folder / "set")


def windows(folder, **options):
    generating(folder, **options)()
    data = simdata.ClipDataset(folder / "set", window=10, stride=10)
    return lambda: [data[n] and None for n in np.random.default_rng(0).permutation(len(data))]


def previewing(folder, frames):
    return partial(simdata.preview, simdata.Simulator("pendulum", frames=frames), folder / "a.gif")


def simulating(name, folder, frames=30, pixels=64**2, **options):
    if name == "moving-mnist":
        digits = np.random.default_rng(0).integers(0, 255, (100, 28, 28), np.uint8)
        header = np.array([0x803, *digits.shape], ">u4").tobytes()
        (folder / "digits-idx3-ubyte").write_bytes(header + digits.tobytes())
        options["settings"] = {"digits": str(folder / "digits-idx3-ubyte")}
    simulator = simdata.Simulator(name, frames=frames, size=round(pixels**0.5), **options)
    return lambda: [simulator.clip(index) and None for index in range(CLIPS.get(name, 30))]


def crowding(name, folder, count):
    return simulating(name, folder, 100, ranges={"count": count, "radius": 0.03})


SWEEPS = {
    "`generate`: clips": (100, generating),
    "`generate`: shards": (20, lambda f, n: generating(f, n, shard_clips=1)),
    "`generate`: frames": (500, lambda f, n: generating(f, frames=n)),
    "`check`: clips": (100, lambda f, n: checking(f, clips=n)),
    "`check`: frames": (500, lambda f, n: checking(f, frames=n)),
    "Every window: clips": (100, lambda f, n: windows(f, clips=n)),
    "Every window: frames": (200, lambda f, n: windows(f, frames=n)),
    "`preview`: frames": (30, previewing),
}
for system in simdata.SYSTEMS:
    SWEEPS[f"`{system}`: frames"] = 50, partial(simulating, system)
    SWEEPS[f"`{system}`: pixels"] = 80**2, lambda f, n, s=system: simulating(s, f, pixels=n)
for system in ("balls2d", "balls3d"):
    SWEEPS[f"`{system}`: balls"] = 3, partial(crowding, system)

if __name__ == "__main__":
    sweeping.main(SWEEPS, __doc__)
