"""Writing results so that a crash leaves the old file or the new one."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import psvit
from framecast._common.errors import InputError
from framecast.version import __version__

FORMAT_VERSION = 1
_EARLIER = "earlier"
_CLUTTER = {"Thumbs.db", "desktop.ini", "lost+found", "__MACOSX"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


@contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{place}: cannot write there ({error.strerror}). "
            "Choose a folder that you may write to and that has space."
        ) from error


def check_folder(folder: Path, *, overwrite: bool) -> None:
    """Raise now whatever would go wrong after the work."""
    with writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        names = os.listdir(folder) if folder.exists() else []
    if not overwrite and any(not is_clutter(name) and name != _EARLIER for name in names):
        raise InputError(
            f"{folder} is not empty. Choose another --out, or pass --overwrite, "
            f"which moves earlier results to {folder / _EARLIER}."
        )


def move_aside(folder: Path, names: list[str]) -> None:
    with writing(folder):
        if earlier := [name for name in names if (folder / name).exists()]:
            places = (folder / _EARLIER / str(number) for number in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for name in earlier:
                (folder / name).rename(place / name)


def write_bytes(path: Path, data: bytes) -> None:
    with writing(path.parent), _staged(path, data) as temporary:
        temporary.replace(path)


@contextmanager
def _staged(path: Path, data: bytes) -> Iterator[Path]:
    temporary = path.with_name(f".{path.name}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def as_json(value: Any, indent: int | None = None) -> bytes:
    """A user's own codec or metrics may give NumPy's numbers, or any object."""

    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return (json.dumps(value, indent=indent, default=plain) + "\n").encode()


def write_report(folder: Path, name: str, results: Mapping[str, Any], page: str) -> None:
    """`name`.json and index.html. Earlier ones move aside, once both new ones are on the disk."""
    versions = {"framecast": __version__, "psvit": psvit.__version__}
    versions["torch"] = metadata.version("torch")
    header = {"format_version": FORMAT_VERSION, "versions": versions}
    contents = {
        f"{name}.json": as_json({**header, **results}, indent=1),
        "index.html": page.encode(errors="backslashreplace"),
    }
    with writing(folder), ExitStack() as stack:
        staged = {n: stack.enter_context(_staged(folder / n, x)) for n, x in contents.items()}
        move_aside(folder, list(staged))
        for file_name, temporary in staged.items():
            temporary.replace(folder / file_name)
