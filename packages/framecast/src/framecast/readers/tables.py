"""Tables to examples: which of a folder's tables to read, and which columns are the task's."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framecast._common.columns import TEXT_NAMES, column_named, text_column
from framecast._common.errors import InputError, note, unknown
from framecast._common.tables import SUFFIXES, Row, Table
from framecast._common.text import Note, suffix_of
from framecast.readers import layouts
from framecast.readers.files import list_folder, split_named, split_within
from framecast.tasks import Example, Task, columns_of

_MANIFEST_NAMES = ("metadata", "manifest", "labels", "annotations", "data")
ID = "<id>"  # the field of a record's id, which no task's column is called
_ID, _SPLIT = ("id", "idx", "index", "uid"), ("split", "subset")
_FILE = ("path", "file", "file_name", "filename", "file_path", "filepath")
# Unlike probes, framecast takes target before sentiment.
_LABEL = ("label", "labels", "class", "category", "target", "sentiment")
_ALIASES: Mapping[str, Sequence[str]] = {
    "text": TEXT_NAMES,
    "label": _LABEL,
    "labels": (*_LABEL, "tags"),
    "answer": ("label",),
    "image": ("img", "image_path", "picture", *_FILE),
    "audio": ("audio_path", "wav", "recording", *_FILE),
    "video": ("video_path", "video_filename", "gif_name", "clip", *_FILE),
    "boxes": ("box", "bbox", "bboxes", "groundtruth"),
}


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # the task's name to the data's
    group_by: str | None = None
    media: str | Path | None = None  # where a table's files are, if not beside it
    remembered: Mapping[str, str] = field(default_factory=dict)  # training's columns, tried first
    may_lack_group: bool = False  # as a later data set may, or one of several
    splits_speakers: bool = True  # of spoken digits. A run of 0.1.0 keeps its split by recording
    inputs_only: bool = False  # for `predict`: no answers, splits or groups, and a record's id

    def wanted(self, task: Task) -> list[str]:
        return columns_of(task.inputs) if self.inputs_only else task.columns


def find_tables(path: Path, task: Task, options: ReadOptions) -> list[tuple[Path, str | None]]:
    """With their splits: one table, a folder's tables named for splits, or else its manifest."""
    if path.is_file():
        return [(path, None)] if is_table(path) or suffix_of(path) == ".txt" else []
    if layouts.is_simdata(path):
        return []
    entries = list_folder(path)
    beside = [entry for entry in entries if entry.is_file() and is_table(entry)]
    named = [(table, split) for table in beside if (split := split_within(table.name))]
    within = [
        (table, split)
        for folder in entries
        if folder.is_dir() and (split := split_named(folder.name))
        for table in list_folder(folder)
        if table.is_file() and is_table(table)
    ]
    usual = [table for table in beside if table.name.lower().startswith(_MANIFEST_NAMES)]
    if len(beside) == 1 and not any(entry.is_dir() for entry in entries):
        usual = beside
    chosen: list[tuple[Path, str | None]] = [*(named or within)]
    chosen = chosen or [(table, None) for table in usual[:1]]
    if chosen and _are_unrelated([table for table, _ in chosen], path, task, options):
        note(
            f"{chosen[0][0]} is not read: it has no {' or '.join(options.wanted(task))}. "
            "If it lists the examples, name its columns with --column FIELD=NAME."
        )
        return []
    unread = [table for table in beside if table not in dict(chosen)]
    if {split for _, split in chosen} & {"val", "test"} and "train" not in dict(chosen).values():
        folders = [entry for entry in entries if split_within(entry.name) == "train"]
        for other in (*unread, *folders):
            raise InputError(
                f"{path} has {chosen[0][0].name}, and no table named for train. Is {other.name} "
                "the training data? Give its own path, or list it in a table named train."
            )
    if unread:
        names = ", ".join(table.name for table in unread[:5]) + ", ..." * (len(unread) > 5)
        note(f"Tables in {path} that are not read: {names}. To read one, give its own path.")
    return chosen


def _are_unrelated(tables: list[Path], folder: Path, task: Task, options: ReadOptions) -> bool:
    """They lie beside the media and have none of the task's columns, as a list of speakers."""
    suffixes, wanted = task.inputs[0].suffixes, options.wanted(task)
    has_media = any(p.is_dir() or p.suffix.lower() in suffixes for p in list_folder(folder))
    if options.columns or not has_media:
        return False
    for table in tables:
        place, row = next(read_rows(table, wanted, options, lambda _: None), ("", {}))
        if isinstance(row, Mapping) and match_columns(wanted, row, options, place):
            return False
    return True


