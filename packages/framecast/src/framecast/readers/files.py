"""Walking folders, telling a split by its name, and finding the file that a record names."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from natsort import natsort_keygen, ns

from framecast._common.errors import InputError
from framecast._common.files import is_clutter

_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
_SPLIT_NAMES["t10k"] = "test"
natural = natsort_keygen(str, ns.IGNORECASE)  # a sort key that puts 2.png before 10.png


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(name.strip().lower())


def split_within(name: str) -> str | None:
    """From a name such as Train_frameqa_question.csv."""
    return next(filter(None, map(split_named, re.split(r"[\W_]+", name))), None)


def list_folder(folder: Path) -> list[Path]:
    try:
        return sorted((p for p in folder.iterdir() if not is_clutter(p.name)), key=natural)
    except OSError as error:
        raise InputError(f"{folder}: cannot read it ({error.strerror}).") from error


def walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder with its files, through links, and once."""
    waiting, visited = [root], set()
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) not in visited:
            visited.add(real)
            entries = {path: path.is_dir() for path in list_folder(folder)}
            waiting += [path for path in reversed(entries) if entries[path]]
            yield folder, [path for path in entries if not entries[path]]


class FileFinder:
    """A path is taken from `folder`. With `searches`, a file may lie deeper or lack its ending."""

    def __init__(
        self, folder: Path, suffixes: frozenset[str] = frozenset(), *, searches: bool = False
    ) -> None:
        self._folder, self._suffixes, self._searches = folder, suffixes, searches
        self.searched: dict[Path, str] = {}  # what was found that way, and for which name

    def __call__(self, name: str, split: str | None = None) -> Path:
        if not name.strip():
            raise InputError("the path is empty. Fill it in, or take the record out.")
        forms = dict.fromkeys((name, name.strip(), name.strip().replace("\\", "/")))
        for form in forms:
            if os.path.exists(path := self._folder / os.path.expanduser(form)):
                return path
        clean = list(forms)[-1]
        parts = Path(clean).parts
        if self._searches and parts and (found := self._moved(clean) or self._search(parts, split)):
            self.searched[found] = name
            return found
        remedy = "Correct the path, or give its folder with --media." * self._searches
        raise InputError(f"{self._folder / name.strip()} is missing. {remedy}".strip())

    def _moved(self, name: str) -> Path | None:
        """A whole path from another machine, by the longest end of it that is in the folder."""
        path = PureWindowsPath(name)  # which knows drives, and either kind of slash
        ends = (self._folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
        return next(filter(os.path.exists, ends), None) if path.root else None

    def _search(self, parts: tuple[str, ...], split: str | None) -> Path | None:
        found = [
            path
            for path in self._by_name.get(parts[-1], ())
            if path.parent.parts[len(path.parent.parts) + 1 - len(parts) :] == parts[:-1]
        ]
        folders = {path: path.relative_to(self._folder).parts[:-1] for path in found}
        found = [p for p in found if split and split in map(split_within, folders[p])] or found
        if len(found) > 1:
            raise InputError(f"{parts[-1]} could be {found[0]} or {found[1]}. Give its whole path.")
        return found[0] if found else None

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for _, paths in walk(self._folder):
            for path in paths:
                if path.suffix.lower() in self._suffixes:
                    index[path.name].append(path)
                    index[path.stem].append(path)
        return index
