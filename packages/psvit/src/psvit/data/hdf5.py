"""HDF5: simdata's sets, The Well, PDEBench, and any file with one array of clips."""

import functools
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from psvit._common.errors import InputError, note
from psvit._common.stored import read_json
from psvit.data.arrays import array_clips
from psvit.data.clips import Array, Clip, Data, Tracks, reading, row_clip, split_within

SUFFIXES = {".h5", ".hdf5", ".hdf"}
MANIFEST = "dataset.json"
_SHARD_KEYS = ("frames", "positions", "boxes", "visible", "static")


def hdf5_clips(path: Path, axes: str | None) -> list[Clip]:
    with reading(path, RuntimeError), h5py.File(path, "r", locking=False) as file:
        if all(name in file for name in _SHARD_KEYS):
            return _shard_clips(path, file)
        arrays, pixels, linked = {}, set(), set()

        def collect(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset) and item.attrs.get("time_varying", True):
                arrays[name] = item.shape or ()
                if item.dtype == np.uint8:
                    pixels.add(name)
                if item.is_virtual or item.external:
                    linked.add(name)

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
    clips: list[Clip] = []
    for name in names:
        opened = functools.partial(_kept_open, path, name)
        for clip in array_clips(opened, path, axes, floats_are_fields=True):
            clips.append(replace(clip, name=f"{clip.name}:{name}", row=len(clips), array=name))
    return clips


def _joined_fields(path: Path, arrays: dict[str, tuple[int, ...]]) -> list[Clip]:
    """Arrays of (N, T, X, Y, ...) become the channels of one clip, in the order of their names."""
    common = Counter(shape[:4] for shape in arrays.values()).most_common(1)[0][0]
    if len(common) < 4 or min(common[2:]) < 8:
        raise InputError(f"{path} holds several arrays, and they are not (clips, frames, x, y).")
    names = sorted(name for name, shape in arrays.items() if shape[:4] == common)
    _note_unread(path, arrays.keys() - names)
    shape = (sum(math.prod(arrays[name][4:]) for name in names), common[2], common[3])
    rows = enumerate(functools.partial(_field_blocks, path, names, n) for n in range(common[0]))
    return [row_clip(path, row, shape, common[1], blocks, is_fields=True) for row, blocks in rows]


def _field_blocks(path: Path, names: list[str], row: int, start: int, stop: int) -> list[Array]:
    with reading(path):
        parts = [_kept_open(path, name)[row, start:stop] for name in names]
    channels = [part.reshape(*part.shape[:3], -1) for part in parts]
    return [np.concatenate(channels, axis=3, dtype=np.float32).transpose(0, 3, 1, 2)]


def is_simdata_set(path: Path) -> bool:
    return (path / MANIFEST).is_file() and any(path.glob("*-00000.h5"))


def simdata_set(folder: Path) -> Data:
    manifest, data = folder / MANIFEST, Data()
    facts = read_json(manifest, shards=list)
    with reading(manifest, TypeError):
        paths = [folder / Path(shard["file"]).name for shard in facts["shards"]]
        if not paths:
            raise ValueError("it lists no shards")
        data.held_out_parameters = tuple(facts.get("ood_ranges", ()))
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(
            f"{missing[0]} is missing, as are {len(missing) - 1} other shards. "
            "Run the same `simdata generate` command again to finish the set."
        )
    for path in paths:
        with reading(path, RuntimeError), h5py.File(path, "r", locking=False) as file:
            data.splits.setdefault(path.name.partition("-")[0], []).extend(_shard_clips(path, file))
    return data


def _shard_clips(path: Path, file: h5py.File) -> list[Clip]:
    count, length, *shape = file["frames"].shape
    has_bodies, is_fields = file["positions"].shape[2] > 0, file["frames"].dtype.kind == "f"
    parameters = {name: values[:].tolist() for name, values in file.get("parameters", {}).items()}
    if any(np.shape(values) != (count,) for values in parameters.values()):
        raise ValueError("its parameters are not a number for each clip")
    clips = []
    for row in range(count):
        blocks = functools.partial(_shard_blocks, path, row)
        tracks = functools.partial(_tracks, path, row) if has_bodies else None
        own = {name: values[row] for name, values in parameters.items()}
        facts = {"is_fields": is_fields, "tracks": tracks, "parameters": own}
        clips.append(row_clip(path, row, shape, length, blocks, **facts))
    return clips


def _shard_blocks(path: Path, row: int, start: int, stop: int) -> list[Array]:
    with reading(path):
        return [_kept_open(path, "frames")[row, start:stop]]


def _tracks(path: Path, row: int) -> Tracks:
    with reading(path), h5py.File(path, "r", locking=False) as file:
        moving = ~file["static"][row]
        names = ["positions", "boxes", "visible", *["collisions"] * ("collisions" in file)]
        return Tracks(*(file[name][row][:, moving] for name in names))


# macOS lets a process open 256 files.
@functools.lru_cache(maxsize=128)
def _open(path: Path, name: str, process: int, modified: int) -> Any:
    return h5py.File(path, "r", locking=False)[name]


def _kept_open(path: Path, name: str) -> Any:
    """Open handles are kept, but never cross a fork or outlive their file."""
    return _open(path, name, os.getpid(), os.stat(path).st_mtime_ns)


def close_files() -> None:
    """HDF5 answers for an open file from memory, whatever has since happened on disk."""
    _open.cache_clear()