def is_table(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES and not path.name.startswith("~$")  # Excel's lock file


def read_rows(
    path: Path, wanted: Sequence[str], options: ReadOptions, note: Note = note
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    suffix = suffix_of(path) if is_table(path) else ".csv"
    names = [_names_for(column, options) for column in wanted]
    table = Table(path, names, suffix=suffix, note=note)
    has_rows = options.inputs_only and suffix in (".csv", ".tsv", ".xlsx")
    return layouts.flat_rows(_noting_gaps(table, note) if has_rows else table, path)


def _noting_gaps(table: Table, note: Note) -> Iterator[Row]:
    """An empty row has no answer, so those after it would not line up if pasted beside it."""
    expected, gaps = 2, []
    for row in table:
        if (line := row.line or expected) > expected:
            gaps.append(line)
        cells = () if table.suffix == ".xlsx" else row.record.values()
        expected = line + 1 + sum(len(re.findall(r"\r\n?|\n", cell)) for cell in cells)
        yield row
    if gaps:
        note(
            f"{table.name}: rows with no record are skipped, first above line {gaps[0]}. "
            "Match answers to rows by their record or their id, and not by their order."
        )


def row_examples(
    rows: Iterable[tuple[str, Mapping[Any, Any]]],
    wanted: Sequence[str],
    options: ReadOptions,
    split: str | None,
) -> Iterator[Example]:
    """Rows with their places. A test record may lack the answer, as benchmarks publish them."""
    known = {}  # the columns found among each tuple of names
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(
                f"{place}: a record must have named fields. If it is a list, name its columns "
                f"by number, as in --column {wanted[0]}=0."
            )
        if (names := tuple(row)) not in known:
            columns = match_columns(wanted, names, options, place)
            split_column = column_named(names, () if options.inputs_only else _SPLIT, place)
            columns[ID] = column_named(names, _ID if options.inputs_only else (), place)
            known[names] = columns, split_column, _group_column(names, options, place)
        columns, split_column, group_column = known[names]
        own, group = _cell_text(row, split_column), _cell_text(row, group_column)
        if own and not split_named(own):
            raise InputError(
                f"{place}: the split must be train, val or test, not {own!r}. "
                f"Correct it, or rename the column {split_column}."
            )
        its_split = split_named(own) or split
        may_lack_answer = its_split == "test" and len(wanted) > 1 and not options.inputs_only
        for column in wanted[:-1] if may_lack_answer else wanted:
            if column not in columns:
                is_bare = len(names) == len(wanted) == 1
                header = f" If the file has no header, add {column} as its first line." * is_bare
                raise InputError(
                    f"{place}: there is no {options.columns.get(column, column)} among "
                    f"{', '.join(map(str, names))[:300]}. Name it with --column {column}=NAME."
                    + header
                )
        fields = {name: row[own] for name, own in columns.items() if own is not None}
        if ID in fields:
            fields[ID] = _cell_text(row, columns[ID]) or None
        yield Example(fields, place, its_split, group or None)


def match_columns(
    wanted: Sequence[str], names: Iterable[Any], options: ReadOptions, place: str
) -> dict[str, Any]:
    """The data's name for each wanted column that it has. No other column is ever an input."""
    names = list(names)
    found = {column: column_named(names, _names_for(column, options), place) for column in wanted}
    chosen = options.columns.get("text") or options.remembered.get("text")
    if "text" in wanted and not (chosen and column_named(names, [chosen], place) is not None):
        taken = {name for column, name in found.items() if column != "text"}
        free = (name for name in names if name not in taken)
        flag = "--column text=NAME"
        found["text"] = None if "text" in options.columns else text_column(free, place, flag)
    return {column: name for column, name in found.items() if name is not None}


def _names_for(column: str, options: ReadOptions) -> list[str]:
    if column in options.columns:
        return [options.columns[column]]
    return [options.remembered.get(column, column), column, *_ALIASES.get(column, ())]


def _group_column(names: Sequence[Any], options: ReadOptions, place: str) -> Any:
    found = column_named(names, [options.group_by], place) if options.group_by else None
    if options.group_by and found is None and not options.may_lack_group:
        raise unknown(f"column in {place} called", options.group_by, map(str, names))
    return found


def _cell_text(row: Mapping[Any, Any], column: Any) -> str:
    cell = None if column is None else row[column]  # pandas writes NaN for an empty one
    return "" if cell is None or cell != cell else str(cell).strip()
