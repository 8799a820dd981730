"""A system's settings: taken from the user as text or values, and recorded by content."""

import contextlib
import dataclasses
import hashlib
import inspect
import math
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simdata._common.errors import InputError, unknown
from simdata.system import System

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
# Beyond these one clip takes minutes.
_LIMITS = {"substeps": (1, 10_000), "modes": (8, 256), "frame_interval": (1e-9, 1e6)}


def configured(system: System, settings: Mapping[str, object]) -> System:
    hints = typing.get_type_hints(type(system))
    names = [setting.name for setting in dataclasses.fields(system)]
    changes = {}
    for given, value in settings.items():
        name = given.replace("-", "_")
        if name in system.ranges:
            raise InputError(f"{name} is a parameter, not a setting: use --range {name}=LOW:HIGH.")
        if name not in names:
            raise unknown(f"{system.name} setting", given, names)
        changes[name] = _converted(name, value, hints[name])
    system = dataclasses.replace(system, **changes)
    for name, (least, most) in _LIMITS.items():
        value = getattr(system, name, None)
        if value is not None and not least <= value <= most:
            raise InputError(f"{name} must lie within {least:g}:{most:g}, not {value}.")
    return system


def recorded(system: System) -> dict[str, Any]:
    """Files stand as hashes, so that a moved one is the same and an edited one is not."""
    settings = dataclasses.asdict(system)
    settings = {k: _hash(v) if isinstance(v, Path) else v for k, v in settings.items()}
    if not type(system).__module__.startswith("simdata."):
        try:
            settings["source"] = _hash(Path(inspect.getfile(type(system))))
        except (OSError, TypeError):
            settings["source"] = None  # defined in a notebook or at a prompt
    return settings


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _converted(name: str, value: object, hint: Any) -> Any:
    if value is None and type(None) in typing.get_args(hint):
        return None
    kind = next(iter(typing.get_args(hint)), hint)
    text = str(value).strip()
    if kind is Path:
        return Path(str(value)).expanduser().absolute()
    if kind not in _KINDS:
        return value
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        converted = _TRUTHS[text.lower()] if kind is bool else kind(text)
        if math.isfinite(converted):
            return converted
    raise InputError(f"{name} must be {_KINDS[kind]}, not {value!r}.")
