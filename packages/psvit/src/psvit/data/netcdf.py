"""NetCDF and Zarr, through xarray: named variables on a grid with coordinates."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from psvit._common.errors import InputError, first_line, note, require
from psvit.data import actions, dimensions, packing
from psvit.data.clips import Actions, Array, Clip, Variables, reading
from psvit.data.dimensions import Layout
from psvit.data.handles import open_file

SUFFIXES = {".nc", ".nc4", ".cdf", ".netcdf"}
_ZARR_MARKS = (".zgroup", ".zarray", "zarr.json")
BLOCK_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a clip lies in its data set."""

    opened: Callable[[], Any]
    path: Path | None
    layout: Layout
    member: dict[str, int]  # its place along each dimension of clips
    first: int  # its first frame's place in time
    channels: Sequence[tuple[str, dict[str, int]]]  # each one's variable, and its level there
    times: Any  # an xarray of its frames' dates or numbers
    coordinates: tuple[Array, ...]  # of its frames' rows and columns, where those are numbers
    back: tuple[Array, Array] | None = None  # undoes their alignment with a model's

    def kind(self) -> object:
        """The same for clips of one member on one grid, whichever files they are in."""
        grid = tuple(side.astype(np.float32).tobytes() for side in self.coordinates)
        return self.layout, str(self.member), grid

    def seasons(self, start: int, stop: int) -> list[int] | None:
        """A number for each frame's month and quarter of the day, if there are dates."""
        if not dimensions.is_dates(times := self.times[start:stop]):
            return None
        return list((4 * times.dt.month + times.dt.hour // 6).values.tolist())


def is_zarr(path: Path) -> bool:
    return any((path / mark).is_file() for mark in _ZARR_MARKS)


def is_xarray(source: object) -> bool:
    return any(kind.__module__.startswith("xarray.") for kind in type(source).__mro__)


def file_clips(path: Path, axes: str | None) -> list[Clip]:
    with reading(path, RuntimeError, TypeError):
        clips = _clips(functools.partial(_kept_open, path), path, axes)
        if groups := _groups(path):
            note(f"{path}: these groups are not read: {', '.join(groups)}. Open one with xarray.")
    return clips


def _groups(path: Path) -> list[str]:
    if path.is_dir():
        return sorted(require("zarr", "Zarr").open_group(path, mode="r").group_keys())
    if not h5py.is_hdf5(path):
        return []
    with open_file(path) as file:
        return [name for name in file if file.get(name, getclass=True) is h5py.Group]


def xarray_clips(source: Any, axes: str | None) -> list[Clip]:
    data = source if hasattr(source, "data_vars") else source.to_dataset(name=source.name or "data")
    return _clips(functools.partial(_given, data), None, axes)


def _given(data: Any) -> Any:
    return data


def _clips(opened: Callable[[], Any], path: Path | None, axes: str | None) -> list[Clip]:
    data, place = opened(), str(path or "The xarray")
    numbers = {str(name): x for name, x in data.data_vars.items() if x.dtype.kind in "buif"}
    for name in dimensions.bounds_of(data):
        numbers.pop(name, None)
    taken = next((numbers.pop(name) for name in sorted(actions.NAMES & numbers.keys())), None)
    layout = dimensions.layout_of(data, list(numbers.values()), axes, place)
    on_grid = sorted(name for name, x in numbers.items() if {*layout.grid} <= {*x.dims})
    names = [name for name in on_grid if layout.time in numbers[name].dims]
    fixed = [name for name in on_grid if name not in names]
    if unread := [n for n, x in numbers.items() if x.ndim and n not in on_grid]:
        note(
            f"{place}: these variables are not on its grid, and are not read: {', '.join(unread)}."
        )
    channels, constants = _channels(data, names, layout), _channels(data, fixed, layout)
    runs, time_step = dimensions.even_runs(data[layout.time], place)
    variables = Variables(
        names=tuple(channels),
        units=tuple(str(data[name].attrs.get("units", "")) for name, _ in channels.values()),
        constants=tuple(constants),
        periodic=layout.periodic,
        time_step=time_step,
        may_have_gaps=True,
    )
    rows, columns = (data.sizes[name] for name in layout.grid)
    files = (path,) if path and path.is_file() else ()
    facts: dict[str, Any] = {"is_fields": True, "is_linked": not files, "is_slow": True}
    places = itertools.product(*(range(data.sizes[name]) for name in layout.members))
    members = [dict(zip(layout.members, at, strict=True)) for at in places]
    times = {run: _bare(data[layout.time][slice(*run)]) for run in runs}
    places_of, coordinates = list(channels.values()), _coordinates(data, layout)
    owners = {channel: name for channel, (name, _) in (channels | constants).items()}
    limited = {
        name: (tuple(c for c in owners if owners[c] == name), _limits(numbers[name]))
        for name in on_grid
        if packing.has_limits(numbers[name].encoding | numbers[name].attrs)
    }
    clips: list[Clip] = []
    varied = {name for variable in fixed for name in data[variable].dims}
    readers: dict[tuple[int, ...], _Constants] = {}  # clips with the same constants share one
    for member, (first, stop) in itertools.product(members, runs):
        origin = Origin(
            opened, path, layout, member, first, places_of, times[first, stop], coordinates
        )
        few = slice(first, stop, max(1, (stop - first) // 2))
        facts["limited"] = tuple(
            packing.Limited(name, *found, functools.partial(_unmasked, origin, name, few, place))
            for name, found in limited.items()
        )
        if fixed:
            owner = tuple(at for name, at in member.items() if name in varied)
            facts["constants"] = readers.setdefault(owner, _Constants(origin, fixed, place))
        if taken is not None:
            facts["actions"] = _actions(origin, taken, stop - first, place)
        name = f"{place}[{len(clips)}]" if len(members) * len(runs) > 1 else place
        blocks = functools.partial(_blocks, origin, names, len(channels) * rows * columns, place)
        described = name, (len(channels), rows, columns), stop - first, blocks, files, len(clips)
        clips.append(Clip(*described, variables=variables, origin=origin, **facts))
    return clips


def _bare(times: Any) -> Any:
    """Without other coordinates, which would tie it to its open file."""
    return times.reset_coords(drop=True)


def _coordinates(data: Any, layout: Layout) -> tuple[Array, ...]:
    rows, columns = (data[x].values if x in data.coords else np.empty(0) for x in layout.grid)
    sides = rows[:: -1 if layout.is_upside_down else 1], columns
    return tuple(side if side.dtype.kind in "uif" else side[:0] for side in sides)


def _channels(
    data: Any, names: Sequence[str], layout: Layout
) -> dict[str, tuple[str, dict[str, int]]]:
    """By its name: each channel's variable and level. t has t_500 and t_850."""
    channels = {}
    for name in names:
        levels = layout.levels(data[name])
        for at in itertools.product(*(range(data.sizes[level]) for level in levels)):
            level = dict(zip(levels, at, strict=True))
            labels = [_label(data[key].values[index]) for key, index in level.items()]
            channels["_".join([name, *labels])] = name, level
    return channels


def _label(value: Any) -> str:
    return (
        np.format_float_positional(value, trim="-")
        if isinstance(value, np.floating)
        else str(value)
    )


def _blocks(
    origin: Origin, names: Sequence[str], frame_values: int, place: str, start: int, stop: int
) -> Iterator[Array]:
    block = max(1, BLOCK_VALUES // frame_values)
    for first in range(origin.first + start, origin.first + stop, block):
        span = slice(first, min(first + block, origin.first + stop))
        yield np.concatenate([_values(origin, name, span, place) for name in names], axis=1)


@dataclass(frozen=True, eq=False)
class _Constants:
    origin: Origin
    names: Sequence[str]
    place: str

    def __call__(self) -> Array:
        return _constants(self)


# Every training example asks for them.
@functools.lru_cache(maxsize=8)
def _constants(of: _Constants) -> Array:
    return np.concatenate([_values(of.origin, name, slice(0), of.place)[0] for name in of.names])


def _values(origin: Origin, name: str, span: slice, place: str) -> Array:
    """(T, C, H, W), with north at the top. T is 1 for a constant."""
    values = _unmasked(origin, name, span, place)
    values = packing.within(values, *_limits(origin.opened().variables[name]))
    return values[:, :, :: -1 if origin.layout.is_upside_down else 1]


def _limits(variable: Any) -> tuple[float, float]:
    stored = np.dtype(variable.encoding.get("dtype", variable.dtype))
    return packing.limits(variable.encoding | variable.attrs, stored)


def _unmasked(origin: Origin, name: str, span: slice, place: str) -> Array:
    layout = origin.layout
    with reading(place, RuntimeError):
        whole = origin.opened().variables[name]
        part = whole.isel({**origin.member, layout.time: span}, missing_dims="ignore").load()
    values = part.transpose(layout.time, ..., *layout.grid, missing_dims="ignore").values
    return np.asarray(values.reshape(part.sizes.get(layout.time, 1), -1, *values.shape[-2:]))


def _actions(origin: Origin, taken: Any, length: int, place: str) -> Actions:
    if origin.layout.time not in taken.dims:
        raise InputError(f"{place}: {taken.name} needs the dimension {origin.layout.time}.")
    width = math.prod(taken.sizes[name] for name in origin.layout.levels(taken))
    return Actions(
        length, width, functools.partial(_read_actions, origin, taken.name, length, place)
    )


def _read_actions(
    origin: Origin, name: str, length: int, place: str, start: int, stop: int
) -> Array:
    time, span = origin.layout.time, slice(origin.first + start, origin.first + min(stop, length))
    with reading(place, RuntimeError):
        part = (
            origin.opened()
            .variables[name]
            .isel({**origin.member, time: span}, missing_dims="ignore")
        )
        rows = np.asarray(part.load().transpose(time, ...).values, np.float32)
    # A table with a row for each frame often leaves the last one empty.
    return rows[:-1] if stop >= length and np.isnan(rows[-1:]).all() else rows


# macOS lets a process open 256 files, of which HDF5's reader keeps half.
@functools.lru_cache(maxsize=32)
def _open(path: Path, process: int) -> Any:
    xarray = require("xarray", f"Reading {path}")
    options: dict[str, Any] = {"engine": "zarr", "consolidated": False} if path.is_dir() else {}
    options |= {"cache": False, "decode_timedelta": False}
    try:
        # Absolute, so that a name is never taken for a URL.
        with contextlib.suppress(ValueError):
            return xarray.open_dataset(path.absolute(), **options)
        # Times such as "months since 1960" are no dates, and stay numbers.
        return xarray.open_dataset(path.absolute(), decode_times=False, **options)
    except (ImportError, ValueError, KeyError) as error:
        kind = "a Zarr store with named dimensions" if path.is_dir() else "NetCDF"
        raise InputError(
            f"{path} cannot be read as {kind} ({first_line(error).partition('. ')[0]}). If it is "
            "one, install psvit's `fields` extra, which brings h5netcdf, zarr and cftime."
        ) from error


def _kept_open(path: Path) -> Any:
    """Open files are kept, but never cross a fork."""
    return _open(path, os.getpid())


def close_files() -> None:
    _open.cache_clear()
