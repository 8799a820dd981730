"""NetCDF files and Zarr stores that each hold some of the variables, as one clip."""

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psvit._common.errors import InputError, note, require
from psvit.data.clips import Array, Clip
from psvit.data.netcdf import BLOCK_VALUES


def merged_variables(clips: Sequence[Clip]) -> list[Clip]:
    """Those on one grid and at the same times that have no field in common.

    The nearest go together first, so that tas_r1.nc finds pr_r1.nc and not pr_r2.nc.
    """
    found = list(clips)
    for nearness in (_namesakes, _folder, lambda _: None):
        alike: dict[object, list[Clip]] = defaultdict(list)
        for number, clip in enumerate(found):
            alike[(nearness(clip), _kind(clip)) if clip.origin else number].append(clip)
        found = []
        for parts in alike.values():
            names = [name for part in parts for name in part.variables.names]
            is_apart = len(parts) > 1 and len(set(names)) == len(names)
            found += [_merged(parts)] if is_apart else parts
    _check_none_is_left(found)
    if len(found) == len(clips):
        return list(clips)  # in their order
    whole = next(clip for clip in found if clip.origin and isinstance(clip.origin.opened, _Merged))
    note(f"{whole.name}: {', '.join(whole.variables.names)} are read together from their files.")
    return found


def _folder(clip: Clip) -> object:
    return clip.origin.path.parent


def _namesakes(clip: Clip) -> object:
    return _folder(clip), clip.origin.path.stem.replace(clip.origin.channels[0][0], "", 1)


def _kind(clip: Clip) -> object:
    times = clip.origin.times.values
    return clip.origin.kind(), clip.shape[1:], clip.length, str(times[0]), str(times[-1])


def _check_none_is_left(clips: Sequence[Clip]) -> None:
    kinds = {frozenset(clip.variables.names): clip for clip in reversed(clips) if clip.origin}
    for (ours, one), (theirs, other) in itertools.combinations(kinds.items(), 2):
        if not ours & theirs:
            raise InputError(
                f"{_described(other)}, and {_described(one)}. To be read together, variables need "
                "the same times and the same grid, and one file each or names that differ only in "
                "the variable. Bring them together with xarray, or give the files of one alone."
            )


def _described(clip: Clip) -> str:
    times, names = clip.origin.times.values, ", ".join(clip.variables.names)
    frames = f"{clip.length:,} frames of {clip.shape[1]}x{clip.shape[2]}"
    return f"{clip.origin.path} has {names} in {frames} from {times[0]} to {times[-1]}"


def _merged(parts: Sequence[Clip]) -> Clip:
    parts = sorted(parts, key=lambda part: part.variables.names)
    first, renamings = parts[0], _renamings(parts)
    channels = [
        (name, {dict(renamed).get(level, level): at for level, at in levels.items()})
        for part, renamed in zip(parts, renamings, strict=True)
        for name, levels in part.origin.channels
    ]
    opened = _Merged(tuple(x.origin.opened for x in parts), renamings, first.origin.layout.time)
    constants = {name: (x, at) for x in parts for at, name in enumerate(x.variables.constants)}
    variables = replace(
        first.variables,
        names=tuple(name for part in parts for name in part.variables.names),
        units=tuple(unit for part in parts for unit in part.variables.units),
        constants=tuple(constants),
    )
    folder = os.path.commonpath([part.origin.path.parent for part in parts]) or "."
    return replace(
        first,
        name=first.name.replace(str(first.origin.path), folder),
        shape=(len(channels), *first.shape[1:]),
        blocks=functools.partial(_blocks, parts),
        files=tuple(path for part in parts for path in part.files),
        is_linked=any(part.is_linked for part in parts),
        variables=variables,
        constants=functools.partial(_constants, list(constants.values())) if constants else None,
        actions=next((part.actions for part in parts if part.actions), None),
        limited=tuple(limited for part in parts for limited in part.limited),
        origin=replace(first.origin, opened=opened, channels=channels),
    )


_Renaming = tuple[tuple[str, str], ...]


def _renamings(parts: Sequence[Clip]) -> tuple[_Renaming, ...]:
    """Two files may each have a `plev`, with other levels. The later is then `plev_ua`."""
    seen: dict[str, list[Any]] = {}
    found = []
    for origin in (part.origin for part in parts):
        levels = {level: name for name, places in origin.channels for level in places}
        values = {level: origin.opened()[level].values.tolist() for level in levels}
        clashes = [level for level, x in values.items() if seen.setdefault(level, x) != x]
        found.append(tuple((level, f"{level}_{levels[level]}") for level in clashes))
    return tuple(found)


@dataclass(frozen=True)
class _Merged:
    """Opens the first frame of each part as one data set, for a prediction to be modelled on."""

    parts: tuple[Callable[[], Any], ...]
    renamings: tuple[_Renaming, ...]
    time: str

    def __call__(self) -> Any:
        parts = zip(self.parts, self.renamings, strict=True)
        firsts = [opened().isel({self.time: [0]}).rename(dict(names)) for opened, names in parts]
        return require("xarray", "NetCDF").merge(firsts, compat="minimal", join="override")


def _blocks(parts: Sequence[Clip], start: int, stop: int) -> Iterator[Array]:
    block = max(1, BLOCK_VALUES // sum(math.prod(part.shape) for part in parts))
    for first in range(start, stop, block):
        span = first, min(first + block, stop)
        yield np.concatenate([np.concatenate([*part.blocks(*span)]) for part in parts], axis=1)


def _constants(places: Sequence[tuple[Clip, int]]) -> Array:
    return np.stack([part.constants()[at] for part, at in places if part.constants])
