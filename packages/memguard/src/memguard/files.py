"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memguard.errors import InputError

FORMAT_VERSION = 1


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn a failure to write under `place` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{place}: cannot write there ({error.strerror}). "
            "Choose a folder that you may write to and that has space."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` once the block ends well."""
    temporary = path.with_name(f".{path.name}.tmp")
    with writing(path.parent):
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        # A file name that is not valid Unicode must not cost the user a report.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def read_stored(place: str | os.PathLike[str], name: str, what: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON file `place`, or `place`/`name`. A wrong shape in the block is bad input."""
    path = stored_path(place, name)
    with reading(path, what):
        stored = json.loads(path.read_bytes())
        check_format(stored, path)
        yield stored


def stored_path(place: str | os.PathLike[str], name: str) -> Path:
    path = Path(place).expanduser()
    return path / name if path.is_dir() else path


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give {what}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or is not {what}.") from None


def check_format(stored: dict[str, Any], name: object) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{name} has format_version {stored['format_version']}, and this memguard reads up "
            f"to {FORMAT_VERSION}. Upgrade memguard."
        )
