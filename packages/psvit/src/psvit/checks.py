"""Checks of the settings that a user gives."""

import dataclasses
import math
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from psvit._common.errors import InputError, unknown


def check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and value < 1:
            raise InputError(f"{name} must be 1 or more, not {value}.")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")


def check_names(kind: type, given: Iterable[str], label: str) -> None:
    names = [field.name for field in dataclasses.fields(kind)]
    for name in given:
        if name not in names:
            raise unknown(label, name, names)


def check_fields(settings: Any, limits: Mapping[str, tuple[float, float]]) -> None:
    """Check a dataclass's values against its annotations and `limits`. Others must be above 0."""
    problems = []
    for name, hint in typing.get_type_hints(type(settings)).items():
        value = getattr(settings, name)
        kinds = typing.get_args(hint) if _is_union(hint) else (hint,)
        if not any(_is_a(value, kind) for kind in kinds):
            wanted = " or ".join(_described(kind) for kind in kinds if kind is not type(None))
            problems.append(f"{name} must be {wanted}, not {value!r}.")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            low, high = limits.get(name, (math.ulp(0), math.inf))
            if not (low <= value <= high and math.isfinite(value)):
                span = f"from {low:g} to {high:g}" if high < math.inf else f"{low:g} or more"
                problems.append(
                    f"{name} must be {span if name in limits else 'above 0'}, not {value}."
                )
    if problems:
        raise InputError(" ".join(problems))


def _is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def _is_a(value: object, kind: Any) -> bool:
    if typing.get_origin(kind) is Literal:
        return value in typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        sides = value if isinstance(value, tuple) else ()
        return len(sides) == 2 and all(isinstance(side, int) and side > 0 for side in sides)
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, int | float if kind is float else kind)


def _described(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(kind)))
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    return names.get(kind, "a height and a width in pixels")
