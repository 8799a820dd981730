"""An image as one frame."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageOps

from framecast._common.errors import InputError
from framecast.codecs import SIDE, Array, Codec, Frames, random_stretch

_DARK = 50


@dataclass(frozen=True)
class Image(Codec):
    """An image, resized to one frame. It takes a path, a file's bytes, a Pillow image or an array.

    Attributes:
        augment: Whether training zooms and shifts it at random.
        flip: Whether training also mirrors it at random.
    """

    is_slow = True
    suffixes = frozenset(
        {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif"}
        | {".pbm", ".pgm", ".ppm"}
    )

    augment: bool = True
    flip: bool = False

    def encode(self, value: Any) -> Frames:
        try:
            if not isinstance(value, Path | bytes | memoryview):
                return resize(_without_alpha(_to_pillow(value)))[None]
            with PIL.Image.open(value if isinstance(value, Path) else io.BytesIO(value)) as stored:
                return resize(_without_alpha(ImageOps.exif_transpose(stored)))[None]
        except InputError:
            raise
        except (OSError, ValueError, TypeError, SyntaxError, PIL.Image.DecompressionBombError) as e:
            name = value if isinstance(value, Path) else f"the {self.field}"
            raise InputError(
                f"{name} is corrupt or is not an image ({e}). Replace it or take it out."
            ) from e

    def varied(self, frames: Frames, rng: np.random.Generator) -> Frames:
        zoom, shift = (0.15, 5) if self.augment else (0, 0)
        rows, columns = random_stretch(rng, zoom, shift), random_stretch(rng, zoom, shift)
        columns = columns[::-1] if self.flip and rng.random() < 0.5 else columns
        return frames.take(rows, axis=2).take(columns, axis=3)


def resize(picture: PIL.Image.Image) -> Array:
    """(3, SIDE, SIDE). It is squeezed, not cropped, so that nothing falls outside."""
    small = picture.convert("RGB").resize((SIDE, SIDE), PIL.Image.Resampling.BILINEAR)
    return np.asarray(small).transpose(2, 0, 1)


def to_uint8(pixels: Array) -> Array:
    """Floats run from 0 to 1, unless some lie above."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf" or not np.isfinite(pixels).all():
        raise InputError("the pixels must be finite numbers.")
    is_unit = pixels.dtype.kind in "bf" and pixels.max() <= 1
    white = 1 if is_unit else 65535 if pixels.dtype == np.uint16 or pixels.max() > 255 else 255
    return np.asarray((pixels / white * 255).round().clip(0, 255).astype(np.uint8))


def _to_pillow(value: Any) -> PIL.Image.Image:
    if isinstance(value, PIL.Image.Image):
        return ImageOps.exif_transpose(value)
    pixels = to_uint8(np.asarray(value))
    if pixels.ndim not in (2, 3):
        raise InputError(f"an image must be a path, or (H, W, 3); got the shape {pixels.shape}.")
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _without_alpha(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":
        # Pillow's own conversion would clip these.
        return PIL.Image.fromarray(to_uint8(np.asarray(picture)))
    if not picture.has_transparency_data:
        return picture
    picture = picture.convert("RGBA")
    pixels = np.asarray(picture)
    # Over black, a dark drawing would vanish.
    is_dark = pixels[pixels[..., 3] > 0, :3].max(initial=0) < _DARK
    ground = PIL.Image.new("RGBA", picture.size, "white" if is_dark else "black")
    return PIL.Image.alpha_composite(ground, picture)
