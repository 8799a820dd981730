"""Small models, clips and files for psvit's tests."""

import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch

import psvit
import psvit_kernels
from psvit.storage import read_tensors

SMALL = {"width": 16, "heads": 2, "head_dim": 8, "ffn_dim": 16, "global_layers": 1, "context": 3}
QUICK = SMALL | {"batch_size": 4, "extra_frames": 2, "precision": "fp32"}
SOURCES = [str(Path(package.__file__).parents[1]) for package in (psvit, psvit_kernels)]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(SOURCES), "OMP_NUM_THREADS": "1"}


def model(**changes):
    torch.manual_seed(0)
    shape = {"image_size": (16, 24), "channels": 2, "patch_size": 2, "merges": 1, "registers": 2}
    shape |= {"stem_frames": 1, "stem_overlap": 0, "local_layers": 1}
    return psvit.PSViT(psvit.PSViTConfig.preset("tiny", **SMALL | shape | changes)).eval()


def frames(network, count, batch=2):
    shape = (batch, count, network.config.channels, *network.config.size)
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


def drifting(clips=12, length=10, size=(16, 16)):
    """(N, T, 1, H, W) bytes: a soft spot that drifts a pixel a frame."""
    rng, (y, x) = np.random.default_rng(0), np.indices(size)
    starts = rng.uniform(0, size, (clips, 2))[..., None, None, None]
    dx = (x - starts[:, 1] - np.arange(length)[:, None, None]) % size[1] - size[1] / 2
    dy = (y - starts[:, 0]) % size[0] - size[0] / 2
    return (255 * np.exp(-(dx**2 + dy**2) / 12)).astype(np.uint8)[:, :, None]


def numbered(length, size=(16, 24)):
    """(T, H, W, 3): frame t is at level 5t, but for a red corner at the top left."""
    video = (
        np.zeros((length, *size, 3), np.uint8)
        + (5 * np.arange(length, dtype=np.uint8))[:, None, None, None]
    )
    video[:, :4, :4] = (255, 0, 0)
    return video


def write_video(path, video, *, fps=10, stamps=None, codec="libx264", rotation=0, options=None):
    """`stamps` are milliseconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options or {}) as container:
        quality = {"crf": "1", "g": "7", "bf": "2"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=fps, options=quality)
        stream.height, stream.width = video.shape[1:3]
        if stamps is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(video):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            if stamps is not None:
                frame.pts, frame.time_base = stamps[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def last_weights(run):
    state, _ = read_tensors(Path(run) / "resume.safetensors")
    return {name: value for name, value in state.items() if name.startswith("model/")}


def flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


def launch(*arguments, environment=None):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, env=ENVIRONMENT | (environment or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
