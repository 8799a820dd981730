"""From what the user gives as data to clips: a path, an array, a `Dataset` or an iterable."""

import functools
import hashlib
import itertools
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from psvit._common.errors import InputError, note
from psvit._common.files import is_clutter
from psvit._common.progress import with_progress
from psvit.data import datasets, hdf5, images, videos
from psvit.data.arrays import in_usual_order, is_table, npy_clips
from psvit.data.clips import FIRST_TIMING_EXAMPLE, UNSPLIT, Array, Clip, Data, split_within

Source = Any
_STREAM_HELD_OUT = 32
_CLEVRER_NAME = re.compile(r"video_\d{5}\.mp4")
_CLIP_SUFFIXES = videos.SUFFIXES | hdf5.SUFFIXES | datasets.TFRECORD_SUFFIXES | {".npy"}
_FEW_PICTURES = 12
_KINDS = "videos, GIFs, folders of frames, .npy, HDF5, TFRecords, MNIST's idx or a simdata set"


def open_source(source: Source, *, fps: float | None = None, axes: str | None = None) -> Data:
    if isinstance(source, Data):
        return replace(source)
    if isinstance(source, str | Path):
        return find_clips(Path(os.path.expanduser(source)), fps=fps, axes=axes)
    if axes is not None:
        source = in_usual_order(np.asarray(source), axes)
    if hasattr(source, "__len__") and not isinstance(source, IterableDataset):
        return Data({UNSPLIT: _dataset_clips(source, "data set")})
    if not isinstance(source, Iterable):
        raise InputError(f"Data must be a path, or hold clips, and not {type(source).__name__}.")
    return _Stream(source).data()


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
    hdf5.close_files()
    if path.is_file() and "idx3" in path.name.lower():
        return datasets.moving_mnist(path)
    if hdf5.is_simdata_set(folder := path.parent if path.name == hdf5.MANIFEST else path):
        return hdf5.simdata_set(folder)
    groups = _groups(path) if path.is_dir() else [[path]]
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
    return sorted(found, key=lambda group: images.natural(group[0]))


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
    if suffix in datasets.TFRECORD_SUFFIXES:
        return datasets.bair_clips(group[0])
    if suffix == ".npy":
        return npy_clips(group[0], axes)
    raise InputError(f"{group[0]} is of no kind that psvit reads: {_KINDS}.")


def _frames_of(item: Any, label: str) -> Array:
    """The clip in an item of the user's: itself, its `frames`, or the first of a pair."""
    if isinstance(item, Mapping):
        item = item.get("frames")
    is_pair = isinstance(item, tuple | list) and item and np.ndim(item[0]) == 4
    item = item[0] if is_pair else getattr(item, "frames", item)
    frames = item.detach().cpu().numpy() if isinstance(item, Tensor) else np.asarray(item)
    if frames.ndim == 4 and frames.shape[3] in (1, 3) and frames.shape[1] > 4:
        frames = frames.transpose(0, 3, 1, 2)
    is_pixels = frames.dtype == np.uint8 and frames.shape[1:2] in ((1,), (3,))
    if frames.ndim != 4 or not frames.size or not (is_pixels or frames.dtype.kind == "f"):
        raise InputError(
            f"{label} must be (T, C, H, W) of floats, or of grey or RGB uint8, or hold that as "
            f"`frames`; got {frames.dtype} of shape {frames.shape}."
        )
    return frames if frames.dtype == np.uint8 else frames.astype(np.float32)


def _item_blocks(items: Any, index: int, label: str, start: int, stop: int) -> list[Array]:
    return [_frames_of(items[index], label)[start:stop]]


def _dataset_clips(items: Any, label: str) -> list[Clip]:
    """Each item is read once here, for its length, its hash and whether it holds pixels."""
    if not len(items):
        raise InputError(f"The {label} is empty.")
    clips, is_fields = [], False
    for index in with_progress("Reading", range(len(items))):
        item, name = items[index], f"Item {index} of the {label}"
        frames = _frames_of(item, name)
        length, channels, height, width = frames.shape
        is_pixels = frames.dtype == np.uint8 or 0 <= frames.min() <= frames.max() <= 1
        is_fields |= not (is_pixels and channels in (1, 3))
        blocks = functools.partial(_item_blocks, items, index, name)
        digest, shape = hashlib.sha256(frames.tobytes()).hexdigest(), (channels, height, width)
        own = _parameters_of(item)
        clips.append(Clip(name, shape, length, blocks, digest=digest[:16], parameters=own))
    return [replace(clip, is_fields=is_fields) for clip in clips]


def _parameters_of(item: Any) -> dict[str, float]:
    """The single numbers among an item's `parameters`."""
    given = item.get("parameters") if isinstance(item, Mapping) else None
    values = given.items() if isinstance(given, Mapping) else ()
    scalars = {name: x.item() if getattr(x, "ndim", None) == 0 else x for name, x in values}
    return {str(name): float(x) for name, x in scalars.items() if isinstance(x, numbers.Real)}


class _Stream:
    """An iterable read in order. Its first items validate, and a resume reads it from the start."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._iterator = items, iter(items)
        self._first = list(itertools.islice(self._iterator, _STREAM_HELD_OUT))
        self._item, self._read = None, 0

    def data(self) -> Data:
        clips = _dataset_clips(self._first, "stream")
        return Data({"train": clips, "val": clips}, self._example, is_sequential=True)

    def _example(self, number: int, length: int) -> Array:
        wanted = number % 2**40
        is_real = wanted < FIRST_TIMING_EXAMPLE
        while is_real and self._read <= wanted:
            self._item, self._read = self._next(), self._read + 1
        item = self._item if is_real else self._first[wanted % len(self._first)]
        frames = _frames_of(item, f"Item {wanted} of the stream")
        if len(frames) < length:
            raise InputError(f"Item {wanted} of the stream has {len(frames)} of {length} frames.")
        start = int(np.random.default_rng(number).integers(len(frames) - length + 1))
        return frames[start : start + length]

    def _next(self) -> Any:
        for _ in range(2):
            if (item := next(self._iterator, None)) is not None:
                return item
            self._iterator = itertools.islice(self._items, _STREAM_HELD_OUT, None)
        raise InputError(
            f"The stream ran out after {self._read + len(self._first):,} clips. Give an endless "
            f"one, or one of over {_STREAM_HELD_OUT} that can be read again."
        )
