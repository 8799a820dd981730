"""simdata's data sets, through their file format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framecast._common.errors import InputError
from framecast._common.tables import Table
from framecast._common.text import read_text
from framecast.codecs.footage import ShardClip
from framecast.example import Example
from framecast.tasks.task import Task

MANIFEST = "dataset.json"
_FORMAT_VERSION = 1


def is_scenes(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and any(folder.glob("*-00000.h5"))


def scene_examples(folder: Path, task: Task) -> Iterator[Example]:
    place = folder / MANIFEST
    try:
        manifest = json.loads(read_text(place))
        if manifest["format_version"] > _FORMAT_VERSION:
            raise InputError(
                f"{place} has format_version {manifest['format_version']}, and this framecast "
                f"reads up to {_FORMAT_VERSION}. Upgrade framecast."
            )
        for shard in manifest["shards"]:
            place = folder / Path(shard["file"]).name
            if (split := place.name.partition("-")[0]) != "ood":
                yield from _shard_examples(place, split, task.columns)
    except (OSError, LookupError, TypeError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{place} is missing or damaged ({error!r}). Run the same `simdata generate` again."
        ) from error


def _shard_examples(path: Path, split: str, columns: list[str]) -> Iterator[Example]:
    with h5py.File(path, "r", locking=False) as file:
        count, is_pixels = len(file["frames"]), file["frames"].dtype == np.uint8
        tracks = (file["boxes"][:], file["static"][:]) if "boxes" in columns else None
    if not is_pixels:
        raise InputError(f"{path} holds float fields, and framecast needs pictures.")
    scenes = _labels(path, count) if {"labels", "question"} & {*columns} else [{}] * count
    for row, scene in enumerate(scenes):
        fields = {"video": ShardClip(path, row), **scene}
        place = f"{path}, clip {row}"
        if tracks is not None:
            boxes, is_static = (track[row] for track in tracks)
            for body in np.flatnonzero(np.isfinite(boxes[0, :, 0]) & ~is_static).tolist():
                yield Example(fields | {"boxes": boxes[:, body]}, f"{place}, body {body}", split)
        elif "question" in columns:
            yield from (Example(fields | asked, place, split) for asked in scene["questions"])
        else:
            yield Example(fields, place, split)


def _labels(shard: Path, count: int) -> list[dict[str, Any]]:
    path = shard.with_suffix(".jsonl")
    if not path.exists():
        raise InputError(
            f"{path} is missing. Make the scenes with `simdata generate balls2d --labels`."
        )
    scenes = [row.record for row in Table(path, [])]
    if len(scenes) != count:
        raise InputError(f"{path} has {len(scenes)} lines for {count} clips. Generate it again.")
    return scenes
