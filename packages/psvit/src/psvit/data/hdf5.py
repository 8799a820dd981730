"""HDF5: The Well, PDEBench, and any file with arrays of clips or of named fields."""

import functools
import itertools
import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from psvit._common.errors import InputError, note
from psvit.data import actions, dimensions, netcdf, packing, shards
from psvit.data.arrays import MOST_CHANNELS, array_clips
from psvit.data.clips import (
    FRAME_WORDS,
    UNSPLIT,
    Clip,
    Variables,
    reading,
    split_within,
    without_split,
)
from psvit.data.handles import kept_open, open_file
from psvit.data.hdf5_arrays import WELL_GROUPS, Constant, Fields, Stored, read_constants

SUFFIXES = {".h5", ".hdf5", ".hdf"}
# A number after one of these counts clips. After another name it may be a level, as in t500.
_CLIP_WORDS = FRAME_WORDS | {"", "case", "demo", "episode", "member", "run", "sample", "seq"}
_CLIP_WORDS |= {"sequence", "sim", "simulation", "traj", "trajectory", "trial"}
_TIMES = ("t", "time", "times", "t-coordinate")


def hdf5_clips(path: Path, axes: str | None) -> list[Clip]:
    with reading(path, RuntimeError), open_file(path) as file:
        if all(name in file for name in shards.SHARD_KEYS):
            return shards.shard_clips(path, file)
        items: list[Any] = []
        file.visititems(lambda _, x: items.append(x) if isinstance(x, h5py.Dataset) else None)
        arrays = {x.name[1:]: _described(x) for x in items if x.dtype.kind in "buif"}
        is_linked = any(item.is_virtual or item.external for item in items)
        is_netcdf = "_NCProperties" in file.attrs and not any("/" in name for name in arrays)
        spatial, periodic = file.attrs.get("n_spatial_dims", 2), _periodic(file)
    if is_netcdf:
        return netcdf.file_clips(path, axes)
    moving = [x for x in arrays.values() if not x.is_constant and x.leaf not in actions.NAMES]
    large = [x for x in moving if len(x.shape) >= 4] or [x for x in moving if len(x.shape) == 3]
    if spatial != 2 or any(x.leaf == "z-coordinate" for x in moving):
        raise InputError(f"{path} does not hold fields in two dimensions, which psvit needs.")
    if not large:
        raise InputError(f"{path} holds no array of frames: none has three axes or more.")
    if not axes:
        _check_coordinates(path, arrays.values(), large[0])
    groups: dict[str, list[Stored]] = defaultdict(list)
    for array in arrays.values():
        groups[array.group].append(array)
    clips: list[Clip] = []
    used: set[str] = set()
    for members in _clip_arrays(path, [x for x in moving if len(x.shape) >= 3], large):
        taken = _actions_for(members[0], groups)
        found, read = _clips_of(path, members, groups[members[0].group], taken, axes)
        used.update(array.name for array in (*read, *([taken] if taken else ())))
        step = _time_step(path, members[0], arrays, found[0])
        for clip in found:
            variables = replace(clip.variables, periodic=periodic, time_step=step)
            clips.append(replace(clip, row=len(clips), variables=variables, is_linked=is_linked))
    unread = [x for x in arrays.values() if x.name not in used and _matters(x)]
    if names := sorted(array.name for array in unread):
        more = f" and {len(names) - 10:,} more" * (len(names) > 10)
        note(f"{path}: these arrays are not read: {', '.join(names[:10])}{more}.")
    return clips


def _described(item: h5py.Dataset) -> Stored:
    attributes = {name: item.attrs[name] for name in item.attrs if not name.endswith("_LIST")}
    return Stored(item.name[1:], item.shape or (), item.dtype, attributes)


def _matters(array: Stored) -> bool:
    """Not a coordinate, of which nobody needs to hear."""
    is_well = array.name.startswith(("scalars/", *WELL_GROUPS))
    is_grid = array.name.startswith(("dimensions/", "boundary_conditions/"))
    return is_well or array.leaf in actions.NAMES or (len(array.shape) > 1 and not is_grid)


