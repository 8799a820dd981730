"""TIFF files: pictures, stacks of them, and the hyperstacks of ImageJ and OME."""

import functools
import math
import os
import struct
from pathlib import Path

import numpy as np

from psvit._common.errors import InputError, require
from psvit.data.clips import Array, reading
from psvit.data.packing import widened

SUFFIXES = {".tif", ".tiff"}
_FAULTS = (struct.error, IndexError, RuntimeError)  # a codec's errors are RuntimeErrors
_NO_DATA, _ORIENTATION = 42113, 274  # tags


class Tiff:
    """Time is the axis T, or else the first that is not of channels. Any others are channels."""

    def __init__(self, path: Path) -> None:
        tifffile = require("tifffile", f"Reading {path}")
        self._path, self._file = path, tifffile.TiffFile(path)
        self._series = [x for x in self._file.series if not x.keyframe.is_reduced]
        first, page = self._series[0], self._series[0].keyframe
        axes = first.axes[: first.axes.index(page.axes.replace("Z", "")[0])]
        sizes = first.shape[: len(axes)]
        time = axes.index("T") if "T" in axes else len(axes) - len(axes.lstrip("C"))
        planes = np.arange(math.prod(sizes)).reshape(*sizes, 1)
        self._planes = np.moveaxis(planes, time, 0).reshape(planes.shape[time], -1)
        if len(self._series) > 1 and any(
            x.shape != first.shape or axes[time:] for x in self._series
        ):
            raise InputError(
                f"{path} holds {len(self._series)} stacks or sizes of picture, and a clip is one. "
                "Save each to a file of its own."
            )
        self.length: int = len(self._series) * len(self._planes)
        self._colours = page.photometric.name
        is_jpeg = self._colours == "YCBCR" and page.compression.name == "JPEG"  # decoded to RGB
        if not (is_jpeg or self._colours in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE")):
            raise InputError(f"{path} has {self._colours} colours. Save it as grey or RGB.")
        has_bands = page.samplesperpixel > 1 and self._colours.startswith("MINIS")
        has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
        self.no_data = float(page.nodata) if _NO_DATA in page.tags else None
        has_channels = self._planes.shape[1] > 1 or (has_bands and not has_alpha)
        self.is_fields: bool = has_channels or self.no_data is not None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def frame(self, time: int) -> Array:
        """(C, H, W)."""
        index, time = divmod(time, len(self._planes))
        with reading(self._path, *_FAULTS):
            return np.concatenate([self._plane(index, int(plane)) for plane in self._planes[time]])

    def _plane(self, index: int, plane: int) -> Array:
        series = self._series[index]
        page = series.keyframe
        if series.is_truncated:  # one header for all the pages, as ImageJ writes a large stack
            kind, offset = self._file.byteorder + page.dtype.char, plane * page.nbytes
            self._file.filehandle.seek(series.dataoffset + offset)
            values = self._file.filehandle.read_array(kind, page.size)
        else:
            values = series.asarray(key=plane)
        values = values.reshape(page.shape)
        values = np.moveaxis(values, page.axes.index("S"), 0) if "S" in page.axes else values[None]
        if self.no_data is not None:
            values = np.where(values == self.no_data, np.nan, widened(values))
        elif self._colours == "PALETTE" and not (self.is_fields or self._file.is_imagej):
            values = (page.colormap[:, values[0].astype(int)] >> 8).astype(np.uint8)
        elif values.dtype.kind in "bu" and not self.is_fields:
            top = 2**page.bitspersample - 1
            values = values.astype(np.uint8) * (255 // top) if top < 255 else values
            values = max(top, 255) - values if self._colours == "MINISWHITE" else values
        # Orientations 1 to 4 flip the axes, and 5 to 8 exchange them first.
        is_turned, flips = divmod(int(page.tags.valueof(_ORIENTATION, 1) or 1) - 1, 4)
        values = values.swapaxes(1, 2) if is_turned else values
        return np.asarray(values[:, :: -1 if flips > 1 else 1, :: -1 if flips in (1, 2) else 1])


def opened(path: Path) -> Tiff:
    """A few are kept, since finding a page takes all the headers. None crosses a fork."""
    with reading(path, *_FAULTS):
        return _opened(path, os.getpid(), path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=8)
def _opened(path: Path, process: int, modified: int) -> Tiff:
    return Tiff(path)
