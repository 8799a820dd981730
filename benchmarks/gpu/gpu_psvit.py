"""psvit's jobs, on simdata's pendulum and on waves."""

import warnings
from unittest import mock

import numpy as np
import torch
from gpu_jobs import BFLOAT16, FLOAT32, TRAINED

import psvit
import simdata

# The noise is drawn, but no clip gets it, since a GPU draws other numbers. The last step is one of
# scheduled sampling.
RECIPE = {"steps": 4, "batch_size": 2, "noise_share": 0.0, "self_feeding": 0.5, "validations": 1}
SHORT = {"context": 4, "extra_frames": 2, "rollout_frames": 2}
SETTINGS = {
    # Narrow, but with each kind of layer and its head width. The stage `step` has it whole.
    "small": SHORT
    | {"width": 32, "heads": 1, "ffn_dim": 32, "local_layers": 1, "global_layers": 1},
    "sprites": {"sprites": 1, "context": 4, "rollout_frames": 6},
    "fields": {"context": 4, "extra_frames": 11},
}


def _pendulum(folder, size=32, frames=10, clips=20):
    simulator = simdata.Simulator("pendulum", size=size, frames=frames)
    simdata.generate(simulator, folder / "data", clips=clips, ood_clips=0, workers=1)
    return folder / "data"


def _waves(clips=12, frames=16):
    """(N, T, 2, 16, 16) floats, which travel at each clip's own speed."""
    speed, phase = np.random.default_rng(0).uniform(0.2, 1, (2, clips, 1, 1, 1, 1))
    time, channel, y, x = np.indices((frames, 2, 16, 16))
    return (3 * np.sin(np.pi / 8 * (x + channel * y - speed * time) + 6 * phase)).astype("f4")


def _trained(folder, device, data, **settings):
    """Train, and roll out both this device's model and the CPU's."""
    run = psvit.train(data, folder / device, device=device, **RECIPE | settings)
    scores = psvit.evaluate(folder / "cpu", data, steps=4, device=device)
    rollouts = [
        psvit.predict(folder / name, data, steps=4, clip=0, start=0, device=device)
        for name in ("cpu", device)
    ]
    # Missing cells stay NaN, and must do so on both.
    rollouts = [rollout.nan_to_num(-1) for rollout in rollouts]
    return {
        "loss": (run.history[-1]["loss"], BFLOAT16),
        "rollout": (rollouts[0], FLOAT32),
        "errors": (scores["l1"], FLOAT32),
        "own rollout": (rollouts[1], TRAINED),
    }


def train(folder, preset):
    """In a GPU's default precision. `video` has the stencil, and `fields` the scheme."""
    data = _waves() if preset == "fields" else _pendulum(folder)
    precision = {} if preset == "sprites" else {"precision": "bf16"}
    settings = {"preset": preset, **SETTINGS.get(preset, SHORT), **precision}
    return lambda device: _trained(folder, device, data, **settings)


def conditions(folder):
    """Actions and missing cells, in float16, with accumulation and activation checkpointing."""
    waves = torch.from_numpy(_waves(frames=10))
    waves[..., :3, :3] = torch.nan
    generator = torch.Generator().manual_seed(0)
    data = [{"frames": clip, "actions": torch.rand(10, 2, generator=generator)} for clip in waves]
    settings = {"precision": "fp16", "activation_checkpointing": True, "accumulation": 2, **SHORT}
    return lambda device: _trained(folder, device, data, **settings)


class MeanLevel(torch.nn.Module):
    """Takes the place of the I3D network, whose signature it has."""

    def forward(self, x, rescale: bool = True, resize: bool = True, return_features: bool = False):
        return x.mean(dim=[2, 3, 4])


def analyses(folder):
    data, run, i3d = _pendulum(folder, size=16, frames=16, clips=60), folder / "run", folder / "i3d"
    shape = {"width": 16, "heads": 2, "ffn_dim": 16, "global_layers": 1, "local_layers": 0}
    psvit.train(data, run, preset="tiny", device="cpu", registers=1, **RECIPE | SHORT | shape)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.script(MeanLevel()).save(str(i3d))

    # The probes are fitted on the CPU whatever the device, so a few steps will do.
    @mock.patch("psvit.analysis.probes._STEPS", 10)
    @mock.patch("psvit.analysis.steering._FIT_STEPS", 10)
    def work(device):
        scores = psvit.evaluate(run, data, folder / device, i3d=i3d, device=device)
        heads = psvit.inspect(run, data, folder / f"{device}-heads", clips=3, device=device)
        probed = psvit.probe(run, data, parameter="gravity", device=device)
        changed = psvit.intervene(run, data, parameter="gravity", steps=3, device=device)
        return {
            "FVD": (scores["fvd"], BFLOAT16),
            "heads": (heads["heads"], BFLOAT16),
            "probes": (probed["layers"], TRAINED),
            "ablations": (changed["switched_off"], BFLOAT16),
        }

    return work
