"""Folders of frames."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from natsort import natsort_keygen, ns
from PIL import Image, ImageOps

from psvit._common.errors import InputError
from psvit.data import tiffs
from psvit.data.clips import Array, Clip, Variables, reading
from psvit.data.packing import widened

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".pgm", ".ppm"} | tiffs.SUFFIXES
# What a lossy codec leaves of colour in a grey picture.
_TINT = 4 / 255
_DEEP_COLOUR = ("RGB;16B", "RGBA;16B", "LA;16B")  # as Pillow names a PNG's pixels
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
    if path.suffix.lower() in tiffs.SUFFIXES:
        return tiffs.opened(path).length
    if path.suffix.lower() not in (".webp", ".png"):
        return 1
    with reading(path, SyntaxError, Image.DecompressionBombError), Image.open(path) as stored:
        return getattr(stored, "n_frames", 1)


def frame_folder(paths: Sequence[Path]) -> Clip:
    """A file for each frame, or one file with a page for each."""
    is_stack = len(paths) == 1
    pages = [(path, page) for path in paths for page in range(page_count(path) if is_stack else 1)]
    seen = [_stored(*pages[time]) for time in sampled_times(len(pages))]
    tiff = tiffs.opened(paths[0]) if paths[0].suffix.lower() in tiffs.SUFFIXES else None
    white: int | None = 65535
    if tiff and tiff.is_fields:
        white = None
    elif any(frame.dtype != np.uint8 for frame in seen):
        white = _white(_stored(*page) for page in pages)
    channels, height, width = seen[0].shape[1:]
    if white is not None:
        channels = 1 if all(is_grey(_pixels(frame, white)) for frame in seen) else 3
    blocks = functools.partial(_blocks, pages, seen[0].shape[1:], white)
    name = str(paths[0] if is_stack else paths[0].parent)
    clip = Clip(name, (channels, height, width), len(pages), blocks, tuple(paths), is_decoded=True)
    variables = Variables(may_have_gaps=bool(tiff and tiff.no_data is not None))
    return clip if white else replace(clip, is_fields=True, variables=variables)


def _white(frames: Iterable[Array]) -> int | None:
    """Of whole numbers, from every frame: one flash may be the brightest. None for fields."""
    brightest = 0
    for frame in frames:
        low, high = (-_TINT, 1 + _TINT) if frame.dtype.kind == "f" else (0, 65535)
        if not low <= frame.min() <= frame.max() <= high:
            return None
        if frame.dtype.kind != "f":
            colours = frame[:, :-1] if frame.shape[1] in (2, 4) else frame
            brightest = max(brightest, int(colours.max()) * (257 if frame.itemsize == 1 else 1))
        if frame.dtype == np.uint16 and deep_white(brightest) == 65535:
            break
    return deep_white(brightest)


def _blocks(
    pages: Sequence[tuple[Path, int]],
    shape: tuple[int, ...],
    white: int | None,
    start: int,
    stop: int,
) -> Iterator[Array]:
    for path, page in pages[start:stop]:
        frame, compared = _stored(path, page), 0 if white is None else 1
        if frame.shape[1 + compared :] != shape[compared:]:
            found, wanted = ("x".join(map(str, x[compared:])) for x in (frame.shape[1:], shape))
            raise InputError(
                f"{path} is {found}, but {pages[0][0].name} beside it is {wanted}. "
                "A folder must hold the frames of one clip."
            )
        yield widened(frame) if white is None else _pixels(frame, white)


def _pixels(frame: Array, white: int) -> Array:
    if frame.dtype == np.uint8:
        return over_black(frame)
    values = frame.astype(np.float32)
    if frame.dtype.kind != "f":
        colours = frame.shape[1] - (frame.shape[1] in (2, 4))
        values[:, :colours] /= white
        values[:, colours:] /= 65535  # alpha uses all of its bits, whatever the camera did
    return over_black(values.clip(0, 1))


def _stored(path: Path, page: int) -> Array:
    """(1, C, H, W), upright and at its full depth."""
    if path.suffix.lower() in tiffs.SUFFIXES:
        return tiffs.opened(path).frame(page)[None]
    faults = SyntaxError, Image.DecompressionBombError
    with reading(path, *faults), Image.open(path) as stored:
        if stored.format == "PNG" and str(stored.tile[0][3]) in _DEEP_COLOUR and not page:
            values = _deep_png(path, "rgb48le" if stored.mode == "RGB" else "rgba64le")
        else:
            if page:
                stored.seek(page)
            image = ImageOps.exif_transpose(stored)
            mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
            is_deep = image.mode.startswith("I") or image.mode == "F"
            values = np.asarray(image if is_deep else image.convert(mode))
    return np.atleast_3d(values).transpose(2, 0, 1)[None]


def _deep_png(path: Path, layout: str) -> Array:
    """Of 16-bit colour, Pillow would keep the high bytes alone."""
    import av

    with reading(path, av.FFmpegError):
        decoder = av.CodecContext.create("png", "r")
        (frame,) = decoder.decode(av.Packet(path.read_bytes())) or decoder.decode(None)
        return np.asarray(frame.to_ndarray(format=layout))
