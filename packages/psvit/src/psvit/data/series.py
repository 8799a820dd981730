"""NetCDF files or Zarr stores that follow each other in time, such as one a day, as one clip."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from psvit._common.errors import note
from psvit.data import dimensions
from psvit.data.clips import Array, Clip


def joined_in_time(clips: Sequence[Clip]) -> list[Clip]:
    """Those of a folder that have the same variables on the same grid, and no date in common."""
    alike: dict[object, list[Clip]] = defaultdict(list)
    for number, clip in enumerate(clips):
        alike[_kind(clip) or number].append(clip)
    found: list[Clip] = []
    for parts in alike.values():
        if len(parts) > 1 and len({part.origin.path for part in parts}) > 1:
            ordered = sorted(parts, key=lambda part: part.origin.times.values[0])
            dates = [part.origin.times.values for part in ordered]
            if all(early[-1] < late[0] for early, late in itertools.pairwise(dates)):
                found += _joined(ordered, np.concatenate(dates))
                continue
        found += parts
    return found


def _kind(clip: Clip) -> object:
    origin = clip.origin
    if not (origin and dimensions.is_dates(origin.times)) or clip.actions:
        return None
    variables, calendar = replace(clip.variables, time_step=None), origin.times.dt.calendar
    return origin.path.parent, variables, origin.kind(), clip.shape, calendar


def _joined(parts: Sequence[Clip], dates: Array) -> Iterator[Clip]:
    last, folder = parts[-1], parts[0].origin.path.parent
    times = type(last.origin.times)(
        dates, dims=last.origin.times.dims, attrs=last.origin.times.attrs
    )
    times = times.rename(last.origin.times.name).assign_coords({last.origin.times.name: dates})
    files = tuple(dict.fromkeys(path for part in parts for path in part.files))
    if not any(last.origin.member.values()):
        count, names = (
            len({part.origin.path for part in parts}),
            ", ".join(last.variables.names[:3]),
        )
        names += " and more" * (len(last.variables.names) > 3)
        note(f"{folder}: {count:,} files follow each other in time, and are read as one: {names}.")
    runs, time_step = dimensions.even_runs(times, str(folder))
    starts = [0, *itertools.accumulate(part.length for part in parts)]
    for row, (first, stop) in enumerate(runs):
        yield replace(
            last,
            name=f"{folder}[{row}]" if len(runs) > 1 else str(folder),
            length=stop - first,
            blocks=functools.partial(_blocks, parts, starts, first),
            files=files,
            is_linked=any(part.is_linked for part in parts),
            variables=replace(last.variables, time_step=time_step),
            origin=replace(last.origin, times=times[first:stop]),
        )


def _blocks(
    parts: Sequence[Clip], starts: Sequence[int], first: int, start: int, stop: int
) -> Iterator[Array]:
    start, stop = first + start, first + stop
    for index in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
        offset = starts[index]
        yield from parts[index].blocks(
            max(start - offset, 0), min(stop, starts[index + 1]) - offset
        )
