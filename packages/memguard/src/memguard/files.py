"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError

FORMAT_VERSION = 1
OWNER_ONLY = 0o600
# safetensors and tokenizers give the system's error only in words, and torch.save not at all.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
_TORCH_ERROR = re.compile(r"PytorchStreamWriter failed|inline_container.*unexpected pos")


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn a failure to write under `place` into an error for the user."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or (cause := _failure_to_write(error)) is None:
            raise
        raise InputError(
            f"{place}: cannot write there ({cause}). Make room and run the same command again, "
            "or choose a folder that you may write to."
        ) from error


def _failure_to_write(error: Exception) -> str | None:
    if isinstance(error, OSError):
        return os.strerror(error.errno) if error.errno else type(error).__name__
    if found := _RUST_ERROR.search(str(error)):
        return os.strerror(int(found[1]))
    return "the disk may be full" if _TORCH_ERROR.search(str(error)) else None


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` once the block ends well.

    A `private` file is readable by its owner alone from the moment that it exists.
    """
    temporary = path.with_name(f".{path.name}.tmp")
    with writing(path.parent):
        try:
            temporary.unlink(missing_ok=True)  # one that a crash left has a mode of its own
            temporary.touch(OWNER_ONLY if private else 0o666, exist_ok=False)
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def mode_like(original: Path | None) -> int:
    """For a copy: the original's mode if anyone can read that, and otherwise the owner's alone.

    The copy may get another group and other folders above it, so neither can be relied on.
    """
    if original is None:
        return OWNER_ONLY
    mode, folders = original.stat().st_mode, original.resolve().parents
    is_open = mode & stat.S_IROTH and all(f.stat().st_mode & stat.S_IXOTH for f in folders)
    return mode & 0o666 | OWNER_ONLY if is_open else OWNER_ONLY


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with replacing(path, private=private) as temporary:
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
