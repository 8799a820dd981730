"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from probes._common.errors import InputError
from probes.version import __version__

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]
_EARLIER = "earlier"
_HALF_WRITTEN = ".half-written"
_CLUTTER = {"Thumbs.db", "desktop.ini", "lost+found", "__MACOSX"}


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn a failure to write under `place` into an error for the user."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers give the system's errors as text, in exceptions of their own.
        number = re.search(r"\(os error (\d+)\)", str(error))
        if not (number or isinstance(error, OSError)):
            raise
        cause = os.strerror(int(number[1])) if number else getattr(error, "strerror", error)
        raise InputError(
            f"{place}: cannot write there ({cause}). "
            "Choose a folder that you may write to and that has space."
        ) from error


def write_bytes(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    versions = {"probes": __version__}
    versions |= {name: metadata.version(name) for name in ("torch", "transformers")}
    stamped = {"format_version": FORMAT_VERSION, "versions": versions, **value}
    write_bytes(path, (to_json(stamped) + "\n").encode())


def to_json(value: Mapping[str, Any]) -> str:
    """A caller's options may be NumPy's numbers."""
    return json.dumps(value, indent=1, allow_nan=False, default=lambda number: number.item())


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """A file with a `format_version` that this release knows, and with these keys."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = stored["format_version"] > FORMAT_VERSION
        missing = [key for key in keys if key not in stored]
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}).") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is another program's ({error!r}).") from error
    if is_newer:
        raise InputError(
            f"{path} has format_version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade probes."
        )
    if missing:
        raise InputError(f"{path} is damaged, or is another program's: it has no {missing[0]!r}.")
    return stored


def slug(text: str) -> str:
    """Safe in a file's name on any system."""
    return re.sub(r"[^\w.]+", "-", text)[-60:].strip("-.")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def check_out(out: PathLike | None, *, overwrite: bool) -> set[str]:
    """Raise now whatever would go wrong when the results are written. Returns what is there."""
    if out is None:
        return set()
    folder = Path(out)
    with writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        names = os.listdir(folder) if folder.exists() else []
    present = {name for name in names if not is_clutter(name)} - {_EARLIER}
    if present and not overwrite and not (folder / _HALF_WRITTEN).exists():
        raise InputError(
            f"{folder} is not empty. Choose another --out, or pass --overwrite, "
            f"which moves earlier results to {folder / _EARLIER}."
        )
    return present


@contextmanager
def replacing(folder: Path, results: set[str]) -> Iterator[None]:
    """While `results` are written. If that is cut short, the same command may simply run again."""
    write_bytes(folder / _HALF_WRITTEN, b"")
    move_aside(folder, results)
    yield
    (folder / _HALF_WRITTEN).unlink(missing_ok=True)


def move_aside(folder: Path, results: set[str]) -> None:
    """Move those of `results` that are in the folder out of the way: nothing is deleted."""
    if earlier := check_out(folder, overwrite=True) & results:
        with writing(folder):
            places = (folder / _EARLIER / str(number) for number in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for name in earlier:
                (folder / name).rename(place / name)