def _periodic(file: h5py.File) -> str:
    """From The Well's boundary conditions. Its first dimension runs down a column."""
    names = map(_text, np.ravel(file.get("dimensions", file).attrs.get("spatial_dims", [])))
    wrapped: set[str] = set()
    for border in file.get("boundary_conditions", {}).values():
        if _text(border.attrs.get("bc_type", "")).lower() == "periodic":
            wrapped.update(map(_text, np.ravel(border.attrs.get("associated_dims", []))))
    ours = (axis for axis, name in zip("yx", names, strict=False) if name in wrapped)
    return "".join(sorted(ours)) or "none"


def _time_step(
    path: Path, frames: Stored, arrays: Mapping[str, Stored], clip: Clip
) -> float | None:
    """From the times beside the frames, or where PDEBench and The Well keep them."""
    groups = frames.group, posixpath.join(frames.group, "grid"), "dimensions", ""
    for group, leaf in itertools.product(groups, _TIMES) if clip.is_fields else ():
        times = arrays.get(posixpath.join(group, leaf))
        if times and times.shape in ((clip.length,), (clip.length + 1,)):
            steps = np.diff(times.read(path, ()).astype(float))
            return dimensions.time_step(steps, _text(times.attributes.get("units", "")))
    return None


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _check_coordinates(path: Path, arrays: Iterable[Stored], frames: Stored) -> None:
    """PDEBench's problems on a line, and its steady ones, have the shapes of clips."""
    lengths = {x.leaf: x.shape[0] for x in arrays if len(x.shape) == 1}
    x, y, t = (lengths.get(f"{axis}-coordinate", lengths.get(axis)) for axis in "xyt")
    shape = frames.shape[: -1 if frames.shape[-1] <= MOST_CHANNELS else None]
    remedy = "psvit needs fields in two dimensions that change in time. If these are, give --axes."
    if not y and x == shape[-1] and len(shape) <= 3:
        raise InputError(f"{path} is 1-D: it has an x coordinate, and no y. {remedy}")
    if "x-coordinate" in lengths and not t and (len(shape) == 3 or shape[1] == 1):
        raise InputError(f"{path} has no time: it has x and y coordinates, and no t. {remedy}")


def _clip_arrays(
    path: Path, candidates: Sequence[Stored], large: Sequence[Stored]
) -> list[list[Stored]]:
    """The arrays of each clip, or set of clips: pixels alone, or fields in order of name."""
    if pixels := [array for array in large if array.is_pixels]:
        return [[array] for array in sorted(pixels, key=lambda array: array.name)]
    is_one_group = len({array.leaf for array in large}) == len(large)
    together: dict[object, list[Stored]] = defaultdict(list)
    # Beside a vector of (T, X, Y, 2), a scalar has three axes.
    leads = {x.shape[:3] for x in large if x.shape[-1] <= MOST_CHANNELS and len(x.shape) == 4}
    for array in sorted(candidates, key=lambda array: array.name):
        if array in large or array.shape in leads:
            split = split_within(array.name)
            together["" if is_one_group else array.group, split].append(array)
    found = []
    for arrays in together.values():
        found += [[array] for array in arrays] if _are_clips(path, arrays) else [arrays]
    return found


def _are_clips(path: Path, arrays: Sequence[Stored]) -> bool:
    """Whether names such as u0, u1, u2 count clips. t500 and t850 are the fields of one."""
    (stem, *others) = {array.leaf.rstrip("0123456789") for array in arrays}
    if others or len(arrays) == 1:
        return not others
    if without_split(stem.lower()).strip("_- ") in _CLIP_WORDS:
        return True
    numbers = sorted(int(array.leaf[len(stem) :] or 0) for array in arrays)
    is_count = numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    are_clips = is_count or len({array.shape for array in arrays}) > 1
    kind = "separate clips" if are_clips else "the fields of one clip"
    note(f"{path}: {arrays[0].leaf} to {arrays[-1].leaf} are read as {kind}.")
    return are_clips


def _actions_for(array: Stored, groups: Mapping[str, Sequence[Stored]]) -> Stored | None:
    """Beside the frames or in a group above them, as `actions`, or `train_actions` for `train`."""
    group, names = array.group, {f"{array.leaf}_actions", f"{split_within(array.leaf)}_actions"}
    while True:
        for wanted in (names, actions.NAMES):
            if found := [x for x in groups.get(group, ()) if x.leaf in wanted]:
                return found[0]
        if not group:
            return None
        group = posixpath.dirname(group)


