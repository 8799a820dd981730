"""Which files of a folder hold records, in what order, and what else it holds."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from natsort import natsorted

from memguard._common import tables
from memguard._common.errors import InputError
from memguard._common.text import suffix_of

SUFFIXES = (*tables.SUFFIXES, ".txt")

# What version control, the hub's client, editors and operating systems leave behind.
_TOOL_FOLDERS = re.compile(
    r"\.(git|github|hg|svn|dvc|cache|huggingface|locks|no_exist|ipynb_checkpoints|idea|vscode"
    r"|unfinished)|__MACOSX|__pycache__"
)
_ABOUT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|data(set)?[_-]?(card|sheet)|(?-i:COPYING|NOTICE|CITATION|CHANGELOG))"
    r"((?-i:[_-][A-Z][A-Z\d.-]*?|[_-][a-z]{2}))?(\.(md|txt|rst|cff|bib|ya?ml))?"
    r"|dataset_(infos?|dict)\.json|\.git\w+|\.huggingface\.ya?ml|\.ds_store|thumbs\.db|desktop\.ini"
    r"|\._.*|~\$.*|\..*\.crc|.*\.(png|jpe?g|gif|webp|wav|mp3|flac|mp4)"
)
_AUDIT_FILES = ("report.json", "report.html", "actions.csv")
_FILES_NAMED = 3


@dataclass
class Listing:
    """Files by their names within the folder."""

    readable: dict[str, Path] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    # By the glob that names them.
    ignored: dict[str, list[str]] = field(default_factory=dict)
    # READMEs, licences, pictures and the like.
    about_data: int = 0


def list_folder(folder: Path, ignore: Collection[str] = ()) -> Listing:
    listing = Listing()
    for path, is_beside_report in natsorted(_walk(folder), key=lambda found: _sort_key(found[0])):
        name = path.relative_to(folder).as_posix()
        is_saved_state = path.name == "state.json" and any(path.parent.glob("*.arrow"))
        is_hidden = any(part.startswith(".") for part in name.split("/"))
        if glob := ignoring(ignore, name, path):
            listing.ignored.setdefault(glob, []).append(name)
        elif _ABOUT_DATA.fullmatch(path.name) or is_saved_state:
            listing.about_data += 1
        elif suffix_of(path) in SUFFIXES and not is_hidden and not is_beside_report:
            listing.readable[name] = path
        elif not path.is_file() or path.stat().st_size:
            listing.unread.append(name)
    return listing


def ignoring(ignore: Collection[str], name: str, path: Path) -> str | None:
    """The glob that names a file or a folder above it: within DATA, or as the shell would."""
    inner = PurePosixPath(name)
    places = [inner, *inner.parents[:-1]]
    whole = Path(os.path.abspath(path))
    outer = [whole, *whole.parents][: len(places)]
    for glob in (glob for glob in ignore if not glob.startswith("field:")):
        pattern = os.path.normpath(glob).replace(os.sep, "/")
        names = [*map(str, places), *(place.name for place in places)]
        if any(_fits(each, pattern) or _fits(each, pattern.removeprefix("**/")) for each in names):
            return glob
        if "/" in pattern and any(_fits(str(each), os.path.abspath(glob)) for each in outer):
            return glob
    return None


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def unread_files(names: list[str], remedy: str) -> Iterator[str]:
    """A sentence for each file, or one for many of a kind in a folder."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in names:
        path = PurePosixPath(name)
        kinds[str(path.with_name(f"*{path.suffix}")) if path.suffix else name].append(name)
    for glob, alike in kinds.items():
        # A glob would set aside the files that are read, too.
        is_many = len(alike) > _FILES_NAMED and suffix_of(Path(glob)) not in (*SUFFIXES, "")
        for name in [glob] if is_many else alike:
            what = f"{len(alike):,} files {name} were" if is_many else f"The file {name} was"
            yield (
                f"{what} not read. {remedy}. "
                f"If training did not use it, pass --ignore {shlex.quote(name)}."
            )


def _walk(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it lies in the folder of an audit, whose own files are left out."""

    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}).")

    visited, audits = set(), set()
    for parent, children, names in os.walk(folder, onerror=unreadable, followlinks=True):
        # A link back to a folder would repeat its records, as if they had been copied.
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        if ".unfinished" in children or {"report.json", "report.html"} <= set(names):
            audits.add(Path(parent))
        is_audit = not audits.isdisjoint([Path(parent), *Path(parent).parents])
        children[:] = sorted(name for name in children if not _TOOL_FOLDERS.fullmatch(name))
        for name in names:
            if not (is_audit and name in _AUDIT_FILES):
                yield Path(parent, name), is_audit and folder not in audits


def _sort_key(path: Path) -> str:
    """Stored hashes depend on this order, so natsort must not move an accented letter."""
    return os.fsencode(path.as_posix()).decode("ascii", "surrogateescape")
