"""Which of a folder's tables list its examples. One that is passed over gets a note."""

from pathlib import Path

from framecast._common.errors import InputError, note
from framecast.readers import scenes, tables
from framecast.readers.options import Options
from framecast.readers.places import listed, split_named, split_within
from framecast.tasks.task import Task

_MANIFEST_NAMES = ("metadata", "manifest", "labels", "annotations", "data")


def tables_in(path: Path, task: Task, options: Options) -> list[tuple[Path, str | None]]:
    """A table; or a folder's tables that are named for splits, or else its manifests."""
    if path.is_file():
        return [(path, None)] if tables.is_table(path) or path.suffix == ".txt" else []
    if scenes.is_scenes(path):
        return []
    beside = [entry for entry in listed(path) if entry.is_file() and tables.is_table(entry)]
    named = [(table, split) for table in beside if (split := split_within(table.name))]
    within = [
        (table, split)
        for folder in listed(path)
        if folder.is_dir() and (split := split_named(folder.name))
        for table in listed(folder)
        if table.is_file() and tables.is_table(table)
    ]
    usual = [table for table in beside if table.name.lower().startswith(_MANIFEST_NAMES)]
    if len(beside) == 1 and not any(entry.is_dir() for entry in listed(path)):
        usual = beside
    chosen: list[tuple[Path, str | None]] = [*(named or within)]
    chosen = chosen or [(table, None) for table in usual[:1]]
    if chosen and _are_bystanders([table for table, _ in chosen], path, task, options):
        note(
            f"{chosen[0][0]} is not read: it has no {' or '.join(task.columns)}. "
            "If it lists the examples, name its columns with --column FIELD=NAME."
        )
        return []
    unread = [table for table in beside if table not in dict(chosen)]
    if {split for _, split in chosen} & {"val", "test"} and "train" not in dict(chosen).values():
        folders = [entry for entry in listed(path) if split_within(entry.name) == "train"]
        for other in (*unread, *folders):
            raise InputError(
                f"{path} has {chosen[0][0].name}, and no table named for train. Is {other.name} "
                "the training data? Give its own path, or list it in a table named train."
            )
    if unread:
        names = ", ".join(table.name for table in unread[:5]) + ", ..." * (len(unread) > 5)
        note(f"Tables in {path} that are not read: {names}. To read one, give its own path.")
    return chosen


def _are_bystanders(found: list[Path], folder: Path, task: Task, options: Options) -> bool:
    """Beside the media, such as a list of speakers or a download's record."""
    suffixes = task.inputs[0].suffixes
    has_media = any(path.is_dir() or path.suffix.lower() in suffixes for path in listed(folder))
    if options.columns or not has_media:
        return False
    return not any(tables.names_any(table, task.columns, options) for table in found)
