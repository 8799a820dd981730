"""psvit's stages of the GPU script, `benchmarks/kernels/gpu.py`."""

import functools
import tempfile

from psvit_timing import step_against_sdpa

import psvit
from psvit.data.datasets import bouncing_ball

REHEARSED = {"width": 16, "heads": 1, "head_dim": 16, "ffn_dim": 16, "global_layers": 1}
REHEARSED |= {"local_layers": 0, "context": 2}


def training_step(run):
    sizes = {"batch": 8, "frames": 16, "rounds": 10, "image_size": 128}
    if run.is_rehearsal:
        sizes = {"batch": 1, "frames": 3, "rounds": 1, "image_size": 32, **REHEARSED}
    yield "small", functools.partial(step_against_sdpa, "small", device=run.device, **sizes)


def training_run(run):
    yield "small on a bouncing ball", functools.partial(_train, run)


def _train(run):
    """The demo's scene, scaled up: it needs no files and no other package."""
    budget = {"steps": 2, **REHEARSED} if run.is_rehearsal else {"minutes": 0.9, "size": 64}
    with tempfile.TemporaryDirectory() as out:
        options = {"preset": "small", "batch_size": 8, "validations": 1, "device": run.device}
        trained = psvit.train(bouncing_ball(), out, **options, **budget)
        scores = psvit.evaluate(out, bouncing_ball(), clips=16, device=run.device)
    curves = {name: curve[-1] for name, curve in scores["divergence"].items()}
    return {"steps": trained.steps, "lost": scores["lost"], **curves}
