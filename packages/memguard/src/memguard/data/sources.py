"""Raw records from a file, a folder, a `datasets` data set or any Python collection."""

import itertools
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from natsort import natsorted

from memguard._common import tables
from memguard._common.errors import InputError, first_line, require
from memguard._common.json_tables import Outside
from memguard._common.tables import Table
from memguard._common.text import MAX_RECORD_CHARS, TooLongError, read_lines, suffix_of
from memguard.data.dataset_info import Description, descriptions_at
from memguard.data.layouts import KNOWN_FIELDS
from memguard.data.options import DataOptions, named_fields
from memguard.data.tasks import HUB_SETS
from memguard.data.tokens import Source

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


_NOTES_SHOWN = _FILES_SHOWN = 12
_CONVERT = (
    f"Save its text as one of {', '.join(SUFFIXES)}, outside hidden folders and those of audits"
)

Records = str | os.PathLike[str] | Iterable[Any]
# Is told the place and the fields of what a file holds outside its records.
Beside = Callable[[Source, dict[str, Any]], None]


class RecordSource:
    """Can be read any number of times, and copies nothing to disk."""

    def __init__(self, records: Records, options: DataOptions) -> None:
        self.name = "the records"
        self._notes: dict[str, None] = {}
        self.files: dict[str, Path] = {}
        # The files that have been read as tables, each of which knows its form.
        self.tables: dict[str, Table] = {}
        # Sentences on whole files and splits that are not read.
        self.unread: list[str] = []
        self.set_aside: list[str] = []
        self.used_globs: set[str] = set()
        # By the name of the file or stream that each describes.
        self.descriptions: dict[str | None, Description] = {}
        self._streams: dict[str, Iterable[Any]] = {}
        self._options = options
        self._has_splits = False
        self._collection: Iterable[Any] = ()
        if isinstance(records, str | os.PathLike):
            self._locate(os.fspath(records))
            self.rereadable: Records = records
        else:
            self._collection = self._rereadable(records)
            self.rereadable = self._collection if isinstance(records, Iterator) else records
        if options.split != "train" and not self._has_splits:
            self.note(f"{self.name} has no splits, so all of it was read, not {options.split!r}.")
        if options.max_records:
            self.note(f"At most the first {options.max_records:,} records were read.")

    def __iter__(self) -> Iterator[tuple[Source, Any]]:
        return self.read()

    def read(self, beside: Beside | None = None) -> Iterator[tuple[Source, Any]]:
        return itertools.islice(self.whole(beside), self._options.max_records)

    def whole(self, beside: Beside | None = None) -> Iterator[tuple[Source, Any]]:
        """Every record, whatever `max_records` says."""

        def outside(name: str, line: int, fields: dict[str, Any]) -> None:
            if beside:
                beside(Source(name, 0, line), fields)

        for position, record in enumerate(self._collection):
            yield Source(None, position), record
        for name, stream in self._streams.items():
            yield from ((Source(name, position), record) for position, record in enumerate(stream))
        for name, path in self.files.items():
            position = -1
            records = self._read(name, path, partial(outside, name))
            for position, (line, record) in enumerate(records):
                yield Source(name, position, line), record
            if position < 0:
                self.note(f"{name} holds no records.")

    def _locate(self, name: str) -> None:
        path = Path(name).expanduser()
        if descriptions := descriptions_at(name):
            self._follow(descriptions)
            if os.path.isdir(path):
                self._account_for_others(path, described=True)
        elif os.path.isdir(path):
            if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
                self._collection = self._from_datasets(name, saved=True)
                self._account_for_others(path, described=False)
            else:
                self.files = self._list(path)
        elif os.path.isfile(path):
            if suffix_of(path) not in SUFFIXES:
                raise InputError(
                    f"{path}: not a kind of file that memguard reads. "
                    f"Save it as one of {', '.join(SUFFIXES)}."
                )
            if ignoring(self._options.ignore, path.name, path):
                raise InputError(f"{path}: --ignore sets this file aside, which leaves no data.")
            self.files = {path.name: path}
        elif name in HUB_SETS:
            self._collection = self._from_datasets(*HUB_SETS[name], saved=False)
        elif suffix_of(path) in SUFFIXES:
            raise InputError(f"{path}: no such file. Check the path.")
        elif re.fullmatch(r"[\w-]+/[\w.-]+", name) and not path.parent.exists():
            self._collection = self._from_datasets(name, saved=False)
        else:
            # Not echoed: a lone string given from Python may be a record, not a path.
            raise InputError(
                "The data's path does not exist. Give a file, a folder, a hub data set "
                "(owner/name) or, from Python, a list of records."
            )
        self.name = name

    def _list(self, folder: Path) -> dict[str, Path]:
        listing = list_folder(folder, self._options.ignore)
        if not listing.readable:
            besides = ", but for those that --ignore sets aside" * bool(listing.ignored)
            raise InputError(f"{folder}: no file in it ends in {', '.join(SUFFIXES)}{besides}.")
        self._account_for(listing)
        return listing.readable

    def _account_for_others(self, folder: Path, *, described: bool) -> None:
        """The files that lie beside a saved data set, or that a description does not name."""
        listing = list_folder(folder, self._options.ignore)
        read = {path.resolve() for path in self.files.values()}
        others = [name for name, path in listing.readable.items() if path.resolve() not in read]
        self.unread += unread_files(others, "Audit it by its own path")
        if not described:
            listing.unread = [name for name in listing.unread if not name.endswith(".arrow")]
        self._account_for(listing)

    def _account_for(self, listing: Listing) -> None:
        self.unread += unread_files(listing.unread, _CONVERT)
        for glob, names in listing.ignored.items():
            more = f" and {len(names) - _FILES_SHOWN:,} more" * (len(names) > _FILES_SHOWN)
            self.set_aside.append(
                f"Set aside by --ignore: {', '.join(names[:_FILES_SHOWN])}{more}."
            )
            self.used_globs.add(glob)
        if count := listing.about_data:
            self.note(f"READMEs, licences, pictures and the like, which were not read: {count}.")

    def _follow(self, descriptions: list[Description]) -> None:
        for description in descriptions:
            found: dict[str, Path] = {}
            if (path := description.path) is None:
                self._streams[description.name] = description.stream()
                self.descriptions[description.name] = description
            elif path.is_dir():
                found = self._list(path)
            elif suffix_of(path) in SUFFIXES:
                found = {path.name: path}
            else:
                raise description.error(f"save its file as one of {', '.join(SUFFIXES)}")
            for name, file in found.items():
                # Two entries may read one file by different columns.
                self.files[f"{description.name}/{name}"] = file
                self.descriptions[f"{description.name}/{name}"] = description
            for note in description.notes:
                self.note(note)

    def _from_datasets(self, name: str, config: str | None = None, *, saved: bool) -> Iterable[Any]:
        datasets = require("datasets", f"Reading {name}")
        try:
            # Streaming keeps a copy of the text out of the library's cache.
            loaded = (
                datasets.load_from_disk(name)
                if saved
                else datasets.load_dataset(name, config, streaming=True)
            )
        except Exception as error:
            raise InputError(
                f"{name}: not a file, and it did not load as a data set ({first_line(error)})."
            ) from error
        return self._rereadable(loaded)

    def _rereadable(self, records: Any) -> Iterable[Any]:
        if isinstance(records, Mapping):
            if all(hasattr(part, "column_names") for part in records.values()):
                return self._split(records)
            columns = list(records.values())
            if any(isinstance(column, str) or not hasattr(column, "__len__") for column in columns):
                raise InputError("A single record was given. Put it in a list.")
            if len({len(column) for column in columns}) > 1:
                raise InputError("The columns differ in length. Give one value for each record.")
            return [dict(zip(records, row, strict=True)) for row in zip(*columns, strict=True)]
        if hasattr(records, "itertuples"):
            return list(records.to_dict("records"))
        if hasattr(records, "__iter__"):
            return list(records) if isinstance(records, Iterator) else records
        if hasattr(records, "__len__"):
            return _Indexed(records)
        raise InputError(f"Records must be a path or a collection, not {type(records).__name__}.")

    def _split(self, splits: Mapping[str, Iterable[Any]]) -> Iterable[Any]:
        split, self._has_splits = self._options.split, True
        if split not in splits:
            raise InputError(f"No split {split!r}. Choose one with --split: {', '.join(splits)}.")
        if len(splits) > 1:
            others = ", ".join(str(name) for name in splits if name != split)
            self.set_aside.append(f"Set aside by --split {split}: the splits {others}.")
        return splits[split]

    def _read(self, name: str, path: Path, outside: Outside) -> Iterator[tuple[int | None, Any]]:
        if suffix_of(path) == ".txt":
            return _read_text(read_lines(path, self.note), name, self._options.text_unit)
        named = named_fields(self._options)
        table = Table(
            path,
            [[field] for field in named] or [["text", *KNOWN_FIELDS]],
            known=KNOWN_FIELDS.union(*(field.split(".") for field in named)),
            name=name,
            note=self.note,
        )
        table = self.tables.setdefault(name, table)
        return ((row.line, row.record) for row in table.read(outside))

    def note(self, note: str) -> None:
        self._notes[note] = None

    @property
    def notes(self) -> list[str]:
        """Each of a folder's many files may have one."""
        notes = list(self._notes)
        more = len(notes) - _NOTES_SHOWN
        return notes if more <= 1 else [*notes[:_NOTES_SHOWN], f"Further notes on files: {more:,}."]


class _Indexed:
    """A map-style data set, which need not raise IndexError at its end."""

    def __init__(self, records: Any) -> None:
        self._records = records

    def __iter__(self) -> Iterator[Any]:
        return (self._records[index] for index in range(len(self._records)))


def _read_text(lines: Iterable[str], name: str, unit: str) -> Iterator[tuple[int, str]]:
    held: list[str] = []
    first, size = 1, 0
    for number, line in enumerate(lines, 1):
        if line.strip() or (unit == "file" and held):
            first, size = (first, size + len(line)) if held else (number, len(line))
            if held and size > MAX_RECORD_CHARS:
                raise TooLongError(f"{name}, line {first}")
            held.append(line)
        if held and (unit == "line" or (unit == "paragraph" and not line.strip())):
            yield first, "".join(held).rstrip("\r\n")
            held = []
    if held:
        yield first, "".join(held).rstrip("\r\n")
