"""Folders of frames."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from psvit.data.clips import Clip, reading
from psvit.errors import InputError
from psvit.scoring.tracking import Array

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
# What a lossy codec leaves of colour in a grey picture.
_TINT = 4 / 255


def natural(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts 2.png before 10.png."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts]


def is_grey(frames: Array) -> bool:
    full = 255 if frames.dtype == np.uint8 else 1
    return bool(np.ptp(frames, axis=1).max() <= _TINT * full)


def over_black(frames: Array) -> Array:
    """Blend away the last channel, where it is alpha."""
    if frames.shape[1] not in (2, 4):
        return frames
    if frames.dtype != np.uint8:
        return np.asarray(frames[:, :-1] * frames[:, -1:])
    return np.asarray((frames[:, :-1] * (frames[:, -1:] / 255)).round().astype(np.uint8))


def frame_folder(paths: Sequence[Path]) -> Clip:
    first, middle = _read(paths[0]), _read(paths[len(paths) // 2])
    shape = (1 if is_grey(first) and is_grey(middle) else 3, first.shape[2], first.shape[3])
    blocks = functools.partial(_blocks, paths, first.shape[2:])
    return Clip(str(paths[0].parent), shape, len(paths), blocks, tuple(paths), is_decoded=True)


def _blocks(paths: Sequence[Path], size: tuple[int, ...], start: int, stop: int) -> Iterator[Array]:
    for path in paths[start:stop]:
        frame = _read(path)
        if frame.shape[2:] != size:
            raise InputError(
                f"{path} is {frame.shape[2]}x{frame.shape[3]}, but {paths[0].name} beside it is "
                f"{size[0]}x{size[1]}. A folder must hold the frames of one clip."
            )
        yield frame


def _read(path: Path) -> Array:
    with reading(path, SyntaxError, Image.DecompressionBombError), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I") or image.mode == "F":
            # Pillow's own conversion would clip these.
            values = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
            return values.clip(0, 1)[None, None]
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
        return over_black(np.atleast_3d(np.asarray(image.convert(mode))).transpose(2, 0, 1)[None])
