"""What the CF conventions say of stored numbers: their scale, and which of them are missing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_FILLS, _SCALES = ("_FillValue", "missing_value"), ("scale_factor", "add_offset")
_LIMITS = ("valid_min", "valid_max", "valid_range")
_NEVER_WRITTEN = 9.9e36  # NetCDF fills such floats with 9.97e36, and does not declare it


@dataclass(frozen=True)
class Limited:
    """A variable that declares a valid range."""

    name: str
    channels: tuple[str, ...]
    limits: tuple[float, float]
    sample: Callable[[], Array]  # some of its values, before the limits mask any


def is_packed(attributes: Mapping[str, Any]) -> bool:
    return any(name in attributes for name in (*_FILLS, *_SCALES, *_LIMITS))


def has_limits(attributes: Mapping[str, Any]) -> bool:
    return any(name in attributes for name in _LIMITS)


def widened(stored: Array) -> Array:
    """As floats that lose nothing, so that what float32 would lose can be measured."""
    return stored.astype(np.result_type(stored.dtype, np.float32))


def narrowed(values: Array) -> Array:
    """As a model takes them."""
    return values.astype(np.float32) if values.dtype.itemsize > 4 else values


def unpacked(stored: Array, attributes: Mapping[str, Any]) -> Array:
    """In physical units, with NaN for the fill values."""
    if not is_packed(attributes):
        return widened(stored)
    values = _scaled(_as_meant(stored, attributes, stored.dtype), attributes)
    for name in attributes.keys() & _FILLS:
        fills = np.asarray(attributes[name])
        values[
            np.isin(stored, fills.astype(stored.dtype) if stored.dtype.kind == "f" else fills)
        ] = np.nan
    return values


def limits(attributes: Mapping[str, Any], stored: np.dtype[Any]) -> tuple[float, float]:
    """The least and the greatest valid value, unpacked."""
    given = attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)
    ends = [np.ravel(end)[0] for end in attributes.get("valid_range", given)]
    # A limit is in stored units if it is a whole number, as stored numbers are.
    is_stored = any(end.dtype.kind in "iu" for end in ends)
    low, high = (
        float(_scaled(_as_meant(x, attributes, stored), attributes))
        if x.dtype.kind in "iu" or (is_stored and np.isinf(x))
        else float(x)
        for x in ends
    )
    scale = _number(attributes, "scale_factor", 0)
    low, high = (high, low) if is_stored and scale < 0 else (low, high)
    return low - abs(scale) / 2, high + abs(scale) / 2


def within(values: Array, low: float, high: float) -> Array:
    """With NaN for the values outside these limits."""
    values = widened(values)
    is_unwritten = (values > _NEVER_WRITTEN) & np.isfinite(values)
    with np.errstate(over="ignore"):  # a limit may lie beyond float32
        values[(values < low) | (values > high) | is_unwritten] = np.nan
    return values


def _as_meant(numbers: Any, attributes: Mapping[str, Any], stored: np.dtype[Any]) -> Any:
    """NetCDF 3 has signed integers alone, and `_Unsigned` says to read their bits otherwise."""
    flag = attributes.get("_Unsigned", "")
    flag = (flag.decode() if isinstance(flag, bytes) else str(flag)).lower()
    kind = {"true": "u", "false": "i"}.get(flag)
    is_whole = numbers.dtype.kind in "iu" and stored.kind in "iu"
    return numbers.astype(f"{kind}{stored.itemsize}") if kind and is_whole else numbers


def _scaled(stored: Array, attributes: Mapping[str, Any]) -> Array:
    scale, offset = _number(attributes, "scale_factor", 1), _number(attributes, "add_offset", 0)
    return np.asarray(stored.astype(np.float64) * scale + offset)


def _number(attributes: Mapping[str, Any], name: str, default: float) -> float:
    return float(np.ravel(attributes.get(name, default))[0])
