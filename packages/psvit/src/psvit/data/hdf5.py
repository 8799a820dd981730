"""HDF5: The Well, PDEBench, and any file with one array of clips."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from psvit._common.errors import InputError, note
from psvit.data.arrays import array_clips
from psvit.data.clips import Clip, reading, split_within
from psvit.data.handles import kept_open
from psvit.data.shards import is_shard, shard_clips
from psvit.data.tracks import Array

SUFFIXES = {".h5", ".hdf5", ".hdf"}


def hdf5_clips(path: Path, axes: str | None) -> list[Clip]:
    arrays: dict[str, tuple[int, ...]] = {}
    pixels: set[str] = set()
    linked: set[str] = set()

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.attrs.get("time_varying", True):
            arrays[name] = item.shape or ()
            if item.dtype == np.uint8:
                pixels.add(name)
            if item.is_virtual or item.external:
                linked.add(name)

    with reading(path, RuntimeError), h5py.File(path, "r", locking=False) as file:
        if is_shard(file):
            return shard_clips(path, file)
        file.visititems(collect)
        dimensions = file.attrs.get("n_spatial_dims", 2)
    if dimensions != 2 or "z-coordinate" in arrays:
        raise InputError(f"{path} does not hold fields in two dimensions, which psvit needs.")
    large = {name: shape for name, shape in arrays.items() if len(shape) >= 4}
    large = large or {name: shape for name, shape in arrays.items() if len(shape) == 3}
    if not large:
        raise InputError(f"{path} holds no array of frames: none has three axes or more.")
    kinds = {name.rpartition("/")[2].rstrip("0123456789") for name in large}
    is_split = len(set(map(split_within, large))) > 1
    if pixels & large.keys() or is_split or len(kinds) == 1:
        kept = sorted(pixels & large.keys() or large)
        _note_unread(path, large.keys() - kept)
        clips = _each_array(path, kept, axes)
    else:
        clips = _joined_fields(path, large)
    return [replace(clip, is_linked=True) for clip in clips] if linked else clips


def _note_unread(path: Path, names: set[str]) -> None:
    if names:
        note(f"{path}: these arrays are not read: {', '.join(sorted(names)[:10])}.")


def _each_array(path: Path, names: Sequence[str], axes: str | None) -> list[Clip]:
    """PDEBench's shallow water and reaction-diffusion have a group for each clip."""
    clips = [
        (name, clip)
        for name in names
        for clip in array_clips(
            functools.partial(kept_open, path, name), path, axes, floats_are_fields=True
        )
    ]
    return [
        replace(clip, name=f"{clip.name}:{name}", row=row, array=name)
        for row, (name, clip) in enumerate(clips)
    ]


def _joined_fields(path: Path, arrays: dict[str, tuple[int, ...]]) -> list[Clip]:
    """Arrays of (N, T, X, Y, ...) become the channels of one clip, in the order of their names."""
    common = Counter(shape[:4] for shape in arrays.values()).most_common(1)[0][0]
    if len(common) < 4 or min(common[2:]) < 8:
        raise InputError(f"{path} holds several arrays, and they are not (clips, frames, x, y).")
    names = sorted(name for name, shape in arrays.items() if shape[:4] == common)
    _note_unread(path, arrays.keys() - names)
    shape = (sum(math.prod(arrays[name][4:]) for name in names), common[2], common[3])
    blocks = functools.partial(_field_blocks, path, names)
    return [
        Clip(
            f"{path}[{row}]",
            shape,
            common[1],
            functools.partial(blocks, row),
            (path,),
            row,
            is_fields=True,
        )
        for row in range(common[0])
    ]


def _field_blocks(
    path: Path, names: Sequence[str], row: int, start: int, stop: int
) -> Iterator[Array]:
    with reading(path):
        parts = [kept_open(path, name)[row, start:stop] for name in names]
    channels = [part.reshape(*part.shape[:3], -1) for part in parts]
    yield np.concatenate(channels, axis=3, dtype=np.float32).transpose(0, 3, 1, 2)
