"""`predict`: continue a video."""

import io
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from psvit import checkpoint, media
from psvit._common.errors import InputError, note
from psvit._common.output import OutputFile, check_outside_exports
from psvit._common.progress import progress_bar
from psvit.data.clips import Transform, clip_at
from psvit.data.sources import Source, open_source

_ENCODERS = {".gif": media.gif, ".mp4": media.mp4}
_USUAL_FPS, _MOST_STEPS = 25.0, 5000


def predict(
    model: str | Path,
    video: Source,
    out: str | Path | None = None,
    *,
    steps: int = 50,
    clip: int = 0,
    start: int | None = None,
    fps: float | None = None,
    axes: str | None = None,
    grey: bool = False,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> Tensor:
    """Continue a video, and return the new frames as (steps, C, H, W).

    Args:
        model: A run's folder, an export or a hub name.
        video: A video file, or any data that `train` takes.
        out: A `.gif` or `.mp4` for the context and the prediction, or a `.npy` for the new frames.
        steps: How many frames to predict, up to 5,000.
        clip: Which clip, where there are several. It counts within the test split, if any.
        start: The first frame of the context. By default the context ends the clip.
        fps: Resample the video to this rate. By default the rate that trained the model.
        axes: The axes of an array, such as `NTHWC`. By default they are guessed.
        grey: Turn a colour clip grey, for a grey model.
        device: Where to run. `auto` takes a GPU if there is one.
        overwrite: Move a file that is at `out` aside.

    Raises:
        InputError: If the video does not fit the model, or `out` exists or lies in an export.
    """
    if not 1 <= steps <= _MOST_STEPS:
        raise InputError(f"steps must be from 1 to {_MOST_STEPS:,}, not {steps}.")
    if out is not None:
        if Path(out).suffix.lower() not in (*_ENCODERS, ".npy"):
            raise InputError(f"{out} must end in .gif, .mp4 or .npy.")
        check_outside_exports(out)
    # No file of a run has such an ending, so `out` may lie in the run's folder.
    file = out and OutputFile(out, "predict", inputs=[video], overwrite=overwrite)
    with file or nullcontext():
        folder = checkpoint.model_folder(model)
        network = checkpoint.load(folder, device=device)
        fps = checkpoint.frame_rate(checkpoint.read_run(folder), fps)
        chosen = clip_at(open_source(video, fps=fps, axes=axes).clips("test"), clip)
        transform, context = Transform.of(network.config), network.config.context
        transform.check([chosen], may_drop_colour=grey)
        start = max(0, chosen.length - context) if start is None else start
        if not 0 <= start < chosen.length:
            raise InputError(f"{chosen.name} has {chosen.length} frames, and no frame {start}.")
        given = transform.stack([chosen], start, min(start + context, chosen.length))
        if given.shape[1] < context:
            note(f"The clip gives {given.shape[1]} of the model's {context} frames of context.")

        def counted(frame: Tensor) -> Tensor:
            advance(1)
            return frame

        with progress_bar("Predicting", steps) as advance:
            frames = given.to(network.mean.device)
            predicted = network.rollout(frames, steps, feedback=counted)[0].cpu()
        if file and (encode := _ENCODERS.get(file.path.suffix.lower())):
            film = media.Film(given[0], predicted, transform.is_fields)
            file.write(encode(film, chosen.fps or fps or _USUAL_FPS))
        elif file:
            np.save(stored := io.BytesIO(), predicted.numpy())
            file.write(stored.getvalue())
        return predicted
