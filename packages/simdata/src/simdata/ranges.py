"""The ranges that parameters are drawn from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from simdata._common.errors import InputError, unknown

Interval = tuple[float, float]
POSITIVE = (1e-9, math.inf)
NOT_NEGATIVE = (0.0, math.inf)


@dataclass(frozen=True)
class Range:
    """A uniform range. The `ood` split draws from `ood` instead; users stay within `limits`."""

    low: float
    high: float
    ood: Interval | None = None
    limits: Interval = (-math.inf, math.inf)
    whole: bool = False

    def interval(self, split: str) -> Interval:
        return self.ood if split == "ood" and self.ood else (self.low, self.high)

    def draw(self, rng: np.random.Generator, split: str) -> float:
        low, high = self.interval(split)
        if self.whole:
            return float(rng.integers(int(low), int(high), endpoint=True))
        return float(rng.uniform(low, high))

    @property
    def highest(self) -> float:
        """In any split."""
        return max(self.high, self.interval("ood")[1])

    @property
    def overlaps_ood(self) -> bool:
        if self.ood is None:
            return False
        shared = min(self.high, self.ood[1]) - max(self.low, self.ood[0])
        # Ranges may touch, unless the shared end is drawn with a probability above zero.
        if self.whole or (self.low == self.high and self.ood[0] == self.ood[1]):
            return shared >= 0
        return self.low < self.ood[1] and self.ood[0] < self.high


def with_changes(
    defaults: Mapping[str, Range],
    ranges: Mapping[str, Interval | float],
    ood_ranges: Mapping[str, Interval | float],
) -> dict[str, Range]:
    """Any `ood_ranges` replace all the default ones: they say what the split is to test."""
    for name in (*ranges, *ood_ranges):
        if name not in defaults:
            raise unknown("parameter", name, defaults)
    changed = {}
    for name, default in defaults.items():
        low, high = _checked(name, ranges.get(name, (default.low, default.high)), default)
        ood = ood_ranges.get(name) if ood_ranges else default.ood
        held_out = None if ood is None else _checked(name, ood, default)
        changed[name] = replace(default, low=low, high=high, ood=held_out)
    return changed


def check_held_out(ranges: Mapping[str, Range]) -> None:
    if not any(span.ood for span in ranges.values()):
        raise InputError("No parameter has a held-out range. Give one with --ood-range.")
    for name, span in ranges.items():
        if span.ood and span.overlaps_ood:
            raise InputError(
                f"{name}'s range {span.low:g}:{span.high:g} overlaps its held-out range "
                f"{span.ood[0]:g}:{span.ood[1]:g}. Move that with --ood-range {name}=LOW:HIGH, "
                "or leave the split out with --ood-clips 0."
            )


def _checked(name: str, given: Interval | float, default: Range) -> Interval:
    try:
        low, high = (float(end) for end in np.broadcast_to(given, 2))
    except (TypeError, ValueError):
        raise InputError(f"{name}'s range must be a number or (low, high): {given!r}.") from None
    where = f"{name}'s range {low:g}:{high:g}"
    if not math.isfinite(high - low):
        raise InputError(f"{where} must be finite.")
    if low > high:
        raise InputError(f"{where} is empty. Give the low end first.")
    if low < default.limits[0] or high > default.limits[1]:
        raise InputError(f"{where} must lie within {default.limits[0]:g}:{default.limits[1]:g}.")
    if default.whole and not (low.is_integer() and high.is_integer()):
        raise InputError(f"{where} must have whole numbers for ends.")
    return low, high
