"""The error that bad input raises."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user can fix. The message gives place, cause and remedy."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = list(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"There is no {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def check_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if not hasattr(value, "__index__") or value < least:
            raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")
