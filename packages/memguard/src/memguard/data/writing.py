"""Writing records back in the kind of file that they came from."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from memguard._common.errors import InputError
from memguard._common.files import OWNER_ONLY, mode_like, writing
from memguard._common.progress import progress_bar
from memguard.data.formats import write_like
from memguard.data.options import DataOptions
from memguard.data.sources import RecordSource
from memguard.example import Source

_FROM_MEMORY = "data.jsonl"


def check_apart(source: RecordSource, out: Path) -> None:
    """So that the original is neither moved aside nor read together with its copy."""
    target, original = out.resolve(), Path(source.name).expanduser().resolve()
    if source.descriptions:
        raise InputError(f"{source.name} only describes data. Give the data's own file.")
    if original.exists() and (
        target.is_relative_to(original) or original.is_relative_to(target / "data")
    ):
        raise InputError(f"{out} and {source.name} lie one inside the other. Choose another --out.")


def write_records(
    records: Iterable[tuple[Source, Any]],
    source: RecordSource,
    options: DataOptions,
    folder: Path,
    *,
    total: int,
) -> None:
    """Each to a file with the name and the form of its own."""
    with writing(folder), progress_bar("Writing", total) as advance:

        def counted(placed: Iterable[tuple[Source, Any]]) -> Iterator[Any]:
            for _, record in placed:
                yield record
                advance(1)

        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
        modes = {name: mode_like(path) for name, path in source.files.items()}
        is_open = bool(modes) and OWNER_ONLY not in modes.values()
        folder.mkdir(0o777 if is_open else 0o700, parents=True)
        for name, placed in itertools.groupby(records, key=lambda item: item[0].file):
            path = folder / PurePosixPath(name or _FROM_MEMORY)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(modes.get(str(name), OWNER_ONLY))
            end = "\n" if options.text_unit == "line" else "\n\n"
            write_like(source.tables.get(str(name)), counted(placed), path, text_end=end)
