"""psvit's speed on a CPU: the cache, a training step, and loading data.

OMP_NUM_THREADS=1 python benchmarks/psvit/speed.py [DATA ...]
"""

import functools
import sys
from pathlib import Path

import torch
from psvit_timing import side_by_side, step_against_sdpa

from psvit import PSViT, PSViTConfig, Recipe
from psvit._common.cli import keep_freed_memory
from psvit.data.clips import Transform, usual_size
from psvit.data.loader import batches, training_examples
from psvit.data.sources import find_clips
from psvit.distributed import Processes
from psvit.trainer import Engine


@torch.no_grad()
def rerun_window(model, history, steps):
    for _ in range(steps):
        history = torch.cat([history[:, 1:], model(history)[:, -1:]], dim=1)


def rollouts(preset, size, batch, steps, rounds):
    model = PSViT(PSViTConfig.preset(preset, image_size=size, channels=1)).eval()
    context, sampled = (
        torch.rand(batch, 12, 1, size, size),
        min(steps, 10 if preset == "tiny" else 1),
    )
    jobs = [lambda: model.rollout(context, steps), lambda: rerun_window(model, context, sampled)]
    cached, window = side_by_side(jobs, rounds)
    # Every step of a re-run costs the same, so a few stand for all.
    ratio = window / sampled * steps / cached
    print(
        f"rollout: {preset} at {size}, batch {batch}, {steps} steps: {cached:.2f} s, {ratio:.1f}x"
    )


def loading(path):
    data, recipe = find_clips(path), Recipe.preset("tiny")
    clips = data.splits.get("train") or data.clips()
    size = usual_size(clips, step=8, longest=64, square=False)
    output = "linear" if clips[0].is_fields else "sigmoid"
    config = PSViTConfig.preset("tiny", image_size=size, channels=clips[0].shape[0], output=output)
    Transform.of(config).check(clips, may_drop_colour=False)
    engine = Engine(PSViT(config), recipe, Processes("cpu"))
    orders = ((0, engine.examples_of(step)) for step in range(1000))
    source = batches(
        training_examples(data, clips, config, recipe)[:1], orders, 0, torch.device("cpu")
    )
    batch = [next(source) for _ in range(60)][-1]  # by now every file is open
    step = functools.partial(engine.step, batch, 0, 0.0, scheduled_sampling=False)
    load, step = side_by_side([lambda: next(source), step], 15)
    print(f"loading: {path.name}: {1e3 * load:.1f} ms, {load / step:.1%} of a step")


def main():
    keep_freed_memory()
    for case in (("tiny", 32, 1, 50, 9), ("tiny", 32, 32, 50, 3), ("tiny", 32, 32, 200, 1)):
        rollouts(*case)
    rollouts("tiny", 64, 1, 50, 5)
    rollouts("small", 64, 1, 50, 1)
    for preset, size, batch, rounds in (
        ("tiny", 32, 8, 40),
        ("tiny", 64, 8, 9),
        ("small", 128, 1, 2),
    ):
        frames = 16 if preset == "tiny" else 12
        found = step_against_sdpa(
            preset, batch=batch, frames=frames, rounds=rounds, image_size=size, channels=1
        )
        print(f"step: {preset} at {size}, batch {batch}:", found)
    shape = {"image_size": 32, "channels": 1, "precision": "fp32"}
    print("step: tiny in fp32:", step_against_sdpa("tiny", batch=8, frames=16, rounds=40, **shape))
    for path in sys.argv[1:]:
        loading(Path(path))


if __name__ == "__main__":
    main()
