"""From what the user gives as DATA to examples with parsed fields."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from framecast._common.errors import InputError, note, unknown
from framecast.codecs.video import Segment
from framecast.readers import folders, huggingface, layouts, tables
from framecast.readers.files import FileFinder, list_folder, split_named
from framecast.readers.tables import ReadOptions as ReadOptions
from framecast.tasks import Example, Task, columns_of, parse_inputs_of, parse_row

Data = Any
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_SPREADSHEETS = (".xls", ".ods", ".numbers")
_MOST_LISTED = 10
_Source = tuple[Iterable[Example], FileFinder]


class BadRecords:
    """Gathers the errors of many records, so that one message names them together."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._messages.append(str(error) if place in str(error) else f"{place}: {error}")

    def raise_any(self) -> None:
        count, lines = len(self._messages), self._messages[:_MOST_LISTED]
        if count > _MOST_LISTED:
            lines.append(f"and {count - _MOST_LISTED:,} more.")
        if count:
            heading = [f"{count:,} records cannot be used:"] if count > 1 else []
            raise InputError("\n  ".join([*heading, *lines]))


def read_examples(task: Task, data: Data, options: ReadOptions) -> list[Example]:
    examples, bad, unlabelled, unused = [], BadRecords(), 0, 0
    for raw, find in _sources(task, data, options):
        records = list(raw)
        answers = [e.fields.get(task.columns[-1]) for e in records if e.split == "test"]
        if all(map(_is_blank, answers)):  # as benchmarks publish their test sets
            records = [e for e in records if e.split != "test"]
            unlabelled += len(answers)
        for number, example in enumerate(records, 1):
            place = example.place or f"Example {number}"
            with bad.at(place):
                pieces = _parse_and_cut(task, replace(example, place=place), find)
                examples += pieces
                if isinstance(video := pieces[0].fields[task.answer.field], Segment):
                    unused += max(0, video.length - len(pieces) * task.answer.most_frames)
        _note_searches(find)
    bad.raise_any()
    if unused:
        note(
            f"{unused:,} frames are in no segment of {task.answer.most_frames}, and are unused. "
            "--set frames=N changes the length of a segment."
        )
    if unlabelled:
        note(f"{unlabelled:,} test records have no answers, and are left out.")
    if not examples:
        raise InputError(f"{data_name(data)} holds no examples of {task.name}.")
    if options.group_by and not options.may_lack_group and not any(e.group for e in examples):
        raise InputError(f"{data_name(data)} has no {options.group_by} to group by.")
    return examples


def read_inputs(
    task: Task, data: Data, options: ReadOptions
) -> list[tuple[Example, dict[str, Any]]]:
    """Every record in order, whatever its split and its answer. Each comes with its raw cells."""
    found, bad, shown = [], BadRecords(), (tables.ID, *columns_of(task.inputs))
    for raw, finder in _sources(task, data, replace(options, inputs_only=True)):
        for number, record in enumerate(raw, 1):
            place = record.place or f"Example {number}"
            find = functools.partial(finder, split=record.split)
            with bad.at(place):
                cells = {name: record.fields.get(name) for name in shown}
                found.append((Example(parse_inputs_of(task, record.fields, find), place), cells))
        _note_searches(finder)
    bad.raise_any()
    if not found:
        raise InputError(f"{data_name(data)} holds no input for {task.name}.")
    return found


def _note_searches(find: FileFinder) -> None:
    for path, name in list(find.searched.items())[:1]:
        note(f"{len(find.searched):,} files were found by name alone: {name} is {path}.")
    find.searched.clear()


def data_name(data: Data) -> str:
    """Without its folders, which would go wherever a report or an export goes."""
    return Path(os.path.abspath(data)).name if isinstance(data, str | Path) else "the data"


