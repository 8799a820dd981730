"""The strings of a raw record, however deeply they are nested."""

import datetime
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from memguard.data.layouts import plain

# Their numbers spell nothing.
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
_PACKING = ("seq_lengths", "position_ids")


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


def texts_in(value: Any) -> list[str]:
    """The strings, and after them the keys, numbers and dates, which a template may print too."""
    return [*strings_in(value), *_others_in(value)]


def scalar_text(value: Any) -> str | None:
    """Of a number or a date."""
    is_scalar = isinstance(value, numbers.Number | datetime.date) and not isinstance(value, bool)
    return str(value) if is_scalar else None


def _others_in(value: Any) -> Iterator[str]:
    value = plain(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield str(key)
            if key in _PACKING:  # they spell nothing either, but reports number what follows them
                yield from ("" for _ in _others_in(item))
            elif key not in TOKEN_FIELDS:
                yield from _others_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _others_in(item)
    elif text := scalar_text(value):
        yield text
