"""From what the user gives as data to clips: a path, an array, a `Dataset` or an iterable."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from psvit._common.errors import InputError, note
from psvit._common.files import is_clutter
from psvit.data import (
    actions,
    datasets,
    handles,
    hdf5,
    images,
    items,
    merging,
    netcdf,
    series,
    shards,
    videos,
)
from psvit.data.arrays import in_usual_order, is_table, npy_clips, opener
from psvit.data.clips import UNSPLIT, Clip, Data, split_within

Source = Any
_CLEVRER_NAME = re.compile(r"video_\d{5}\.mp4")
_CLIP_SUFFIXES = videos.SUFFIXES | hdf5.SUFFIXES | datasets.TFRECORD_SUFFIXES | {".npy"}
_CLIP_SUFFIXES |= netcdf.SUFFIXES
_FEW_PICTURES = 12
_KINDS = (
    "videos, GIFs, folders of frames, TIFF, .npy, HDF5, NetCDF, Zarr, TFRecords, MNIST's idx or a "
    "simdata set"
)


def open_source(source: Source, *, fps: float | None = None, axes: str | None = None) -> Data:
    if isinstance(source, Data):
        return replace(source)
    if isinstance(source, str | Path):
        return find_clips(Path(os.path.expanduser(source)), fps=fps, axes=axes)
    if netcdf.is_xarray(source):
        return Data({UNSPLIT: netcdf.xarray_clips(source, axes)})
    if axes is not None:
        source = in_usual_order(items.as_array(source), axes)
    if hasattr(source, "__len__") and not isinstance(source, IterableDataset):
        return Data({UNSPLIT: items.dataset_clips(source, "data set")})
    if not isinstance(source, Iterable):
        raise InputError(f"Data must be a path, or hold clips, and not {type(source).__name__}.")
    return items.Stream(source).data()


def source_name(source: Source) -> str:
    """Without its folders, which would go wherever a report or an export goes."""
    if isinstance(source, str | Path):
        return Path(source).absolute().name
    return source.name if isinstance(source, Data) else type(source).__name__


def find_clips(path: Path, *, fps: float | None = None, axes: str | None = None) -> Data:
    if fps is not None and not 0 < fps <= 1000:
        raise InputError(f"fps must be above 0 and at most 1000, not {fps}.")
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    handles.close_files()
    netcdf.close_files()
    actions.forget_folders()
    if path.is_file() and "idx3" in path.name.lower():
        return datasets.moving_mnist(path)
    if shards.is_simdata_set(folder := path.parent if path.name == shards.MANIFEST else path):
        return shards.simdata_set(folder)
    groups = _groups(path) if path.is_dir() and not netcdf.is_zarr(path) else [[path]]
    paths = [group[0] for group in groups if group[0].suffix.lower() in videos.SUFFIXES]
    opened = {file: videos.open_video(file) for file in paths}
    rates = Counter(video.fps for video in opened.values())
    if fps is None and rates:
        fps = rates.most_common(1)[0][0]
        if max(rates) > 1.01 * min(rates):
            note(f"Frame rates run from {min(rates):g} to {max(rates):g}; all are read at {fps:g}.")
    data = Data(is_square=bool(opened) and all(_CLEVRER_NAME.fullmatch(p.name) for p in opened))
    for group in groups:
        clips = [opened[group[0]].clip(fps)] if fps and group[0] in opened else _clips(group, axes)
        names = group[0].relative_to(path).parts
        for clip in clips:
            data.splits.setdefault(split_within(*names, clip.array), []).append(clip)
    data.splits = {
        name: merging.merged_variables(series.joined_in_time(clips))
        for name, clips in data.splits.items()
    }
    if not data.clips():
        raise InputError(f"{path} holds no clips. psvit reads {_KINDS}.")
    if len(data.splits) == 1 or data.splits.keys() == {"train", UNSPLIT}:
        data.splits = {UNSPLIT: data.clips()}
    elif (rest := data.splits.pop(UNSPLIT, None)) and "train" in data.splits:
        note(f"{len(rest):,} clips outside the split folders are left out: {rest[0].name}")
    elif rest:
        note(f"{len(data.clips()):,} clips are held out by name, and {len(rest):,} others train.")
        data.splits["train"] = rest
    return data


def _groups(folder: Path) -> list[list[Path]]:
    """The files of each source: a file of clips alone, or a folder's frames together."""
    ignored: list[Path] = []
    found: list[list[Path]] = []
    visited = set()
    for place, folders, names in os.walk(folder, followlinks=True, onerror=_unreadable):
        if (real := os.path.realpath(place)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        stores = [name for name in folders if netcdf.is_zarr(Path(place, name))]
        folders[:] = [name for name in folders if name not in stores]
        found += [[Path(place, name)] for name in stores]
        paths = sorted((Path(place, n) for n in names if not is_clutter(n)), key=images.natural)
        whole = [[path] for path in paths if path.suffix.lower() in _CLIP_SUFFIXES]
        whole = [group for group in whole if not actions.is_actions_file(group[0])]
        frames = images.frames_among(paths)
        # Beside videos, a stray picture is a thumbnail; beside frames, a stray array is labels.
        least = _FEW_PICTURES if any(g[0].suffix.lower() in videos.SUFFIXES for g in whole) else 1
        if frames and images.page_count(frames[0]) > 1:
            kept = whole + [[stack] for stack in frames]
        else:
            kept = _sequences(frames) if len(frames) > max(len(whole), least) else whole
        kept = [group for group in kept if not is_table(group[0])]
        used = set(itertools.chain(*kept))
        used.update(filter(None, map(_actions_of, kept)))
        ignored += [path for path in paths if path not in used]
        found += kept
    if unread := list(filter(actions.is_actions_file, ignored)):
        note(
            f"Files of actions that belong to no array or folder of frames are not read "
            f"({len(unread):,}): {unread[0]}. Those of NAME.npy go in NAME_actions.npy."
        )
    if ignored := [path for path in ignored if not actions.is_actions_file(path)]:
        note(f"Files that are not clips or frames are ignored ({len(ignored):,}): {ignored[0]}")
    return sorted(found, key=lambda group: images.natural(group[0]))


def _actions_of(group: Sequence[Path]) -> Path | None:
    if len(group) > 1:
        return path if (path := group[0].with_name("actions.npy")).exists() else None
    return actions.file_beside(group[0]) if group[0].suffix.lower() == ".npy" else None


def _sequences(frames: list[Path]) -> list[list[Path]]:
    """One clip, unless the numbering starts again, as in a_0.png ... a_9.png, b_0.png ..."""
    by_prefix: dict[str, list[Path]] = {}
    for path in frames:
        by_prefix.setdefault(path.stem.rstrip("0123456789"), []).append(path)
    firsts = {paths[0].stem[len(prefix) :] for prefix, paths in by_prefix.items()}
    restarts = len(firsts) == 1 and all(len(paths) > 1 for paths in by_prefix.values())
    return list(by_prefix.values()) if restarts else [frames]


def _unreadable(error: OSError) -> None:
    raise InputError(f"{error.filename}: cannot read it ({error.strerror}).")


def _clips(group: Sequence[Path], axes: str | None) -> list[Clip]:
    suffix = group[0].suffix.lower()
    if suffix in images.SUFFIXES:
        clips, beside = [images.frame_folder(group)], _actions_of(group)
        return actions.with_actions(clips, opener(beside), beside) if beside else clips
    if suffix in netcdf.SUFFIXES or group[0].is_dir():
        return netcdf.file_clips(group[0], axes)
    if suffix in hdf5.SUFFIXES:
        return hdf5.hdf5_clips(group[0], axes)
    if suffix in datasets.TFRECORD_SUFFIXES:
        return datasets.bair_clips(group[0])
    if suffix == ".npy":
        return npy_clips(group[0], axes)
    raise InputError(f"{group[0]} is of no kind that psvit reads: {_KINDS}.")
