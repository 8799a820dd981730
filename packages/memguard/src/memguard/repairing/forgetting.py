"""`--forget`: from entries that name records or people to the records themselves."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from memguard._common.errors import InputError
from memguard._common.text import read_text
from memguard.auditing.dataset import Dataset

Entries = str | int | Iterable[str | int]

_RECORD = re.compile(r"(?:(?P<file>.+):)?(?P<unit>line|index):\s*(?P<number>\d{1,18})")
_FORMS = "line:N, index:N, FILE:line:N, person:ID or @list.txt"


def forget_entries(given: Entries) -> list[str]:
    """With those of any @list.txt in its place. A number is a record's index."""
    entries = []
    for entry in [given] if isinstance(given, str | int) else given:
        if hasattr(entry, "__index__"):
            entries.append(f"index:{entry}")
        elif not isinstance(entry, str):
            raise InputError(f"Each --forget must be one of {_FORMS}.")
        elif entry.startswith("@"):
            lines = map(str.strip, read_text(Path(entry[1:]).expanduser()).splitlines())
            if not (listed := [line for line in lines if line and not line.startswith("#")]):
                raise InputError(f"{entry[1:]} names nothing to forget. Write one entry a line.")
            entries += listed
        else:
            entries.append(entry.strip())
    # An entry may be somebody's id, so none is quoted.
    for number, entry in enumerate(entries, 1):
        if not (entry.startswith("person:") or _RECORD.fullmatch(entry)):
            raise InputError(f"--forget, entry {number}: it is not one of {_FORMS}.")
    return entries


def forgotten_records(entries: list[str], dataset: Dataset) -> set[bytes]:
    """Their identities, so that a record's exact copies go with it."""
    if not entries:
        return set()
    found: defaultdict[tuple[str, int], list[tuple[str | None, bytes]]] = defaultdict(list)
    for example, group in zip(dataset.corpus, dataset.groups, strict=True):
        source = example.source
        for key in (("line", source.line), ("index", source.position), ("person", group)):
            if key[1] is not None:
                found[key[0], key[1]].append((source.file, example.identity()))
    identities: set[bytes] = set()
    for number, entry in enumerate(entries, 1):
        place = f"--forget, entry {number}"
        if entry.startswith("person:"):
            if not dataset.group_numbers:
                raise InputError(f"{place}: say which field names the person, with --group-by.")
            group = dataset.group_numbers.get(entry.removeprefix("person:").strip())
            if group is None:
                raise InputError(f"{place}: no record is that person's. Spell the id as they do.")
            identities.update(identity for _, identity in found["person", group])
        elif match := _RECORD.fullmatch(entry):
            named = found[match["unit"], int(match["number"])]
            named = [one for one in named if _is_file(one[0], match["file"])]
            if not named:
                raise InputError(
                    f"{place}: no record starts there. Name it as an audit does: by its first "
                    "line, counted from 1, or by its index, counted from 0."
                )
            if match["file"]:  # 2024/may.csv ends in may.csv, which may be another file
                longest = max((file or "" for file, _ in named), key=len)
                named = [one for one in named if one[0] == longest]
            if len({file for file, _ in named}) > 1:
                raise InputError(f"{place}: several files have such a record. Write FILE:line:N.")
            identities.update(identity for _, identity in named)
    return identities


def _is_file(file: str | None, named: str | None) -> bool:
    """A folder's files are known by their paths within it, which a longer path ends in."""
    if named is None or file is None:
        return named is None
    return f"{os.sep}{os.path.normpath(named)}".endswith(os.sep + os.path.normpath(file))