def _sources(task: Task, data: Data, options: ReadOptions) -> Iterator[_Source]:
    """The raw examples of each table or folder, with what finds the files that they name."""
    for name in options.columns:
        if name not in task.columns:
            raise unknown(f"{task.name} column", name, task.columns)
    wanted = options.wanted(task)
    suffixes = frozenset().union(*(codec.suffixes for codec in task.codecs))
    finders: dict[Path, FileFinder] = {}

    def finder(folder: Path) -> FileFinder:
        folder = folder if options.media is None else Path(options.media).expanduser()
        return finders.setdefault(folder, FileFinder(folder, suffixes, searches=True))

    here = FileFinder(Path()) if options.media is None else finder(Path())
    if task.reader is None and huggingface.is_dataset(data):
        yield huggingface.dataset_examples(data, wanted, options), here
    elif not isinstance(data, str | Path):
        yield _python_examples(data, task, options), here
    elif not (path := Path(data).expanduser()).exists():
        raise InputError(f"{path}: there is no such file or folder.")
    elif task.reader is not None:
        folder = path if path.is_dir() else path.parent
        yield _python_examples(task.reader(path), task, options), finder(folder)
    elif found := tables.find_tables(path, task, options):
        for table, split in layouts.one_tgif_task(found):
            rows = tables.read_rows(table, wanted, options)
            examples = list(tables.row_examples(rows, wanted, options, split))
            if not examples:
                note(f"{table} has no records.")
            yield layouts.by_source_video(examples), finder(table.parent)
    else:
        yield _path_examples(path, task, options), here


def _python_examples(data: Data, task: Task, options: ReadOptions) -> Iterator[Example]:
    parts: Mapping[Any, Any] = data if isinstance(data, Mapping) else {"": data}
    for part, items in parts.items():
        if part and not split_named(str(part)):
            raise unknown("split", part, ("train", "val", "test"))
        is_data_frame = hasattr(items, "iloc") and hasattr(items, "columns")
        records = items.to_dict("records") if is_data_frame else items
        if isinstance(records, str) or not isinstance(records, Iterable):
            wanted = f"The {part} split must" if part else "Data must be a path, or"
            raise InputError(f"{wanted} hold examples; got {type(items).__name__}.")
        prefix = f"{part} example".strip().capitalize()
        rows = ((f"{prefix} {number}", item) for number, item in enumerate(records, 1))
        # Plain records go on together, so that their columns are matched once.
        for are_examples, alike in itertools.groupby(rows, lambda row: isinstance(row[1], Example)):
            if are_examples:
                for place, x in alike:
                    yield replace(x, place=x.place or place, split=x.split or part or None)
            else:
                yield from tables.row_examples(alike, options.wanted(task), options, part or None)


def _path_examples(path: Path, task: Task, options: ReadOptions) -> Iterable[Example]:
    wanted = options.wanted(task)
    if path.name.lower().endswith(_ARCHIVES) and path.is_file():
        raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as xlsx or CSV, and give that.")
    if layouts.is_simdata(path):
        return layouts.simdata_examples(path, wanted, with_ood=options.inputs_only)
    if idx := list(filter(layouts.is_idx_images, list_folder(path) if path.is_dir() else [path])):
        return (
            x for one in idx for x in layouts.idx_examples(one, inputs_only=options.inputs_only)
        )
    if path.is_file():
        if len(wanted) > 1 or not task.inputs[0].suffixes:
            problem = "is not a table" if options.inputs_only else "has no answers"
            raise InputError(f"{path} {problem}. Give a folder, or a table such as a CSV.")
        return [Example({task.columns[0]: path}, str(path))]
    if "boxes" in task.columns:
        return layouts.tracking_examples(path)
    if len(task.columns) > 2:
        raise InputError(f"{task.name} needs a table with {', '.join(wanted)}. Give one.")
    return folders.folder_examples(path, task, options)


def _parse_and_cut(task: Task, example: Example, finder: FileFinder) -> list[Example]:
    find = functools.partial(finder, split=example.split)
    fields, name = parse_row(task.codecs, example.fields, find), task.answer.field
    split = example.split and split_named(example.split)
    if example.split and not split:
        raise InputError(f"the split must be train, val or test, not {example.split!r}.")
    pieces = task.answer.pieces(fields[name])
    return [replace(example, fields=fields | {name: piece}, split=split) for piece in pieces]


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, float):
        return cell != cell
    return cell is None or (isinstance(cell, str) and not cell.strip())
