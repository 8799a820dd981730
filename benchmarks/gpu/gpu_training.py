"""The stages that train psvit's `small` at 128x128: one step, timed, and then eight minutes."""

import functools
import os
import tempfile
from pathlib import Path

import torch
from gpu_jobs import on_gpu

MINUTES = 8
REHEARSED = {"width": 16, "heads": 1, "head_dim": 16, "ffn_dim": 16, "global_layers": 1}
REHEARSED |= {"local_layers": 0, "context": 2}


def step(run):
    yield "small", functools.partial(_step, run)


def run(run):
    yield "small on pendulums", functools.partial(_train, run)


def _step(run):
    """With the preset's own batch and clips, beside the same model on plain SDPA."""
    from psvit_timing import step_against_sdpa

    from psvit import PSViTConfig, Recipe

    recipe, context = Recipe.preset("small"), PSViTConfig.preset("small").context
    sizes = {"batch": recipe.batch_size, "frames": context + recipe.extra_frames, "rounds": 10}
    sizes["image_size"] = 128
    if run.is_rehearsal:
        sizes = {"batch": 1, "frames": 3, "rounds": 1, "image_size": 32, **REHEARSED}
    with on_gpu(run.is_rehearsal):
        return step_against_sdpa("small", device="cuda", **sizes)


def _train(run):
    import psvit
    import simdata

    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(max(1, cores // 2))  # rollouts are scored on the CPU
    scene, clips, settings = {"size": 128}, 2000, {"minutes": MINUTES, "workers": cores // 2}
    if run.is_rehearsal:
        scene, clips = {"size": 32, "frames": 8}, 20
        settings = {"minutes": 0.02, "batch_size": 2, "workers": 1, **REHEARSED}
    with tempfile.TemporaryDirectory() as folder, on_gpu(run.is_rehearsal):
        data, out = Path(folder, "data"), Path(folder, "run")
        simulator = simdata.Simulator("pendulum", **scene)
        simdata.generate(simulator, data, clips=clips, ood_clips=0, workers=cores)
        trained = psvit.train(data, out, preset="small", device="cuda", **settings)
        print(trained, flush=True)  # the log keeps this, should the scoring be cut off
        scores = psvit.evaluate(out, data, clips=32, device="cuda")
    return {
        "steps": trained.steps,
        "minutes": trained.minutes,
        **{f"divergence: {name}": curve[-1] for name, curve in scores["divergence"].items()},
        "lost": scores["lost"],
        "history": trained.history,
    }
