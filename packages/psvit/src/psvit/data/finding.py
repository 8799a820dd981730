"""From a path to clips: which files are data, of what kind, and in which split."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from psvit._common.errors import InputError, note
from psvit._common.files import is_clutter
from psvit.data import bair, bouncing, handles, hdf5, images, shards, videos
from psvit.data.arrays import is_table, npy_clips
from psvit.data.clips import UNSPLIT, Clip, Data, split_within

_CLEVRER_NAME = re.compile(r"video_\d{5}\.mp4")
_CLIP_SUFFIXES = videos.SUFFIXES | hdf5.SUFFIXES | bair.SUFFIXES | {".npy"}
_FEW_PICTURES = 12
_KINDS = "videos, GIFs, folders of frames, .npy, HDF5, TFRecords, MNIST's idx or a simdata set"


def find_clips(path: Path, *, fps: float | None = None, axes: str | None = None) -> Data:
    if fps is not None and not 0 < fps <= 1000:
        raise InputError(f"fps must be above 0 and at most 1000, not {fps}.")
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    handles.close_files()
    if path.is_file() and bouncing.is_idx(path):
        return bouncing.moving_mnist(path)
    if shards.is_set(folder := path.parent if path.name == shards.MANIFEST else path):
        return shards.simdata_set(folder)
    groups = list(_groups(path)) if path.is_dir() else [[path]]
    opened = {
        g[0]: videos.open_video(g[0]) for g in groups if g[0].suffix.lower() in videos.SUFFIXES
    }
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


def _groups(folder: Path) -> Iterator[list[Path]]:
    """The files of each source: a file of clips alone, or a folder's frames together."""
    ignored: list[Path] = []
    visited, found = set(), []
    for place, folders, names in os.walk(folder, followlinks=True, onerror=_unreadable):
        if (real := os.path.realpath(place)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        paths = sorted((Path(place, n) for n in names if not is_clutter(n)), key=images.natural)
        whole = [[path] for path in paths if path.suffix.lower() in _CLIP_SUFFIXES]
        frames = images.frames_among(paths)
        # Beside videos, a stray picture is a thumbnail; beside frames, a stray array is labels.
        least = _FEW_PICTURES if any(g[0].suffix.lower() in videos.SUFFIXES for g in whole) else 1
        if frames and images.page_count(frames[0]) > 1:
            kept = whole + [[stack] for stack in frames]
        else:
            kept = _sequences(frames) if len(frames) > max(len(whole), least) else whole
        kept = [group for group in kept if not is_table(group[0])]
        used = set(itertools.chain(*kept))
        ignored += [path for path in paths if path not in used]
        found += kept
    if ignored:
        note(f"Files that are not clips or frames are ignored ({len(ignored):,}): {ignored[0]}")
    yield from sorted(found, key=lambda group: images.natural(group[0]))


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
        return [images.frame_folder(group)]
    if suffix in hdf5.SUFFIXES:
        return hdf5.hdf5_clips(group[0], axes)
    if suffix in bair.SUFFIXES:
        return bair.tfrecord_clips(group[0])
    if suffix == ".npy":
        return npy_clips(group[0], axes)
    raise InputError(f"{group[0]} is of no kind that psvit reads: {_KINDS}.")
