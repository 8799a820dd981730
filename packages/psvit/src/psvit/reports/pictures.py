"""Frames as pictures and films."""

import io
from fractions import Fraction

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from psvit.scoring.tracking import Array

_GAP, _CELL = 2, 96
_PREDICTED = (230, 126, 34)


def coloured(frames: Tensor, is_fields: bool, like: Tensor | None = None) -> Array:
    """(T, C, H, W) as (T, H, W, 3) bytes. Fields are stacked, each over its range in `like`."""
    if not is_fields:
        pixels = (frames.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
        return pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous().numpy()
    like = frames if like is None else like
    low, high = like.amin(dim=(0, 2, 3), keepdim=True), like.amax(dim=(0, 2, 3), keepdim=True)
    levels = ((frames - low) / (high - low).clamp(min=1e-12)).nan_to_num().clamp(0, 1)
    return np.asarray(colormaps["viridis"](levels.flatten(1, 2).numpy(), bytes=True)[..., :3])


def shown_steps(steps: int, columns: int = 8) -> list[int]:
    return sorted(set(np.linspace(1, steps, columns).round().astype(int).tolist()))


def film_strips(truth: Tensor, predicted: Tensor, is_fields: bool) -> Array:
    """For each clip, a row of true frames over a row of predicted ones."""
    steps, rows = predicted.shape[1], []
    picks = [step - 1 for step in shown_steps(steps)]
    for clip, rollout in zip(truth, predicted, strict=True):
        for frames in (clip[-steps:], rollout):
            rows.append(coloured(frames[picks], is_fields, clip))
    return _sheet(np.array(rows))


def overlays(frames: Tensor, maps: Tensor, is_fields: bool) -> Array:
    """A row for each of the maps, (rows, T, grid, grid), laid in orange over the frames."""
    scene = enlarged(coloured(frames[:, :1] if is_fields else frames, is_fields), _CELL)
    levels = maps / maps.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)
    opacity = 0.75 * torch.nn.functional.interpolate(levels, scene.shape[1:3]).numpy()[..., None]
    return _sheet((scene * (1 - opacity) + opacity * _PREDICTED).astype(np.uint8))


def heat_maps(levels: Tensor) -> Array:
    """(rows, columns, H, W), from 0 to 1."""
    return _sheet(enlarged(colormaps["viridis"](levels.numpy(), bytes=True)[..., :3], 2 * _CELL))


def _sheet(cells: Array) -> Array:
    """(rows, columns, H, W, 3) as one picture, with white between them."""
    framed = np.pad(cells, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in framed])


def enlarged(frames: Array, side: int = 256) -> Array:
    zoom = max(1, side // max(frames.shape[-3:-1]))
    return frames.repeat(zoom, axis=-3).repeat(zoom, axis=-2)


def continued(context: Tensor, predicted: Tensor, is_fields: bool) -> Array:
    """The context and then the prediction, which an orange border marks."""
    frames = enlarged(coloured(torch.cat([context, predicted]), is_fields, context))
    for edge in (np.s_[:_GAP], np.s_[-_GAP:]):
        frames[len(context) :, edge] = frames[len(context) :, :, edge] = _PREDICTED
    return frames


def side_by_side(truth: Tensor, predicted: Tensor, is_fields: bool) -> Array:
    given = len(truth) - len(predicted)
    left = enlarged(coloured(truth, is_fields, truth[:given]))
    gap = np.full((*left.shape[:2], 4 * _GAP, 3), 255, np.uint8)
    return np.concatenate([left, gap, continued(truth[:given], predicted, is_fields)], axis=2)


def png(picture: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG")
    return file.getvalue()


def gif(frames: Array, fps: float) -> bytes:
    # One palette for all frames: a palette for each would flicker.
    sample = np.vstack([*frames[:: max(1, len(frames) // 6)], frames[-1]])
    palette = Image.fromarray(sample).quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (
        Image.fromarray(f).quantize(palette=palette, dither=Image.Dither.NONE) for f in frames
    )
    file, delay = io.BytesIO(), max(20, 10 * round(100 / fps))
    first.save(
        file, "GIF", save_all=True, append_images=rest, duration=delay, loop=0, optimize=False
    )
    return file.getvalue()


def mp4(frames: Array, fps: float) -> bytes:
    import av

    even = np.pad(frames, [(0, 0), *((0, side % 2) for side in frames.shape[1:3]), (0, 0)], "edge")
    file, rate = io.BytesIO(), Fraction(fps).limit_denominator(1001)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "16"})
        stream.height, stream.width, stream.pix_fmt = even.shape[1], even.shape[2], "yuv420p"
        for frame in even:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
