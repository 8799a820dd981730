"""simdata's sets: their shards, with true positions, parameters and actions."""

import functools
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from psvit._common.errors import InputError
from psvit._common.stored import read_json
from psvit.data.actions import with_actions
from psvit.data.clips import Array, Clip, Data, Tracks, Variables, reading, row_clip
from psvit.data.handles import kept_open, open_file

MANIFEST = "dataset.json"
SHARD_KEYS = ("frames", "positions", "boxes", "visible", "static")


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
        names = tuple(map(str, facts.get("field_names", ())))
        variables = Variables(names, periodic=str(facts.get("periodic", "none")))
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(
            f"{missing[0]} is missing, as are {len(missing) - 1} other shards. "
            "Run the same `simdata generate` command again to finish the set."
        )
    for path in paths:
        with reading(path, RuntimeError), open_file(path) as file:
            clips = [replace(clip, variables=variables) for clip in shard_clips(path, file)]
        data.splits.setdefault(path.name.partition("-")[0], []).extend(clips)
    return data


def shard_clips(path: Path, file: h5py.File) -> list[Clip]:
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
        clips.append(row_clip(path, row, shape, length, blocks, is_simulated=True, **facts))
    if "actions" not in file or not clips:
        return clips
    return with_actions(clips, functools.partial(kept_open, path, "actions"), f"{path}:actions")


def _shard_blocks(path: Path, row: int, start: int, stop: int) -> list[Array]:
    with reading(path):  # a set has many shards, and a chunk of one is seldom read again later
        return [kept_open(path, "frames", chunks=1)[row, start:stop]]


def _tracks(path: Path, row: int) -> Tracks:
    with reading(path), open_file(path) as file:
        moving = ~file["static"][row]
        names = ["positions", "boxes", "visible", *["collisions"] * ("collisions" in file)]
        return Tracks(*(file[name][row][:, moving] for name in names))
