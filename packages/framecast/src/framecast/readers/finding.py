"""From what the user gives as DATA to examples with parsed fields."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from framecast._common.errors import InputError, note, unknown
from framecast.codecs.footage import Excerpt
from framecast.example import Example
from framecast.problems import Problems
from framecast.readers import folders, hub, manifests, published, scenes, tables
from framecast.readers.columns import examples_of
from framecast.readers.options import Options
from framecast.readers.places import Finder, listed, split_named
from framecast.tasks.task import Task, parsed

Data = Any
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_SPREADSHEETS = (".xls", ".ods", ".numbers")
Batch = tuple[Iterable[Example], Finder]


def read_examples(task: Task, data: Data, options: Options) -> list[Example]:
    for name in options.columns:
        if name not in task.columns:
            raise unknown(f"{task.name} column", name, task.columns)
    examples, problems, unlabelled = [], Problems(), 0
    unused: list[int] = []
    for raw, find in _batches(task, data, options):
        records = list(raw)
        # Benchmarks publish their test sets with the answers blanked.
        if blank := _without_answers(records, task):
            records, unlabelled = [e for e in records if e.split != "test"], unlabelled + blank
        for number, example in enumerate(records, 1):
            place = example.place or f"Example {number}"
            with problems.at(place):
                pieces = _pieces(task, replace(example, place=place), find)
                examples += pieces
                unused.append(_unused_frames(task, pieces))
        for path, name in list(find.searched.items())[:1]:
            note(f"{len(find.searched):,} files were found by name alone: {name} is {path}.")
        find.searched.clear()
    problems.raise_any()
    if any(unused):
        note(f"{sum(unused):,} frames lie in no run of {task.answer.most_frames}, and are unused.")
    if unlabelled:
        note(f"{unlabelled:,} test records have no answers, and are left out.")
    if not examples:
        raise InputError(f"{name_of(data)} holds no examples of {task.name}.")
    if options.group_by and not options.may_lack_group and not any(e.group for e in examples):
        raise InputError(f"{name_of(data)} has no {options.group_by} to group by.")
    return examples


def name_of(data: Data) -> str:
    """Without its folders, which would go wherever a report or an export goes."""
    return Path(os.path.abspath(data)).name if isinstance(data, str | Path) else "the data"


def _unused_frames(task: Task, pieces: list[Example]) -> int:
    value = pieces[0].fields[task.answer.field]
    is_video = isinstance(value, Excerpt)
    return max(0, value.length - len(pieces) * task.answer.most_frames) if is_video else 0


def _without_answers(records: list[Example], task: Task) -> int:
    answers = [e.fields.get(task.columns[-1]) for e in records if e.split == "test"]
    return len(answers) if all(map(_is_blank, answers)) else 0


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, float):
        return cell != cell
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _pieces(task: Task, example: Example, finder: Finder) -> list[Example]:
    find = functools.partial(finder, split=example.split)
    fields, name = parsed(task.codecs, example.fields, find), task.answer.field
    split = example.split and split_named(example.split)
    if example.split and not split:
        raise InputError(f"the split must be train, val or test, not {example.split!r}.")
    pieces = task.answer.pieces(fields[name])
    return [replace(example, fields=fields | {name: piece}, split=split) for piece in pieces]


def _batches(task: Task, data: Data, options: Options) -> Iterator[Batch]:
    suffixes = frozenset().union(*(codec.suffixes for codec in task.codecs))
    finders: dict[Path, Finder] = {}

    def finder(folder: Path) -> Finder:
        folder = options.media or folder
        return finders.setdefault(folder, Finder(folder, suffixes, searches=True))

    here = finder(Path()) if options.media else Finder(Path())
    if task.reader is None and hub.is_dataset(data):
        yield hub.dataset_examples(data, task.columns, options), here
    elif not isinstance(data, str | Path):
        yield _given(data, task, options), here
    elif not (path := Path(data).expanduser()).exists():
        raise InputError(f"{path}: there is no such file or folder.")
    elif task.reader is not None:
        folder = path if path.is_dir() else path.parent
        yield _given(task.reader(path), task, options), finder(folder)
    elif found := manifests.tables_in(path, task, options):
        for table, split in published.one_tgif_task(found):
            rows = tables.rows_of(table, task.columns, options)
            examples = list(examples_of(rows, task.columns, options, split))
            if not examples:
                note(f"{table} has no records.")
            yield published.by_source_video(examples), finder(table.parent)
    else:
        yield _laid_out(path, task, options), here


def _given(data: Data, task: Task, options: Options) -> Iterator[Example]:
    parts: Mapping[Any, Any] = data if isinstance(data, Mapping) else {"": data}
    for part, items in parts.items():
        if part and not split_named(str(part)):
            raise unknown("split", part, ("train", "val", "test"))
        is_data_frame = hasattr(items, "iloc") and hasattr(items, "columns")
        records = items.to_dict("records") if is_data_frame else items
        if isinstance(records, str) or not isinstance(records, Iterable):
            wanted = f"The {part} split must" if part else "Data must be a path, or"
            raise InputError(f"{wanted} hold examples; got {type(items).__name__}.")
        for number, item in enumerate(records, 1):
            place = f"{part} example {number}".strip().capitalize()
            if isinstance(item, Example):
                yield replace(item, place=item.place or place, split=item.split or part or None)
            else:
                yield from examples_of([(place, item)], task.columns, options, part or None)


def _laid_out(path: Path, task: Task, options: Options) -> Iterable[Example]:
    if path.name.lower().endswith(_ARCHIVES) and path.is_file():
        raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as xlsx or CSV, and give that.")
    if scenes.is_scenes(path):
        return scenes.scene_examples(path, task)
    if idx := list(filter(published.is_idx_images, listed(path) if path.is_dir() else [path])):
        return (example for images in idx for example in published.idx_examples(images))
    if path.is_file():
        if len(task.columns) > 1:
            raise InputError(f"{path} has no answers. Give a folder, or a table such as a CSV.")
        return [Example({task.columns[0]: path}, str(path))]
    if "boxes" in task.columns:
        return published.tracked_sequences(path)
    if len(task.columns) > 2:
        raise InputError(
            f"{task.name} needs a table with {', '.join(task.columns)}: give its path."
        )
    return folders.media_examples(path, task, options)
