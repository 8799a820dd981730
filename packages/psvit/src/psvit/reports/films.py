"""Frames as films. A frame is drawn when it is asked for, so a long film is never held whole."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from psvit.data.tracks import Array
from psvit.reports.pictures import AMBER, coloured, enlarged

_BORDER, _GAP = 2, 8


@dataclass(frozen=True)
class Film:
    length: int
    frame: Callable[[int], Array]  # (H, W, 3) bytes


def continued(context: Tensor, predicted: Tensor, is_fields: bool) -> Film:
    """The context and then the prediction, which an orange border marks."""
    small = coloured(torch.cat([context, predicted]), is_fields, context)

    def frame(time: int) -> Array:
        pixels = enlarged(small[time])
        for edge in (np.s_[:_BORDER], np.s_[-_BORDER:]) if time >= len(context) else ():
            pixels[edge] = pixels[:, edge] = AMBER
        return pixels

    return Film(len(small), frame)


def side_by_side(truth: Tensor, predicted: Tensor, is_fields: bool) -> Film:
    context = truth[: len(truth) - len(predicted)]
    left, right = coloured(truth, is_fields, context), continued(context, predicted, is_fields)

    def frame(time: int) -> Array:
        spaced = np.pad(enlarged(left[time]), [(0, 0), (0, _GAP), (0, 0)], constant_values=255)
        return np.hstack([spaced, right.frame(time)])

    return Film(len(truth), frame)


def gif(film: Film, fps: float) -> bytes:
    # One palette for all frames: a palette for each would flicker.
    times = range(film.length)
    sample = np.vstack([film.frame(t) for t in (*times[:: max(1, film.length // 6)], times[-1])])
    palette = Image.fromarray(sample).quantize(255, Image.Quantize.MAXCOVERAGE)
    images = (
        Image.fromarray(film.frame(time)).quantize(palette=palette, dither=Image.Dither.NONE)
        for time in times
    )
    file, delay = io.BytesIO(), max(20, 10 * round(100 / fps))
    next(images).save(
        file, "GIF", save_all=True, append_images=images, duration=delay, loop=0, optimize=False
    )
    return file.getvalue()


def mp4(film: Film, fps: float) -> bytes:
    height, width, _ = film.frame(0).shape
    file, rate = io.BytesIO(), Fraction(fps).limit_denominator(1001)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "16"})
        stream.height, stream.width = height + height % 2, width + width % 2
        stream.pix_fmt = "yuv420p"
        for time in range(film.length):
            even = np.pad(film.frame(time), [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
