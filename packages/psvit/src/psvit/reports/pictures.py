"""Frames as pictures."""

import io

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from psvit.data.tracks import Array

_CELL = 96
AMBER = (230, 126, 34)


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
    levels = maps - maps.amin(dim=(1, 2, 3), keepdim=True)
    levels /= levels.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-6)
    opacity = 0.75 * torch.nn.functional.interpolate(levels, scene.shape[1:3]).numpy()[..., None]
    return _sheet((scene * (1 - opacity) + opacity * AMBER).astype(np.uint8))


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


def png(picture: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG")
    return file.getvalue()
