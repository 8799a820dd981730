"""Which files of a folder hold records, and in what order."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from memguard.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")


def list_folder(folder: Path, note: Callable[[str], None]) -> dict[str, Path]:
    """By each file's name within the folder."""
    found = list(_walk(folder))
    readable = sorted(filter(_holds_data, found), key=_natural)
    if not readable:
        raise InputError(f"{folder}: no file in it ends in {', '.join(SUFFIXES)}.")
    if ignored := len(found) - len(readable):
        note(f"Files of other kinds, which were not read: {ignored}.")
    return {path.relative_to(folder).as_posix(): path for path in readable}


def _walk(folder: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}).")

    visited = set()
    for parent, children, names in os.walk(folder, onerror=unreadable, followlinks=True):
        is_output = ".unfinished" in children or {"report.json", "report.html"} <= set(names)
        # A link back to a folder would repeat its records, as if they had been copied.
        if is_output or (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))


def _holds_data(path: Path) -> bool:
    is_about_data = path.stem.lower() in ("readme", "license", "licence", "dataset_info")
    return suffix_of(path) in SUFFIXES and not is_about_data


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _natural(path: Path) -> list[str | int]:
    parts = re.split(r"(\d+)", path.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
