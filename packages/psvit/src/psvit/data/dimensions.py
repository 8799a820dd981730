"""What each dimension of an xarray is: time, the grid, levels, or the members of an ensemble."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psvit._common.errors import InputError, note
from psvit.data.arrays import checked_axes
from psvit.data.clips import Array

# By the letters of --axes. CF's attributes say the same, where a file has them.
_NAMES = {
    "T": {"t", "time", "times", "valid_time", "step", "frame", "date", "month", "day", "year"},
    "H": {"y", "lat", "latitude", "rlat", "northing", "south_north"},
    "W": {"x", "lon", "longitude", "rlon", "easting", "west_east"},
    "N": {"number", "member", "ensemble", "realization", "sample", "run", "trajectory", "clip"},
    "C": {"z", "level", "lev", "plev", "pressure_level", "depth", "channel", "component", "band"},
}
_CF_AXES = {"T": "T", "Y": "H", "X": "W", "Z": "C"}
_GAP = 1.5  # a time step this many times the usual one parts two clips
_CORNERS = {"bnds", "bounds", "nbnd", "nbnds", "nv", "vertices"}  # dimensions of a cell's bounds
_SECONDS = {"ns": 1e-9, "nanosecond": 1e-9, "us": 1e-6, "microsecond": 1e-6, "ms": 1e-3}
_SECONDS |= {"millisecond": 1e-3, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_SECONDS |= {"d": 86400, "day": 86400, "week": 604800, "month": 2629746, "year": 31556952}


@dataclass(frozen=True)
class Layout:
    time: str
    grid: tuple[str, str]  # down a column, and along a row
    members: tuple[str, ...]  # a clip for each place along these
    periodic: str
    has_longitudes: bool
    is_upside_down: bool  # its latitudes rise. Files do either, and a model must see one way

    def levels(self, variable: Any) -> list[str]:
        """The dimensions that make a channel of each of their places."""
        return [
            name for name in variable.dims if name not in (self.time, *self.grid, *self.members)
        ]


def bounds_of(data: Any) -> set[str]:
    """The variables that give the edges of cells. `xarray.concat` gives even these a time."""
    variables = data.variables.items()
    described = [x.encoding | x.attrs for _, x in variables]
    found = {str(facts.get(key)) for facts in described for key in ("bounds", "climatology")}
    found |= {str(name) for name, x in variables if _CORNERS & {*x.dims}}
    return found | {str(name) for name, _ in variables if str(name).endswith(("_bnds", "_bounds"))}


def layout_of(data: Any, variables: Sequence[Any], axes: str | None, place: str) -> Layout:
    shapes = Counter(x.dims for x in variables if x.ndim >= 3)
    if not shapes:
        found = ", ".join(f"{x.name}({', '.join(x.dims)})" for x in variables) or "nothing"
        raise InputError(
            f"{place} has no variable with time and two dimensions in space, which psvit needs. "
            f"Outside any groups it holds {found}."
        )
    known = {dims: {_role(data[name]) for name in dims} & {*"THW"} for dims in shapes}
    names = max(shapes, key=lambda dims: (len(known[dims]), len(dims), shapes[dims]))
    if axes:
        shape = tuple(data.sizes[name] for name in names)
        roles = dict(zip(names, checked_axes(axes, shape, place), strict=True))
    else:
        roles = _roles(data, names, place)
    time, rows, columns = (next(n for n in names if roles[n] == role) for role in "THW")
    members = tuple(name for name in names if roles[name] == "N")
    latitudes = data[rows].values
    is_upside_down = _is_degrees(data[rows], "lat", "north") and latitudes[0] < latitudes[-1]
    periodic = "x" if _goes_round(data[columns]) else "none"
    has_longitudes = _is_degrees(data[columns], "lon", "east")
    return Layout(time, (rows, columns), members, periodic, has_longitudes, bool(is_upside_down))


def _roles(data: Any, names: Sequence[str], place: str) -> dict[str, str]:
    roles = {name: _role(data[name]) for name in names}
    times = [name for name in names if roles[name] == "T"]
    if not times:
        raise InputError(
            f"{place} has no time among its dimensions, {', '.join(names)}. If one is time, name "
            "them in that order with --axes, such as THW."
        )
    # A set of forecasts has the time that each began, and then its steps.
    time = next((name for name in reversed(times) if data.sizes[name] > 1), times[-1])
    roles |= {name: "N" for name in times if name != time}
    for role in "WH":
        if role not in roles.values() and (free := [name for name in names if not roles[name]]):
            roles[free[-1]] = role
    if any(list(roles.values()).count(role) != 1 for role in "HW"):
        raise InputError(
            f"{place} has the dimensions {', '.join(names)}, and psvit needs a grid in two. If two "
            "of them are one, name them all in that order with --axes, such as THW."
        )
    for name in (name for name in names if not roles[name]):
        roles[name] = "N" if names.index(name) < names.index(time) else "C"
        kind = "clip" if roles[name] == "N" else "channel"
        if data.sizes[name] > 1:
            note(f"{place}: each place along {name} is read as a {kind}. See --axes.")
    return roles


def _role(coordinate: Any) -> str:
    attributes, name = coordinate.attrs, str(coordinate.name).lower()
    if is_dates(coordinate):
        return "T"
    declared = _CF_AXES.get(str(attributes.get("axis")), "C" * ("positive" in attributes))
    for role, word, direction in (("H", "lat", "north"), ("W", "lon", "east")):
        declared = declared or role * _is_degrees(coordinate, word, direction)
    return declared or next((role for role, known in _NAMES.items() if name in known), "")


def _is_degrees(coordinate: Any, word: str, direction: str) -> bool:
    is_named = str(coordinate.name).lower() in (word, f"{word}itude", f"{word}gitude")
    return is_named or str(coordinate.attrs.get("units", "")).endswith(f"_{direction}")


def _goes_round(longitudes: Any) -> bool:
    if not _is_degrees(longitudes, "lon", "east") or len(longitudes) < 2:
        return False
    gaps = np.abs((np.diff(longitudes.values, append=longitudes.values[0]) + 180) % 360 - 180)
    return bool(np.allclose(gaps, 360 / len(gaps), rtol=0.01))


def is_dates(coordinate: Any) -> bool:
    """NumPy's, or those of a climate model's calendar."""
    kind = coordinate.dtype.kind
    return bool(kind == "M" or (kind == "O" and hasattr(coordinate.values.flat[0], "calendar")))


def even_runs(times: Any, place: str) -> tuple[list[tuple[int, int]], float | None]:
    """The stretches between gaps in time, and the usual step if there is a coordinate."""
    if not len(times):
        raise InputError(f"{place} has no frames: its {times.name} is empty.")
    has_clock = is_dates(times) or times.dtype.kind == "m"
    if len(times) == 1 or not (
        has_clock or (times.dtype.kind in "uif" and times.name in times.coords)
    ):
        return [(0, len(times))], None
    steps: Array = np.diff(times.values if has_clock else times.values.astype(float))
    steps = steps.astype("m8[us]") / np.timedelta64(1, "s") if has_clock else steps
    if not (steps > 0).all():
        at = int(np.argmin(steps > 0))
        raise InputError(
            f"{place}: {times.name} goes from {times.values[at]} to {times.values[at + 1]}, and "
            "must rise. Sort it, and take out what is repeated."
        )
    usual = float(np.quantile(steps, 0.5, method="lower"))
    ends = [
        0,
        *(np.flatnonzero((steps > _GAP * usual) | (steps < usual / _GAP)) + 1).tolist(),
        len(times),
    ]
    if len(ends) > 2:
        note(
            f"{place}: the step in {times.name} changes, first at {times.values[ends[1]]}. It is "
            f"read as {len(ends) - 1:,} clips, each with even steps."
        )
    units = "" if has_clock else str(times.attrs.get("units", ""))
    return list(itertools.pairwise(ends)), time_step(steps, units)


def time_step(steps: Array, units: str) -> float | None:
    """The mean of the steps that are no gaps. In seconds, if `units` is such as "hours since"."""
    if not (len(steps) and (usual := np.quantile(steps, 0.5, method="lower")) > 0):
        return None
    mean = steps[(steps <= _GAP * usual) & (steps >= usual / _GAP)].mean()
    word = units.lower().partition(" ")[0]
    return float(f"{mean * _SECONDS.get(word, _SECONDS.get(word.removesuffix('s'), 1)):.6g}")
