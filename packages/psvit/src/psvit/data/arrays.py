"""Arrays of clips: .npy files, and the like within HDF5."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from psvit._common.errors import InputError, note
from psvit.data import actions as stored_actions
from psvit.data.clips import Array, Clip, reading, row_clip
from psvit.data.images import deep_white, over_black
from psvit.data.packing import widened

_Reader = Callable[[int, int, int], Array]  # a row's frames, from a start to a stop
_ORDER, _BLOCK = "NTCHW", 32
# No frame is this narrow, so an axis that is must be channels.
MOST_CHANNELS = 7


def npy_clips(path: Path, axes: str | None) -> list[Clip]:
    beside = stored_actions.file_beside(path)
    actions = (opener(beside), beside) if beside else None
    return array_clips(opener(path), path, axes, floats_are_fields=False, actions=actions)


def array_clips(
    opened: Callable[[], Any],
    path: Path,
    axes: str | None,
    *,
    floats_are_fields: bool,
    actions: tuple[Callable[[], Any], object] | None = None,
) -> list[Clip]:
    """Of an array that stays on disk. `axes` names its axes with letters of NTCHW.

    `actions` opens their array, and says where that is.
    """
    is_guessed = not axes
    with reading(path):
        array = opened()
        if array.dtype.kind not in "buif" or not 3 <= array.ndim <= 5 or 0 in array.shape:
            raise InputError(
                f"{path} holds {array.dtype} of shape {array.shape}. "
                "Clips are numbers on three to five axes, such as (clips, frames, height, width)."
            )
        axes = checked_axes(axes, array.shape, path) if axes else _guessed_axes(array, path)
    sizes = {"N": 1, "C": 1} | dict(zip(axes, array.shape, strict=True))
    read, channels = functools.partial(_read, opened, axes, path), sizes["C"]
    is_fields = array.dtype.kind == "f" and (floats_are_fields or channels not in (1, 3))
    if (white := None if is_fields else _white(read, sizes, array.dtype)) is not None:
        if channels > 4:
            raise InputError(f"{path} has {channels} channels of pixels. Give --axes, or floats.")
        channels -= channels in (2, 4)
    if is_guessed and white is None and "N" not in axes and _is_unordered(read, sizes["T"]):
        note(f"{path}: near frames are no more alike than far ones. Is the first axis time?")
    shape, clips = (channels, sizes["H"], sizes["W"]), []
    for row in range(sizes["N"]):
        blocks = functools.partial(_blocks, read, white, row)
        clips.append(row_clip(path, row, shape, sizes["T"], blocks, is_fields=white is None))
    if actions:
        time_first = axes.find("N") > axes.find("T")
        clips = stored_actions.with_actions(clips, *actions, time_first=time_first)
    return clips if "N" in axes else [replace(clips[0], name=str(path))]


def _blocks(read: _Reader, white: float | None, row: int, start: int, stop: int) -> Iterator[Array]:
    for first in range(start, stop, _BLOCK):
        values = read(row, first, min(first + _BLOCK, stop))
        if white is None:
            yield widened(values)
        elif values.dtype == np.uint8 and white == 255:
            yield over_black(values)
        else:
            yield over_black((values / white).astype(np.float32).clip(0, 1))


def _read(
    opened: Callable[[], Any], axes: str, path: Path, row: int, start: int, stop: int
) -> Array:
    picks = {"N": row, "T": slice(start, stop)}
    with reading(path):
        values = np.asarray(opened()[tuple(picks.get(axis, slice(None)) for axis in axes)])
    axes = axes.replace("N", "")
    values, axes = (values, axes) if "C" in axes else (values[..., None], axes + "C")
    return values.transpose([axes.index(axis) for axis in _ORDER[1:]])


def in_usual_order(array: Array, axes: str) -> Array:
    """A view as (N, T, C, H, W)."""
    axes = checked_axes(axes, array.shape, "the array")
    missing = [axis for axis in _ORDER if axis not in axes]
    array = array.reshape(*array.shape, *[1] * len(missing))
    return array.transpose([[*axes, *missing].index(axis) for axis in _ORDER])


def is_table(path: Path) -> bool:
    """A .npy file with too few axes for frames, such as labels."""
    with reading(path):
        return path.suffix.lower() == ".npy" and opener(path)().ndim < 3


def whole_array(path: Path) -> Array:
    with reading(path):
        return np.asarray(opener(path)())


def opener(path: Path) -> Callable[[], Any]:
    """Maps the file anew for each read. A map that is kept counts all that it read as memory."""
    with reading(path):
        array = np.lib.format.open_memmap(path, mode="r")
    order: Any = "F" if np.isfortran(array) else "C"
    return functools.partial(
        np.memmap, str(path), array.dtype, "r", array.offset, array.shape, order
    )


def _white(read: _Reader, sizes: dict[str, int], dtype: np.dtype[Any]) -> float | None:
    """The value of white, or None where the values are float fields."""
    if dtype.kind == "b":
        return 1
    high, is_whole = 0.0, True
    for row, start in itertools.product(range(sizes["N"]), range(0, sizes["T"], _BLOCK)):
        # Every frame is looked at until the answer is sure: one flash may be the brightest.
        values = read(row, start, start + _BLOCK)
        high = max(high, float(values.max()))
        if dtype.kind == "u" and dtype.itemsize <= 2:
            if high > (1 if dtype.itemsize == 1 else 4095):
                break
            continue
        is_whole = is_whole and (dtype.kind != "f" or bool((values == values.round()).all()))
        if not values.min() >= 0 or high > (255 if is_whole else 1):
            return None
    return 1 if high == 1 or (high < 1 and dtype.kind == "f") else deep_white(high)


def checked_axes(axes: str, shape: tuple[int, ...], path: object) -> str:
    letters = set(axes := axes.upper())
    if not (len(letters) == len(axes) == len(shape) and set("THW") <= letters <= set(_ORDER)):
        raise InputError(
            f"--axes {axes} does not name the axes of {path}, of shape {shape}. Give a letter "
            "for each: T, H and W, with N for clips and C for channels if there are any."
        )
    return axes


def _guessed_axes(array: Any, path: Path) -> str:
    if array.ndim == 3:
        return "THW"
    if array.shape[-1] <= MOST_CHANNELS:
        axes = "NTHWC"[-array.ndim :]
    elif array.ndim == 5:
        axes = "NCTHW" if array.shape[1] <= 4 < array.shape[2] else "NTCHW"
    else:
        axes = "TCHW" if array.shape[1] <= 4 else "NTHW"
    if axes.startswith("NT") and _is_time_first(array):
        axes = "TN" + axes[2:]
        note(f"{path}: time comes first in {array.shape}, so it is read as {axes}. See --axes.")
    return axes


def _is_time_first(array: Any) -> bool:
    """Neighbours in time are more alike than distant frames are. Clips have no such order."""
    if min(array.shape[:2]) < 6:
        return False
    corner = np.asarray(array[:12, :12], float)
    return _roughness(corner) < 0.93 < _roughness(corner.swapaxes(0, 1))


def _is_unordered(read: _Reader, length: int) -> bool:
    """As the samples of a steady problem are."""
    return length >= 12 and _roughness(read(0, 0, 12).astype(float)) > 0.93


def _roughness(series: Array) -> float:
    """How far apart neighbours are, as a share of how far apart those five steps apart are."""
    known = np.nan_to_num(series, posinf=0, neginf=0)
    near, far = (np.square(known[gap:] - known[:-gap]).mean() for gap in (1, 5))
    return float(near / far) if far else 1
