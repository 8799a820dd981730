"""Whether next-frame prediction on unlabelled video helps when labels are few. It resumes.

python benchmarks/framecast/pretraining.py CIFAR10 VIDEOS OUT

Of each class, 50 images train, 20 validate and 100 test. The other 830 are only ever unlabelled.
"""

import sys
from pathlib import Path

import numpy as np

import framecast
import psvit
from framecast._common.cli import keep_freed_memory
from framecast.settings import resolve_settings

TASK, SEEDS = "image-classification", range(2)
SPLITS = {"train": slice(50), "val": slice(50, 70), "test": slice(900, None)}
PRETRAINING = {"preset": "tiny", "steps": 1000, "context": 3, "extra_frames": 0, "batch_size": 16}
PRETRAINING |= {"noise": "none", "self_feeding": 0.0, "validations": 1}


def pans(paths):
    """Each image as four frames, with the camera moving a few pixels between them."""
    rng = np.random.default_rng(0)
    for path in paths:
        image = np.pad(framecast.Image("").encode(path)[0], ((0, 0), (12, 12), (12, 12)), "reflect")
        corners = 12 + np.arange(4)[:, None] * rng.integers(-4, 5, 2)
        yield [image[:, y : y + 64, x : x + 64] for y, x in corners]


def main(cifar, videos, out):
    keep_freed_memory()
    classes = [
        sorted(folder.iterdir()) for folder in sorted({x.parent for x in cifar.rglob("*.jpg")})
    ]
    data = {
        split: [{"image": path, "label": path.parent.name} for own in classes for path in own[part]]
        for split, part in SPLITS.items()
    }
    shape = resolve_settings("tiny", [framecast.TASKS[TASK]], {}).model
    unlabelled = np.array(list(pans(path for own in classes for path in own[70:900])))
    starts = {"random": None}
    for name, source in (("videos", videos), ("pans", unlabelled)):
        starts[name] = psvit.train(source, out / name, size=64, **PRETRAINING, **shape).folder
    for name, init in starts.items():
        scores = []
        for seed in SEEDS:
            run = out / f"{name}-{seed}"
            framecast.train(TASK, data, run, init=init, steps=600, seed=seed)
            metrics = framecast.evaluate(run, data)
            scores.append(metrics["accuracy"])
        print(f"from {name}: {np.round(scores, 1)}, mean {np.mean(scores):.1f}", flush=True)
    print(metrics["baseline"])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
