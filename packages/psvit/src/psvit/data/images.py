"""Folders of frames."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from natsort import natsort_keygen, ns
from PIL import Image, ImageOps

from psvit._common.errors import InputError
from psvit.data.clips import Array, Clip, reading

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
# What a lossy codec leaves of colour in a grey picture.
_TINT = 4 / 255
# A sort key that puts 2.png before 10.png.
natural = natsort_keygen(str, ns.IGNORECASE)


def frames_among(paths: Iterable[Path]) -> list[Path]:
    """The pictures, in order. Among numbered ones, mask.png or thumbnail.jpg is no frame."""
    pictures = sorted((path for path in paths if path.suffix.lower() in SUFFIXES), key=natural)
    numbered = [path for path in pictures if re.search(r"\d", path.stem)]
    is_sequence = 2 * len(numbered) > len(pictures) and page_count(numbered[0]) == 1
    return numbered if is_sequence else pictures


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


def deep_white(brightest: float) -> int:
    """16 bits often hold a camera's 8 or 12."""
    return next(white for white in (255, 4095, 65535) if min(brightest, 65535) <= white)


def sampled_times(length: int) -> list[int]:
    """Where to look for colour: a film may open on black."""
    return sorted({length * i // 6 for i in range(6)})


def page_count(path: Path) -> int:
    if path.suffix.lower() not in (".tif", ".tiff", ".webp", ".png"):
        return 1
    with reading(path, SyntaxError, Image.DecompressionBombError), Image.open(path) as stored:
        return getattr(stored, "n_frames", 1)


def frame_folder(paths: Sequence[Path]) -> Clip:
    """A file for each frame, or one file with a page for each."""
    is_stack = len(paths) == 1
    pages = [(path, page) for path in paths for page in range(page_count(path) if is_stack else 1)]
    seen = [_read(*pages[time], 65535) for time in sampled_times(len(pages))]
    white = deep_white(round(65535 * max(float(frame.max()) for frame in seen)))
    shape = (1 if all(map(is_grey, seen)) else 3, seen[0].shape[2], seen[0].shape[3])
    blocks = functools.partial(_blocks, pages, shape[1:], white)
    name = paths[0] if is_stack else paths[0].parent
    return Clip(str(name), shape, len(pages), blocks, tuple(paths), is_decoded=True)


def _blocks(
    pages: Sequence[tuple[Path, int]], size: tuple[int, ...], white: int, start: int, stop: int
) -> Iterator[Array]:
    for path, page in pages[start:stop]:
        frame = _read(path, page, white)
        if frame.shape[2:] != size:
            raise InputError(
                f"{path} is {frame.shape[2]}x{frame.shape[3]}, but {pages[0][0].name} beside it "
                f"is {size[0]}x{size[1]}. A folder must hold the frames of one clip."
            )
        yield frame


def _read(path: Path, page: int, white: int) -> Array:
    with reading(path, SyntaxError, Image.DecompressionBombError), Image.open(path) as stored:
        if page:
            stored.seek(page)
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I") or image.mode == "F":
            # Pillow's own conversion would clip these.
            values = np.asarray(image, np.float32) / (1 if image.mode == "F" else white)
            if image.mode == "F" and not -_TINT <= values.min() <= values.max() <= 1 + _TINT:
                raise InputError(f"{path} has values outside 0 to 1. Save fields as .npy or HDF5.")
            return values.clip(0, 1)[None, None]
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
        return over_black(np.atleast_3d(np.asarray(image.convert(mode))).transpose(2, 0, 1)[None])
