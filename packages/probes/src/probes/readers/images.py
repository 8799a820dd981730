"""Folders of images, with a class in each subfolder."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from natsort import natsorted, ns
from numpy.typing import NDArray
from PIL import Image, ImageOps

from probes._common.errors import InputError, first_line
from probes._common.files import is_clutter
from probes._common.progress import with_progress

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


@dataclass(frozen=True)
class Images:
    root: Path
    paths: list[Path]
    labels: list[str] | None
    ignored: int  # files that are not images

    def digest(self) -> str:
        """Of the content and the classes. It also finds the files that are not what they seem."""
        digest = hashlib.sha256(repr(self.labels).encode())
        for path in with_progress("Checking images", self.paths):
            read_image(path, 8)
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]


def find_images(place: Path) -> Images:
    if place.is_file():
        return Images(place.parent, [place], None, 0)
    if not place.is_dir():
        raise InputError(f"{place}: there is no such file or folder.")
    root = place
    while len(inside := _entries(root)) == 1 and inside[0].is_dir():
        root = inside[0]
    files = _files(root, set())
    paths = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not paths:
        raise InputError(f"{place} holds no image ({', '.join(sorted(_SUFFIXES))}).")
    loose = [path for path in paths if path.parent == root]
    if 0 < len(loose) < len(paths):
        raise InputError(
            f"{loose[0]} is in no class folder, and other images are. "
            f"Move it ({len(loose):,} such in all) into one, or name a folder of images alone."
        )
    labels = None if loose else [path.relative_to(root).parts[0] for path in paths]
    if labels and len(names := {label.lower() for label in labels}) > 1 and names <= _SPLITS:
        raise InputError(
            f"The folders in {root} are splits, not classes. Name one, such as {root / labels[0]}."
        )
    return Images(root, paths, labels, len(files) - len(paths))


def _entries(folder: Path) -> list[Path]:
    """2.png comes before 10.png."""
    try:
        paths = [path for path in folder.iterdir() if not is_clutter(path.name)]
    except OSError as error:
        raise InputError(f"{folder}: cannot read it ({error.strerror}).") from error
    return natsorted(sorted(paths), key=lambda path: path.name, alg=ns.PATH)


def _files(folder: Path, above: set[Path]) -> list[Path]:
    if folder.resolve() in above:  # a link back up
        return []
    above = above | {folder.resolve()}
    return [
        f for path in _entries(folder) for f in (_files(path, above) if path.is_dir() else [path])
    ]


def read_image(path: Path, size: int) -> NDArray[np.uint8]:
    """The middle square, upright, in RGB, on white where it is transparent."""
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster when shrunk
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no fixed range: save it with 8 or 16 bits")
            image = image.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot read it as an image ({first_line(error)}).") from error
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return np.asarray(ImageOps.fit(opaque, (size, size), Image.Resampling.BICUBIC))
