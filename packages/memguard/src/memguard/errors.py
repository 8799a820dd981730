"""The error that bad input raises."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """Something the user can fix. The message gives place, cause and remedy, never record text."""


class UnfinishedError(RuntimeError):
    """A server stopped answering. Nothing was concluded, and the same call resumes."""


def require(package: str, purpose: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0].replace("_", "-")
        raise InputError(f"{purpose} needs the {name} package: pip install {name}") from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error. Not for errors that may quote a record."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
