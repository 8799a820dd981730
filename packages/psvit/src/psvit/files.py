"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from types import UnionType
from typing import Any

from psvit._common.errors import InputError
from psvit.version import __version__

FORMAT_VERSION = 1
_EARLIER = "earlier"
_CLUTTER = {"Thumbs.db", "desktop.ini", "lost+found", "__MACOSX"}


@contextmanager
def writing(
    place: Path, remedy: str = "Choose a folder that you may write to and that has space."
) -> Iterator[None]:
    """Turn a failure to write under `place` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{place}: cannot write there ({error.strerror}). {remedy}") from error


def write_bytes(path: Path, data: bytes) -> None:
    with _staged(path.parent, {path.name: data}):
        pass


def publish(folder: Path, results: Mapping[str, bytes], *, overwrite: bool) -> None:
    """All are on disk before any takes its name, so a full disk leaves the folder as it was."""
    check_folder(folder, overwrite=overwrite)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with _staged(folder, results):
        claim(folder, results, overwrite=overwrite)


@contextmanager
def _staged(folder: Path, contents: Mapping[str, bytes]) -> Iterator[None]:
    """Write under hidden names, which become the real ones as the block ends."""
    hidden = {name: folder / f".{name}.tmp" for name in contents}
    with writing(folder):
        try:
            for name, data in contents.items():
                with hidden[name].open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
            yield
            for name, path in hidden.items():
                path.replace(folder / name)
        finally:
            for path in hidden.values():
                path.unlink(missing_ok=True)


def stamped_json(value: Mapping[str, Any]) -> bytes:
    versions = {"psvit": __version__, "torch": metadata.version("torch")}
    stamped = {"format_version": FORMAT_VERSION, "versions": versions, **value}
    return (json.dumps(stamped, indent=1) + "\n").encode()


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_bytes(path, stamped_json(value))


def read_json(path: Path, **kinds: type | UnionType) -> dict[str, Any]:
    """A file with a `format_version` that this psvit knows, and these kinds of value."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = stored["format_version"] > FORMAT_VERSION
        missing = [key for key, kind in kinds.items() if not isinstance(stored.get(key), kind)]
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}).") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is another program's ({error!r}).") from error
    if is_newer:
        raise InputError(
            f"{path} has format_version {stored['format_version']}, and this psvit reads up to "
            f"{FORMAT_VERSION}. Upgrade psvit."
        )
    if missing:
        raise InputError(f"{path} is damaged: it has no valid {missing[0]!r}.")
    return stored


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def check_folder(folder: Path, *, overwrite: bool) -> set[str]:
    """Raise now whatever would go wrong later. Returns the names in the folder."""
    with writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        names = os.listdir(folder) if folder.exists() else []
    present = {name for name in names if not is_clutter(name)}
    if present - {_EARLIER} and not overwrite:
        raise InputError(
            f"{folder} is not empty. Choose another --out, or pass --overwrite, "
            f"which moves earlier results to {folder / _EARLIER}."
        )
    return present


def claim(folder: Path, results: Iterable[str], *, overwrite: bool) -> None:
    """Make the folder. With `overwrite`, earlier `results` move aside: nothing is deleted."""
    earlier = check_folder(folder, overwrite=overwrite).intersection(results)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if earlier:
            places = (folder / _EARLIER / str(number) for number in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for name in earlier:
                (folder / name).rename(place / name)