def _clips_of(
    path: Path,
    members: Sequence[Stored],
    neighbours: Sequence[Stored],
    taken: Stored | None,
    axes: str | None,
) -> tuple[list[Clip], list[Stored]]:
    """With the arrays that they read."""
    first, lead = members[0], None
    opened: Any = functools.partial(kept_open, path, first.name)
    if len(members) > 1 or first.name.startswith(WELL_GROUPS):
        lead = _leading_shape(path, members, axes)
        members = [array for array in members if array.shape[: len(lead)] == lead]
        axes = (axes or "NTHW"[-len(lead) :]).upper().removesuffix("C") + "C"
    if lead or packing.is_packed(first.attributes):
        opened = Fields(path, tuple(members), lead)
    given = None
    if taken:
        given = functools.partial(kept_open, path, taken.name), f"{path}:{taken.name}"
    clips = array_clips(opened, path, axes, floats_are_fields=True, actions=given)
    label = "" if lead and not first.group and split_within(first.name) == UNSPLIT else first.name
    clips = [replace(x, name=f"{x.name}:{label}" if label else x.name, array=label) for x in clips]
    if not clips[0].is_fields:
        return clips, list(members)
    count, (channels, *grid) = len(clips), clips[0].shape
    others = (x for x in neighbours if x not in members and x is not taken)
    constants = [x for array in others if (x := Constant.of(array, count, tuple(grid)))]
    counts = [math.prod(array.shape[len(lead) :]) if lead else channels for array in members]
    parts = list(zip(members, counts, strict=True))
    is_named = (
        len(members) > 1 or without_split(first.leaf).rstrip("0123456789_") not in _CLIP_WORDS
    )
    is_named = is_named and (bool(lead) or not _has_namesakes(first, neighbours))
    variables = Variables(
        names=_names(parts) if is_named else (),
        units=tuple(_text(x.attributes.get("units", "")) for x, n in parts for _ in range(n)),
        constants=_names((constant.array, constant.count) for constant in constants),
        may_have_gaps=any(packing.is_packed(array.attributes) for array in members),
    )
    limited = tuple(
        array.limited(path, _names([(array, n)]) if is_named or array not in members else ())
        for array, n in (*parts, *((constant.array, constant.count) for constant in constants))
        if packing.has_limits(array.attributes)
    )
    for row, clip in enumerate(clips):
        read = functools.partial(read_constants, path, constants, row) if constants else None
        clips[row] = replace(clip, variables=variables, constants=read, limited=limited)
    return clips, [*members, *(constant.array for constant in constants)]


def _has_namesakes(array: Stored, neighbours: Sequence[Stored]) -> bool:
    """u0 beside u1 is a clip's number, and no name for its field."""
    stem = array.leaf.rstrip("0123456789")
    return any(x is not array and x.leaf.rstrip("0123456789") == stem for x in neighbours)


def _leading_shape(path: Path, members: Sequence[Stored], axes: str | None) -> tuple[int, ...]:
    """What a clip's fields share: (N, T, X, Y) or (T, X, Y). Later axes are their components."""
    if axes:
        count = len(axes.upper().removesuffix("C"))
    else:
        count = 4 if any(max(x.shape[3:4], default=0) > MOST_CHANNELS for x in members) else 3
    leads = Counter(x.shape[:count] for x in members if len(x.shape) >= count)
    lead = max(leads, key=lambda shape: (min(shape[-2:]) > MOST_CHANNELS, leads[shape]), default=())
    if not lead or (not axes and min(lead[-2:]) <= MOST_CHANNELS):
        raise InputError(
            f"{path} holds several arrays, and they are not (clips, frames, x, y) or (frames, x, "
            "y). Give their axes with --axes."
        )
    return lead


def _names(parts: Iterable[tuple[Stored, int]]) -> tuple[str, ...]:
    """A vector's components are velocity_0 and velocity_1."""
    named = ((without_split(array.leaf), count) for array, count in parts)
    return tuple(f"{x}_{i}" if count > 1 else x for x, count in named for i in range(count))
