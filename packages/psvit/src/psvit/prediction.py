"""`predict`: continue a video."""

import io
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from psvit import storage
from psvit._common.errors import InputError, note
from psvit._common.output import OutputFile
from psvit._common.progress import progress_bar
from psvit.data.framing import Framing, as_floats
from psvit.data.sources import Source, open_source
from psvit.model.network import PSViT
from psvit.reports import films

_ENCODERS = {".gif": films.gif, ".mp4": films.mp4}
_USUAL_FPS = 25.0
_MOST_STEPS = 5000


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
    """Returns the new frames, (steps, C, H, W). The context ends the video, or begins at `start`.

    A .gif or .mp4 `out` shows the context and then the prediction; a .npy holds the new frames.
    """
    if not 1 <= steps <= _MOST_STEPS:
        raise InputError(f"steps must be from 1 to {_MOST_STEPS:,}, not {steps}.")
    if out is not None and Path(out).suffix.lower() not in (*_ENCODERS, ".npy"):
        raise InputError(f"{out} must end in .gif, .mp4 or .npy.")
    # No file of a model has such an ending, so `out` may lie in the model's folder.
    file = out and OutputFile(out, "predict", inputs=[video], overwrite=overwrite)
    with file or nullcontext():
        folder = storage.model_folder(model)
        network = storage.load(folder, device=device)
        fps = storage.frame_rate(storage.read_run(folder), fps)
        found = open_source(video, fps=fps, axes=axes)
        clips = found.splits.get("test") or found.clips()
        if not 0 <= clip < len(clips):
            raise InputError(f"There is no clip {clip}: they run from 0 to {len(clips) - 1}.")
        chosen, framing, context = clips[clip], Framing.of(network.config), network.config.context
        framing.check([chosen], may_drop_colour=grey)
        start = max(0, chosen.length - context) if start is None else start
        if not 0 <= start < chosen.length:
            raise InputError(
                f"{chosen.name} has {chosen.length} frames, so cannot start at {start}."
            )
        given = as_floats(framing.read(chosen, start, min(start + context, chosen.length)))
        if len(given) < context:
            note(f"The clip gives {len(given)} of the model's {context} frames of context.")
        predicted = _rolled_out(network, given, steps)
        if file:
            rate = chosen.fps or fps or _USUAL_FPS
            file.write(_encoded(file.path, given, predicted, framing.is_fields, rate))
        return predicted


def _rolled_out(network: PSViT, given: Tensor, steps: int) -> Tensor:
    with progress_bar("Predicting", steps) as advance:

        def counted(frame: Tensor) -> Tensor:
            advance(1)
            return frame

        context = given[None].to(network.mean.device)
        return network.rollout(context, steps, feedback=counted)[0].cpu()


def _encoded(out: Path, given: Tensor, predicted: Tensor, is_fields: bool, fps: float) -> bytes:
    if encoder := _ENCODERS.get(out.suffix.lower()):
        return encoder(films.continued(given, predicted, is_fields), fps)
    file = io.BytesIO()
    np.save(file, predicted.numpy())
    return file.getvalue()
