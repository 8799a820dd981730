"""simdata's data sets: a manifest, and HDF5 shards with true positions and parameters."""

import functools
from pathlib import Path

import h5py
import numpy as np

from psvit._common.errors import InputError
from psvit._common.stored import read_json
from psvit.data.clips import Clip, Data, reading
from psvit.data.handles import kept_open
from psvit.data.tracks import Array, Tracks

MANIFEST = "dataset.json"
_KEYS = ("frames", "positions", "boxes", "visible", "static")


def is_set(path: Path) -> bool:
    return (path / MANIFEST).is_file() and any(path.glob("*-00000.h5"))


def is_shard(file: h5py.File) -> bool:
    return all(name in file for name in _KEYS)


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
            data.splits.setdefault(path.name.partition("-")[0], []).extend(shard_clips(path, file))
    return data


def shard_clips(path: Path, file: h5py.File) -> list[Clip]:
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
            functools.partial(_blocks, path, row),
            (path,),
            row,
            is_fields=is_fields,
            tracks=functools.partial(_tracks, path, row) if has_bodies else None,
            parameters={name: values[row] for name, values in parameters.items()},
        )
        for row in range(count)
    ]


def _blocks(path: Path, row: int, start: int, stop: int) -> list[Array]:
    with reading(path):
        return [kept_open(path, "frames")[row, start:stop]]


def _tracks(path: Path, row: int) -> Tracks:
    with reading(path), h5py.File(path, "r", locking=False) as file:
        moving = ~file["static"][row]
        names = ["positions", "boxes", "visible", *["collisions"] * ("collisions" in file)]
        return Tracks(*(file[name][row][:, moving] for name in names))
