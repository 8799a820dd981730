"""The error that bad input raises."""

import importlib
import traceback
from types import ModuleType


class InputError(ValueError):
    """Something the user can fix. The message gives place, cause and remedy, never record text."""


class UnfinishedError(RuntimeError):
    """A server stopped answering. Nothing was concluded, and the same call resumes."""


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
