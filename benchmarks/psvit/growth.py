"""How psvit's time grows when one input is ten times as large.

OMP_NUM_THREADS=1 python benchmarks/psvit/growth.py [WORD ...]
"""

import sys
from functools import partial
from pathlib import Path

import av
import h5py
import numpy as np
from PIL import Image

import psvit
import simdata
from psvit.data import splitting
from psvit.data.clips import Transform
from psvit.data.sources import open_source

sys.path.append(str(Path(__file__).parents[1]))
import sweeping

SMALL = {"width": 16, "heads": 1, "global_layers": 1, "context": 4, "precision": "fp32"}
CODECS = {"avi": "mpeg4", "mp4": "libx264", "gif": "gif"}
WINDOW = 8


def drifting(clips=1, frames=12, pixels=32**2):
    """(N, T, H, W) bytes."""
    side, rng = 2 * round(pixels**0.5 / 2), np.random.default_rng(0)
    strips = rng.integers(0, 255, (clips, side, side + frames), np.uint8)
    return np.stack([strips[..., time : time + side] for time in range(frames)], axis=1)


def written(kind, folder, **sizes):
    clips = drifting(**sizes)
    if kind == "npy":
        np.save(folder / "a.npy", clips)
    elif kind == "HDF5":
        with h5py.File(folder / "a.h5", "w") as file:
            file["clips"] = clips
    for number, clip in enumerate(clips):
        if kind == "PNG":
            (folder / str(number)).mkdir()
            for time, frame in enumerate(clip):
                Image.fromarray(frame).save(folder / f"{number}/{time}.png")
        elif kind == "npy files":
            np.save(folder / f"{number}.npy", clip)
        elif kind in CODECS:
            with av.open(str(folder / f"{number}.{kind}"), "w") as container:
                stream = container.add_stream(CODECS[kind], rate=25, options={"g": "12"})
                stream.height, stream.width = clip.shape[1:]
                stream.pix_fmt = "gray" if kind == "gif" else "yuv420p"
                for frame in clip:
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
                container.mux(stream.encode())
    return list(clips[:, :, None]) if kind == "Python" else folder


def simulated(folder, clips, shard_clips=None):
    simulator = simdata.Simulator("pendulum", size=32, frames=12)
    simdata.generate(simulator, folder, clips=clips, shard_clips=shard_clips, workers=1)
    return folder


def read(source, is_shuffled=True):
    """What training does to data that is too large to keep: split it, hash it, and read windows."""
    data, hashes = open_source(source), splitting.Hashes()
    splits = splitting.for_training(data, WINDOW, hashes)
    splitting.record(splits, hashes, None)
    hashes.of_data(data)
    splitting.hash_of_large_files(data)
    windows = [(c, t) for c in splits["train"] for t in range(0, c.length - WINDOW + 1, WINDOW)]
    if is_shuffled:
        np.random.default_rng(0).shuffle(windows)
    for clip, start in windows:
        Transform(1, (32, 32), False).read(clip, start, start + WINDOW)


def reading(kind, axis, folder, size):
    sizes = {"frames": 100} | {axis: size} if axis != "clips" else {"clips": size}
    return partial(read, written(kind, folder, **sizes), is_shuffled=kind != "gif")


def training(folder, clips=20, steps=1):
    data = drifting(clips)[:, :, None]
    return partial(psvit.train, data, folder / "run", **SMALL, steps=steps, batch_size=2)


def using(command, folder, data, **options):
    training(folder)()
    return partial(command, folder / "run", data, **options)


def evaluating(folder, clips=20, steps=5):
    data = 255 - drifting(clips, 4 + steps)[:, :, None]
    return using(psvit.evaluate, folder, data, steps=steps)


def predicting(folder, steps):
    return using(psvit.predict, folder, drifting()[:, :, None], steps=steps, out=folder / "a.gif")


def analysing(command, folder, clips):
    return using(command, folder, simulated(folder / "set", clips))


SIZES = {  # of clips, of a clip's frames, and of a frame's pixels
    "npy": (1000, 10_000, 300**2),
    "HDF5": (500, 10_000, 300**2),
    "Python": (1000, 10_000, 300**2),
    "PNG": (30, 1200, 100**2),
    "avi": (20, 400, 100**2),
    "mp4": (20, 400, 100**2),
    "gif": (20, 400, 100**2),
}
SWEEPS = {
    f"{kind}: {axis}": (size, partial(reading, kind, axis))
    for kind, sizes in SIZES.items()
    for axis, size in zip(("clips", "frames", "pixels"), sizes, strict=True)
} | {
    "npy: files": (100, partial(reading, "npy files", "clips")),
    "simdata: shards": (200, lambda f, n: partial(read, simulated(f, n, 1))),
    "`train`: clips": (500, training),
    "`train`: steps": (10, lambda f, n: training(f, steps=n)),
    "`evaluate`: clips": (50, evaluating),
    "`evaluate`: steps": (10, lambda f, n: evaluating(f, steps=n)),
    "`predict`: steps": (100, predicting),
    "`probe`: clips": (50, partial(analysing, psvit.probe)),
}

if __name__ == "__main__":
    sweeping.main(SWEEPS, __doc__)
