"""The options of `psvit train` as text: a TOML file, `--set`, and `--size`."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from psvit._common.errors import InputError
from psvit._common.text import read_text
from psvit.training.recipe import BUDGETS

_PATHS = ("data", "out", "validation", "init")
_ALIASES = {"lr": "learning_rate", "gray": "grey"}
_KINDS: dict[str, tuple[type, ...]] = {"fps": (int, float), "grey": (bool,), "overwrite": (bool,)}
_KINDS |= dict.fromkeys((*_PATHS, "preset", "axes", "device"), (str,))


def from_toml(path: Path) -> dict[str, Any]:
    """Keys stand at the top, or in tables of any name. Paths start from the file's folder."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    groups = [value if isinstance(value, dict) else {key: value} for key, value in table.items()]
    options = _named((pair for group in groups for pair in group.items()), path)
    for name in options.keys() & _PATHS:
        place = path.parent / os.path.expanduser(options[name])
        if name != "init" or place.exists():  # or else a name on the hub
            options[name] = str(place)
    return options


def from_assignments(items: Iterable[str]) -> dict[str, Any]:
    pairs = []
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {item!r}.")
        pairs.append((name, _value(text)))
    return _named(pairs, "--set")


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text.lower()}")["value"]
    for number in (int, float):  # TOML refuses 08 and .5
        with contextlib.suppress(ValueError):
            return number(text)
    return text


def merged(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What is given on the command line wins, and its budget replaces the file's."""
    if given.keys() & BUDGETS:
        stored = {name: value for name, value in stored.items() if name not in BUDGETS}
    options = stored | given
    if isinstance(size := options.get("size"), str):
        if not (sides := re.fullmatch(r"\s*(\d{1,5})\s*(?:[xX\u00d7]\s*(\d{1,5})\s*)?", size)):
            raise InputError(f"size takes PX or HxW, not {size!r}.")
        options["size"] = int(sides[1]), int(sides[2] or sides[1])
    for name, flag in (("data", "DATA"), ("out", "--out")):
        if name not in options:
            raise InputError(f"Give {flag}, on the command line or as `{name}` in a TOML file.")
    return options


def _named(pairs: Iterable[tuple[str, Any]], place: object) -> dict[str, Any]:
    options = {}
    for key, value in pairs:
        name = key.lower().replace("-", "_")
        if (name := _ALIASES.get(name, name)) in options:
            raise InputError(f"{place} gives {name} twice.")
        if not isinstance(value, _KINDS.get(name, object)):
            raise InputError(
                f"{place}: {name} must be a {_KINDS[name][-1].__name__}, not {value!r}."
            )
        if "\0" in str(value):
            raise InputError(f"{place}: {name} holds a NUL character. Take it out.")
        options[name] = value
    return options
