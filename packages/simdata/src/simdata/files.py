"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simdata._common.errors import InputError

FORMAT_VERSION = 1
_EARLIER = "earlier"
_CLUTTER = {"Thumbs.db", "desktop.ini", "lost+found"}


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn a failure to write under `place` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{place}: cannot write there ({error.strerror}). Free some space, or choose a folder "
            "that you may write to."
        ) from error


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Several jobs may write the same bytes to one path at once, so each has its own temporary."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")
    with writing(path.parent):
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        except FileNotFoundError:
            if not path.exists():  # or else another job finished first, and swept up
                raise
        finally:
            temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1) + "\n").encode())


def sweep(folder: Path, finished: Iterable[str]) -> None:
    """Remove the temporaries that killed runs left of files that are now whole."""
    names = set(finished)
    for temporary in folder.glob(".*.tmp"):
        if temporary.name[1:].rsplit(".", 2)[0] in names:
            temporary.unlink(missing_ok=True)


def contents(folder: Path) -> set[str]:
    with writing(folder):
        names = os.listdir(folder) if folder.exists() else []
    return {name for name in names if not name.startswith(".")} - _CLUTTER


def claim(folder: Path, results: Iterable[str], *, overwrite: bool) -> None:
    """Make the folder. With `overwrite`, earlier `results` move aside: nothing is deleted."""
    present = contents(folder)
    if present and not overwrite:
        raise not_empty(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if earlier := present.intersection(results):
            places = (folder / _EARLIER / str(number) for number in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for name in earlier:
                (folder / name).rename(place / name)


def not_empty(folder: Path) -> InputError:
    return InputError(
        f"{folder} is not empty. Choose another --out, or pass --overwrite, "
        f"which moves earlier results to {folder / _EARLIER}."
    )
