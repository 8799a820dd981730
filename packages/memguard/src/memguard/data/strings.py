"""The strings of a raw record, however deeply they are nested."""

from collections.abc import Callable, Mapping
from typing import Any

from memguard.data.layouts import plain


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    value = plain(value) if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_strings(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def strings_in(value: Any) -> list[str]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    map_strings(value, note)
    return found
