"""The error that bad input raises."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user can fix. The message gives place, cause and remedy."""


def at_line(path: object, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"There is no {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def check_choice(kind: str, name: object, known: Iterable[str]) -> None:
    if name not in (choices := list(known)):
        raise unknown(kind, name, choices)


def check_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if not hasattr(value, "__index__") or value < least:
            raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
