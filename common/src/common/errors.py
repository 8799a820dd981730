"""What the user is told: errors for bad input, and notes on what was done to their data."""

import difflib
import importlib
import logging
import re
import traceback
from collections.abc import Iterable
from types import ModuleType

from . import PACKAGE


class InputError(ValueError):
    """Something the user can fix. The message gives place, cause and remedy."""


def note(message: str) -> None:
    """A warning, so that a script shows it too."""
    logging.getLogger(PACKAGE).warning(message)


def printable(text: str) -> str:
    """Without the control characters by which a file could steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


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


def require(package: str, purpose: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(package)
    except Exception as error:  # a broken package can raise anything
        top = package.partition(".")[0]
        name = top.replace("_", "-")
        if isinstance(error, ModuleNotFoundError) and error.name == top:
            raise InputError(f"{purpose} needs the {name} package: pip install {name}") from error
        failure = failed_import(error) or f"It failed to import ({first_line(error)})."
        raise InputError(
            f"{purpose} needs the {name} package, which is installed. {failure}"
        ) from error


def failed_import(error: BaseException) -> str | None:
    """What failed, if `error` came of an import. Such an error cannot quote a record."""
    # Lazy imports wrap the true cause in an error that does not name it.
    if error.__cause__ and (deeper := failed_import(error.__cause__)):
        return deeper
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    running = [f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>"]
    modules = [name for name in running if name not in (None, "__main__")]
    if not modules and not isinstance(error, ImportError):
        return None
    what = f"Importing {modules[-1]}" if modules else "An import"
    return (
        f"{what} failed ({type(error).__name__}: {first_line(error)}). "
        "Install or mend that package; `pip check` lists versions that conflict."
    )


def first_line(error: BaseException) -> str:
    """The gist of another library's error. Not for errors that may quote a record."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
