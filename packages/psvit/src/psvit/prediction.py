"""`predict`: continue videos and fields, and return them as they came."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psvit import checkpoint, forecasts
from psvit._common.errors import InputError, check_choice, note
from psvit._common.output import OutputFile, OutputFolder, check_outside_exports
from psvit._common.progress import progress_bar
from psvit.data.alignment import aligned
from psvit.data.arrays import whole_array
from psvit.data.clips import UNSPLIT, Clip, Data, Transform, clip_at
from psvit.data.items import as_array
from psvit.data.settings import check_fields
from psvit.data.sources import Source, open_source
from psvit.evaluation import NOT_FINITE, batch_size
from psvit.forecasts import Forecast
from psvit.model import PSViT

_MOST_STEPS = 5000


def predict(
    model: str | Path,
    video: Source,
    out: str | Path | None = None,
    *,
    steps: int = 50,
    clip: int | None = None,
    split: str | None = None,
    start: int | None = None,
    actions: Any = None,
    fps: float | None = None,
    axes: str | None = None,
    grey: bool = False,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> Any:
    """Continue each clip of a video or of fields, at its own size and in its own units.

    Args:
        model: A run's folder, an export or a hub name.
        video: A video file, or any data that `train` takes.
        out: A `.npy` or `.nc` for the new frames, a `.gif` or `.mp4` for one clip's context and
            prediction, or a folder for a file for each clip.
        steps: How many frames to predict, up to 5,000.
        clip: Continue this clip of the split alone, from 0.
        split: Which of the data's own splits, or `all`. By default `test`, if it has one.
        start: The first frame of the context. By default the context ends the clip, or comes as
            late as the clip's actions allow.
        actions: Those to take after the context: (steps, A), or (clips, steps, A), as an array or
            a `.npy` file. The first leads to the first new frame. By default the clip's own.
        fps: Resample the video to this rate. By default the rate that trained the model.
        axes: The axes of an array, such as `NTHWC`. By default they are guessed.
        grey: Turn a colour clip grey, for a grey model.
        device: Where to run. `auto` takes a GPU if there is one.
        overwrite: Move what is at `out` aside.

    Returns:
        With `out`, its path: clips are written as they come, and none is kept. Otherwise an
        `xarray.Dataset` for NetCDF, Zarr or xarray, and for other data a tensor of
        (steps, C, H, W), or (clips, steps, C, H, W) if there are several.

    Raises:
        InputError: If the data does not fit the model, or `out` exists or lies in an export.
    """
    if not 1 <= steps <= _MOST_STEPS:
        raise InputError(f"steps must be from 1 to {_MOST_STEPS:,}, not {steps}.")
    place = None if out is None else _output(Path(out), [video, actions], model, overwrite)
    suffix = place.path.suffix.lower() if isinstance(place, OutputFile) else ""
    with place or nullcontext():
        folder = checkpoint.model_folder(model)
        network = checkpoint.load(folder, device=device)
        fps = checkpoint.frame_rate(checkpoint.read_run(folder), fps)
        data = aligned(open_source(video, fps=fps, axes=axes), network.config.extent)
        clips = _chosen(data, split, clip, suffix)
        Transform.of(network.config).check(clips, may_drop_colour=grey)
        planned = _planned(actions, network, len(clips), steps)
        contexts = _contexts(clips, network, start, steps if planned is None else 0)
        check_fields(contexts, network.config)
        made = _forecasts(network, contexts, steps, planned)
        if isinstance(place, OutputFolder):
            forecasts.write_folder(place, made, fps)
        elif place:
            with place.replaced() as temporary:
                forecasts.write_file(temporary, suffix, contexts, made, fps)
        else:
            return forecasts.in_memory(contexts, made)
        return place.path


def _output(
    out: Path, inputs: Sequence[object], model: object, overwrite: bool
) -> OutputFile | OutputFolder:
    check_outside_exports(out)
    if not out.suffix:
        results = forecasts.RESULTS
        return OutputFolder(out, "predict", results, inputs=[*inputs, model], overwrite=overwrite)
    if out.suffix.lower() not in forecasts.SUFFIXES:
        raise InputError(
            f"{out} must end in .gif, .mp4, .nc or .npy, or have no ending, for a folder."
        )
    # No file of a run has such an ending, so `out` may lie in the run's folder.
    return OutputFile(out, "predict", inputs=inputs, overwrite=overwrite)


def _chosen(data: Data, split: str | None, index: int | None, suffix: str) -> list[Clip]:
    if split is not None:
        check_choice("split", split, dict.fromkeys([*data.splits, UNSPLIT]))
    clips = data.clips(split or "test")
    if index is not None:
        return [clip_at(clips, index)]
    if len(clips) > 1 and suffix in forecasts.FILMS:
        note(
            f"A {suffix} shows the first of the {len(clips):,} clips. Choose another with --clip, "
            "or give a folder as --out for them all."
        )
        return clips[:1]
    if split is None and len(clips) < len(data.clips()):
        note(f"The {len(clips):,} clips of the test split are continued. See --split.")
    return clips


def _planned(actions: Any, network: PSViT, clips: int, steps: int) -> Any:
    """As (clips, steps, A)."""
    if actions is None:
        return None
    if not (width := network.config.actions):
        raise InputError("This model takes no actions. Leave them out, or train on data with them.")
    values = (
        whole_array(Path(actions).expanduser())
        if isinstance(actions, str | Path)
        else as_array(actions)
    )
    values = values[:, None] if values.ndim == width == 1 else values
    fits = values.shape in ((steps, width), (clips, steps, width)) and values.dtype.kind in "buif"
    if not fits or not np.isfinite(values).all():
        raise InputError(
            f"The actions must be finite numbers of shape ({steps}, {width}), with a row for each "
            f"of the --steps, or ({clips}, {steps}, {width}); got {values.shape}."
        )
    return np.broadcast_to(values, (clips, steps, width))


def _contexts(clips: Sequence[Clip], network: PSViT, start: int | None, steps: int) -> list[Clip]:
    """The part of each clip that is given. Its own actions must go on for `steps` after that."""
    context, parts = network.config.context, []
    for clip in clips:
        end = clip.length
        if network.config.actions and clip.actions and steps:
            end = clip.actions.length + 1 - steps
        first = max(0, end - context) if start is None else start
        if not 0 <= first < clip.length:
            raise InputError(f"{clip.name} has {clip.length} frames, and no frame {first}.")
        length = min(context, clip.length - first)
        if first + length > end:
            raise InputError(
                f"{clip.name} has actions for {end + steps - first - length} steps after the "
                f"context, and not {steps}. Lower --steps or --start, or give --actions."
            )
        parts.append(replace(clip, start=first, length=length))
    if short := [part for part in parts if part.length < context]:
        who = "The clip gives" if len(parts) == 1 else f"{len(short):,} clips give as few as"
        fewest = min(part.length for part in short)
        note(f"{who} {fewest} of the model's {context} frames of context.")
    if start is None and any(
        a.start + a.length < b.length for a, b in zip(parts, clips, strict=True)
    ):
        note("The context ends early, so that the clip's own actions last. See --actions.")
    transform = Transform.of(network.config)
    if any(transform.is_cropped(clip.shape[1:]) for clip in clips):
        note("What the crop leaves out stays as it is in the last frame of the context.")
    return parts


def _forecasts(
    network: PSViT, contexts: Sequence[Clip], steps: int, planned: Any
) -> Iterator[Forecast]:
    """A batch is rolled out when its first clip is asked for."""
    transform, device, done = Transform.of(network.config), network.mean.device, 0
    size = batch_size(network.config, network.config.context + steps)

    def counted(frames: Tensor) -> Tensor:
        advance(len(frames))
        return frames

    with progress_bar("Predicting", len(contexts) * steps) as advance:
        for batch in _batches(contexts, size):
            length = batch[0].length
            conditions: dict[str, Any] = transform.conditions(batch, 0, length + steps - 1)
            if planned is not None:
                future = torch.from_numpy(planned[done : done + len(batch)].astype(np.float32))
                conditions["actions"][:, length - 1 :] = future
            conditions = {name: values.to(device) for name, values in conditions.items()}
            given = transform.stack(batch, 0, length)
            predicted = network.rollout(
                given.to(device), steps, feedback=counted, **conditions
            ).cpu()
            if not (predicted.isfinite() | given.isnan().all(dim=1, keepdim=True)).all():
                raise InputError(NOT_FINITE)
            advance(len(batch))
            done += len(batch)
            for clip, frames in zip(batch, predicted, strict=True):
                yield Forecast(clip, transform, frames)


def _batches(contexts: Sequence[Clip], size: int) -> Iterator[list[Clip]]:
    """Of neighbours that are equally long."""
    for _, alike in itertools.groupby(contexts, lambda clip: clip.length):
        while batch := list(itertools.islice(alike, size)):
            yield batch
