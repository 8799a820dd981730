"""Frames and attention as pictures."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from framecast._common.pages import svg
from framecast.codecs.base import SIDE, Array, Frames

_HEAT = np.array([255, 190, 0])[:, None, None]


def frame_pictures(frames: Array) -> list[bytes]:
    """A PNG of each."""
    frames = frames if frames.dtype == np.uint8 else (255 * frames).round().astype(np.uint8)
    pictures = []
    for frame in frames:
        Image.fromarray(frame.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG")
        pictures.append(file.getvalue())
    return pictures


def gif(frames: Frames) -> bytes:
    large = frames.repeat(4, axis=2).repeat(4, axis=3).transpose(0, 2, 3, 1)
    first, *rest = map(Image.fromarray, large)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=80, loop=0)
    return file.getvalue()


def overlays(frames: Frames, weights: Sequence[Any]) -> list[bytes]:
    """Amber where a patch receives more than an even share; fully so from four shares up."""
    shares = np.array(weights)
    shares = shares / shares.mean(axis=(1, 2), keepdims=True).clip(1e-12)
    zoom = SIDE // shares.shape[1]
    heat = 0.75 * np.sqrt(((shares - 1) / 3).clip(0, 1)).repeat(zoom, 1).repeat(zoom, 2)[:, None]
    return frame_pictures(((1 - heat) * frames + heat * _HEAT) / 255)


def temporal_chart(frames: Frames, weights: Mapping[str, Sequence[float]]) -> bytes:
    """A line for each layer, above the frames themselves."""
    from matplotlib.figure import Figure

    count = len(frames)
    width = min(10, max(4.5, 0.7 * count))
    side = (width - 0.7) / count  # of a frame, in inches, beside the axis's labels
    figure = Figure(figsize=(width, 2.9 + side), layout="constrained")
    chart, film = figure.subplots(2, sharex=True, height_ratios=(2.4, side))
    for layer, curve in weights.items():
        chart.plot(curve, marker="o", markersize=4, clip_on=False, label=layer)
    chart.set(ylabel="weight", ylim=(0, None), xticks=range(count))
    chart.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize=9, ncols=4, loc="outside upper center")
    strip = np.hstack(list(frames.transpose(0, 2, 3, 1)))
    film.imshow(strip, extent=(-0.5, count - 0.5, 0, 1), interpolation="none", aspect="auto")
    film.vlines(np.arange(count - 1) + 0.5, 0, 1, "white")
    film.axis("off")
    return svg(figure)
