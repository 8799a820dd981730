"""The entries of `--public`: how they are written and checked."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from memguard._common.errors import InputError
from memguard._common.text import read_text

Entry = str | os.PathLike[str]
Entries = Entry | Iterable[Entry]

ROLES = ("system", "tools", "user", "assistant", "reasoning", "tool", "text")
_FORMS = "a file, a folder, field:NAME, role:NAME, pattern:REGEX or @list.txt"


def split_entry(entry: str) -> tuple[str, str]:
    """Its kind (field, role, pattern or file) and its value."""
    kind, colon, value = entry.partition(":")
    return (kind, value) if colon and kind in ("field", "role", "pattern") else ("file", entry)


def checked(entries: Entries, name: str = "--public") -> tuple[str, ...]:
    """Each entry once, with saved lists spelt out."""
    given = [entries] if isinstance(entries, str | os.PathLike) else entries
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise InputError(f"{name} must be a list of entries, each {_FORMS}.")
    found = []
    for number, entry in enumerate(given, 1):
        place = f"{name}, entry {number}"
        if not isinstance(entry, str | os.PathLike):
            # YAML reads `role: system` as a mapping.
            raise InputError(f"{place}: not a string. Give {_FORMS}, with no space after a colon.")
        if isinstance(entry, str) and entry.startswith("@"):
            found += _saved_list(Path(entry[1:]).expanduser())
        else:
            found.append(_checked(os.fspath(entry), place))
    return tuple(dict.fromkeys(found))


def from_anywhere(entry: str) -> str:
    """The same entry, whatever the working directory."""
    return os.path.abspath(os.path.expanduser(entry)) if split_entry(entry)[0] == "file" else entry


def _saved_list(path: Path) -> list[str]:
    lines = read_text(path).splitlines()
    entries = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            if line.startswith("@"):
                raise InputError(f"{path}, line {number}: a list cannot name another. Give both.")
            if split_entry(line)[0] == "file":
                line = str(path.parent / os.path.expanduser(line))
            entries.append(_checked(line, f"{path}, line {number}"))
    return entries


def _checked(entry: str, place: str) -> str:
    kind, value = split_entry(entry)
    if not value.strip():
        raise InputError(f"{place}: it names nothing. Give {_FORMS}.")
    if kind == "role" and value not in ROLES:
        raise InputError(f"{place}: no such role. Choose one of {', '.join(ROLES)}.")
    if kind == "pattern":
        try:
            re.compile(value)
        except (re.error, OverflowError, RecursionError):
            raise InputError(
                f"{place}: not a valid regular expression. "
                "Escape brackets and signs with a backslash."
            ) from None
    if kind == "file" and not os.path.exists(os.path.expanduser(value)):
        # Anything but a path may be the text itself, given by mistake.
        name = f" {value}" if re.fullmatch(r"[^\s@]+\.[a-z]{2,7}", value) else ""
        raise InputError(f"{place}: there is no such file or folder{name}. Give {_FORMS}.")
    return entry
