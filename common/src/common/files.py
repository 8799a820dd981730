"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

PathLike = str | os.PathLike[str]
OWNER_ONLY = 0o600
_CLUTTER = {"Thumbs.db", "desktop.ini", "lost+found", "__MACOSX"}
_REMEDY = "Make room and run the same command again, or choose a folder that you may write to."
# safetensors and tokenizers give the system's error only in words, and torch.save not at all.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
_TORCH_ERROR = re.compile(r"PytorchStreamWriter failed|inline_container.*unexpected pos")


def is_clutter(name: str) -> bool:
    """A hidden file, or one that an operating system leaves in any folder."""
    return name.startswith(".") or name in _CLUTTER


@contextmanager
def writing(place: Path, remedy: str = _REMEDY) -> Iterator[None]:
    """Turn a failure to write under `place` into an error for the user."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or (cause := _failure_to_write(error)) is None:
            raise
        raise InputError(f"{place}: cannot write there ({cause}). {remedy}") from error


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
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.unlink(missing_ok=True)  # one that a crash left has a mode of its own
            temporary.touch(OWNER_ONLY if private else 0o666, exist_ok=False)
            yield temporary
            sync(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Some file systems tell of a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def mode_like(original: Path | None) -> int:
    """For a copy: the original's mode if anyone can read that, and otherwise the owner's alone.

    The copy may get another group and other folders above it, so neither can be relied on.
    """
    if original is None:
        return OWNER_ONLY
    mode, folders = original.stat().st_mode, original.resolve().parents
    is_open = mode & stat.S_IROTH and all(f.stat().st_mode & stat.S_IXOTH for f in folders)
    return mode & 0o666 | OWNER_ONLY if is_open else OWNER_ONLY


def write_bytes(path: Path, data: bytes | memoryview, *, private: bool = False) -> None:
    with replacing(path, private=private) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    write_bytes(path, encoded(text), private=private)


def encoded(text: str) -> bytes:
    """A file name that is not valid Unicode must not cost the user a report."""
    return text.encode(errors="backslashreplace")
