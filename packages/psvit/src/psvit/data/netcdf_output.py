"""Predicted fields on the grid that they came from, with its coordinates and attributes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from psvit._common.errors import InputError, require
from psvit.data import dimensions
from psvit.data.alignment import reordered
from psvit.data.clips import Array, Clip

Parts = Iterable[Iterable[Array]]  # for each clip, its new frames in blocks of (T, C, H, W)
# These describe the stored numbers of the input, and would be untrue of a prediction.
_STALE = {"valid_min", "valid_max", "valid_range", "actual_range", "bounds", "ancillary_variables"}
_DAY = 86400


class Template:
    """The input's variables and coordinates, at the times that follow the `contexts`.

    `names` are the model's channels. A model without names has all of the input's, in order.
    """

    def __init__(self, contexts: Sequence[Clip], names: Sequence[str], steps: int) -> None:
        first = contexts[0]
        if other := next((clip for clip in contexts if not clip.origin), None):
            raise InputError(
                f"{other.name} has no coordinates, which NetCDF needs. Give a .npy file or a "
                "folder as --out."
            )
        origin, data = first.origin, first.origin.opened()
        places = {
            (c.origin.opened, c.origin.times.values[c.start + c.length - 1]) for c in contexts
        }
        if len(places) > 1:
            raise InputError(
                f"The {len(contexts):,} clips come from several files or end at different times, "
                "so they do not go in one data set. Give a folder as --out, or choose one with "
                "--clip."
            )
        self._layout = layout = origin.layout
        self._back = origin.back
        known = dict(zip(first.variables.names, origin.channels, strict=True))
        self._channels = [known[name] for name in names or known]
        self._members = [clip.origin.member for clip in contexts]
        # Only the members and levels that are predicted.
        used: dict[str, set[int]] = {}
        for place in (*self._members, *(level for _, level in self._channels)):
            for name, index in place.items():
                used.setdefault(name, set()).add(index)
        self._kept = {name: sorted(indices) for name, indices in used.items()}
        chosen = data[list(dict.fromkeys(name for name, _ in self._channels))].isel(self._kept)
        times = _following(origin.times[: first.start + first.length], steps, first.name)
        self._frame = chosen.drop_dims(layout.time).assign_coords({layout.time: times})
        self._frame.attrs = {"source": "Predicted by psvit"}
        self._sizes, self._variables = {**chosen.sizes, layout.time: steps}, {}
        for name, variable in chosen.data_vars.items():
            attributes = _fresh(variable.attrs)
            if (mapping := attributes.get("grid_mapping")) in data.data_vars:
                self._frame[mapping] = data[mapping].variable.isel(
                    {layout.time: 0}, missing_dims="ignore"
                )
            # An ensemble's members differ even in a variable that they began by sharing.
            shared = [member for member in layout.members if member not in variable.dims]
            self._variables[name] = (*shared, *variable.dims), attributes
        self._frame = self._frame.copy()
        for variable in self._frame.variables.values():
            variable.attrs, variable.encoding = _fresh(variable.attrs), {}

    def dataset(self, clips: Parts) -> Any:
        arrays = {name: self._empty(dims) for name, (dims, _) in self._variables.items()}
        self._fill(arrays, clips)
        return self._frame.assign({n: (x[0], arrays[n], x[1]) for n, x in self._variables.items()})

    def write(self, path: Path, clips: Parts) -> None:
        """xarray writes the coordinates. It could not write the fields without holding them."""
        h5netcdf = require("h5netcdf", "Writing NetCDF")
        self._frame.to_netcdf(path, engine="h5netcdf")
        with h5netcdf.File(path, "a") as file:
            for name in self._sizes.keys() - file.dimensions.keys():
                file.dimensions[name] = self._sizes[name]
            for name, (dims, attributes) in self._variables.items():
                stored = file.create_variable(name, dims, np.float32, fillvalue=np.float32("nan"))
                others = [
                    x
                    for x, c in self._frame.coords.items()
                    if x not in dims and {*c.dims} <= {*dims}
                ]
                stored.attrs.update(
                    attributes | ({"coordinates": " ".join(others)} if others else {})
                )
            self._fill({name: file[name] for name in self._variables}, clips)

    def _empty(self, dims: Sequence[str]) -> Array:
        return np.full([self._sizes[name] for name in dims], np.nan, np.float32)

    def _fill(self, arrays: Mapping[str, Any], clips: Parts) -> None:
        layout = self._layout
        ours = [layout.time, *layout.grid]
        for member, parts in zip(self._members, clips, strict=True):
            done = 0
            for part in parts:
                frames = reordered(part, self._back) if self._back else part
                frames = frames[:, :, :: -1 if layout.is_upside_down else 1]
                for channel, (name, level) in enumerate(self._channels):
                    at: dict[str, Any] = {
                        x: self._kept[x].index(i) for x, i in (member | level).items()
                    }
                    at[layout.time], dims = slice(done, done + len(part)), self._variables[name][0]
                    values = frames[:, channel].transpose(
                        [ours.index(x) for x in dims if x in ours]
                    )
                    arrays[name][tuple(at.get(x, slice(None)) for x in dims)] = values
                done += len(part)


def _fresh(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Zarr's may be any JSON, and NetCDF's only text and numbers."""
    kept = {name: value for name, value in attributes.items() if name not in _STALE}
    return {
        n: x if isinstance(x, str) or np.asarray(x).dtype.kind in "uif" else str(x)
        for n, x in kept.items()
    }


def _following(times: Any, steps: int, place: str) -> Any:
    """The coordinate of the `steps` after these times. Months go on as months."""
    xarray, values, ahead = require("xarray", "NetCDF"), times.values, np.arange(1, steps + 1)
    if len(values) < 2 or values.dtype.kind in "SU":
        raise InputError(
            f"{place} gives no step in {times.name} before the prediction, so that cannot be "
            "dated. Give two frames or more, or a .npy file as --out."
        )
    later = values[-1] + ahead * (values[-1] - values[-2])
    if dimensions.is_dates(times):
        gaps = np.diff(values).astype("m8[s]").astype(float)
        months = np.diff(12 * times.dt.year.values + times.dt.month.values)
        # A step of 30 days is no month unless the dates keep their place in it.
        is_fixed = np.ptp(gaps) == 0 and np.ptp(times.dt.day.values) > 0
        if gaps.min() >= 28 * _DAY and np.ptp(months) == 0 and not is_fixed:
            later = _months_on(xarray, times, ahead * months[-1])
    return xarray.Variable(times.name, later, times.attrs)


def _months_on(xarray: Any, times: Any, months: Array) -> Array:
    """At the same place in their months: on the same day, or at the end."""
    index, last = times.to_index(), times[-1].dt
    start = index[-1].replace(day=1)
    firsts = xarray.date_range(
        start,
        periods=int(months[-1]) + 1,
        freq="MS",
        calendar=times.dt.calendar,
        use_cftime=times.dtype.kind == "O",
    )
    is_end = bool((times.dt.day == times.dt.days_in_month).all())
    lengths = xarray.DataArray(firsts, dims="month").dt.days_in_month.values
    days = lengths if is_end else np.minimum(lengths, int(last.day))
    dates = [firsts[month].replace(day=int(days[month])) for month in months]
    return np.array(dates, times.dtype)
