"""HDF5: simdata's data sets, The Well, PDEBench, and any file with one array of clips."""

import functools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from psvit.data.arrays import array_clips
from psvit.data.clips import Clip, Data, reading, split_within
from psvit.errors import InputError
from psvit.files import read_json
from psvit.notes import note
from psvit.scoring.tracking import Array, Tracks

SUFFIXES = {".h5", ".hdf5", ".hdf"}
MANIFEST = "dataset.json"
_SHARD_KEYS = ("frames", "positions", "boxes", "visible", "static")


@functools.lru_cache(maxsize=256)
def _open(path: Path, name: str, process: int, modified: int) -> Any:
    return h5py.File(path, "r", locking=False)[name]


def _array(path: Path, name: str) -> Any:
    """Open handles are kept, but never cross a fork or outlive their file."""
    return _open(path, name, os.getpid(), os.stat(path).st_mtime_ns)


def close_files() -> None:
    """HDF5 answers for an open file from memory, whatever has since happened on disk."""
    _open.cache_clear()


def simdata_set(folder: Path) -> Data:
    manifest, data = folder / MANIFEST, Data()
    facts = read_json(manifest, shards=list)
    with reading(manifest, TypeError):
        paths = [folder / Path(shard["file"]).name for shard in facts["shards"]]
        data.held_out_parameters = tuple(facts.get("ood_ranges", ()))
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(
            f"{missing[0]} is missing, as are {len(missing) - 1} other shards. "
            "Run the same `simdata generate` command again to finish the set."
        )
    for path in paths:
        data.splits.setdefault(path.name.partition("-")[0], []).extend(hdf5_clips(path, None))
    return data


def hdf5_clips(path: Path, axes: str | None) -> list[Clip]:
    arrays: dict[str, tuple[int, ...]] = {}
    pixels: set[str] = set()

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.attrs.get("time_varying", True):
            arrays[name] = item.shape or ()
            if item.dtype == np.uint8:
                pixels.add(name)

    with reading(path, RuntimeError), h5py.File(path, "r", locking=False) as file:
        if all(name in file for name in _SHARD_KEYS):
            return _shard_clips(path, file)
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
        return _each_array(path, kept, axes)
    return _joined_fields(path, large)


def _note_unread(path: Path, names: set[str]) -> None:
    if names:
        note(f"{path}: these arrays are not read: {', '.join(sorted(names)[:10])}.")


def _each_array(path: Path, names: Sequence[str], axes: str | None) -> list[Clip]:
    """PDEBench's shallow water and reaction-diffusion have a group for each clip."""
    clips = [
        (name, clip)
        for name in names
        for clip in array_clips(
            functools.partial(_array, path, name), path, axes, floats_are_fields=True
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
        parts = [_array(path, name)[row, start:stop] for name in names]
    channels = [part.reshape(*part.shape[:3], -1) for part in parts]
    yield np.concatenate(channels, axis=3, dtype=np.float32).transpose(0, 3, 1, 2)


def _shard_clips(path: Path, file: h5py.File) -> list[Clip]:
    count, length, *shape = file["frames"].shape
    has_bodies, is_fields = file["positions"].shape[2] > 0, file["frames"].dtype.kind == "f"
    parameters = {name: values[:].tolist() for name, values in file.get("parameters", {}).items()}
    if any(np.shape(values) != (count,) for values in parameters.values()):
        raise ValueError("its parameters are not a number for each clip")
    return [
        Clip(
            f"{path}[{row}]",
            tuple(shape),
            length,
            functools.partial(_shard_blocks, path, row),
            (path,),
            row,
            is_fields=is_fields,
            tracks=functools.partial(_shard_tracks, path, row) if has_bodies else None,
            parameters={name: values[row] for name, values in parameters.items()},
        )
        for row in range(count)
    ]


def _shard_blocks(path: Path, row: int, start: int, stop: int) -> list[Array]:
    with reading(path):
        return [_array(path, "frames")[row, start:stop]]


def _shard_tracks(path: Path, row: int) -> Tracks:
    with reading(path), h5py.File(path, "r", locking=False) as file:
        moving = ~file["static"][row]
        names = ["positions", "boxes", "visible", *["collisions"] * ("collisions" in file)]
        return Tracks(*(file[name][row][:, moving] for name in names))
