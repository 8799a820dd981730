"""The command line's shared options, and those of the form NAME=VALUE."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from framecast._common.errors import InputError

TASK_HELP = (
    "text-classification, image-classification, audio-classification, video-classification, "
    "video-qa, tracking, colorization, or your own FILE.py."
)
DATA_HELP = "Class folders, a CSV, TSV or JSONL file, a simdata set, or a published layout."
Model = Annotated[str, typer.Argument(metavar="RUN", help="A run, an export or a hub name.")]
Inputs = Annotated[
    list[str],
    typer.Argument(help="Sentences or files. After a video, its question or first box: x,y,w,h."),
]
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Move earlier results aside.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1, ...")]
Preset = Annotated[Literal["tiny", "thesis"], typer.Option(help="tiny learns on a CPU.")]
Reader = Annotated[Literal["templates", "tesseract"], typer.Option(help="How words are read.")]
WhichTask = Annotated[str | None, typer.Option(help="One of the run's tasks, or your FILE.py.")]
Columns = Annotated[
    list[str] | None, typer.Option("--column", help="FIELD=NAME, such as text=review. Repeatable.")
]
GroupBy = Annotated[
    str | None, typer.Option(help="A column, or speaker: one value stays on one side of a split.")
]
Media = Annotated[Path | None, typer.Option(help="The folder of a table's files.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", help="NAME=VALUE, for a model, recipe or codec setting."),
]
UnusedSeed = Annotated[int, typer.Option("--seed", help="Answering draws no random numbers.")]
_FLAGS = ("task", "data", "out", "preset", "init", "columns", "group_by", "media", "device")


def named(flag: str, items: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (equals and name and value):
            raise InputError(f"{flag} takes NAME=VALUE, not {item!r}.")
        if name in found:
            raise InputError(f"{flag} names {name} twice.")
        found[name] = value
    return found


def settings(assignments: Iterable[str] | None, **flags: Any) -> dict[str, Any]:
    """`--set`, with those flags that the user gave."""
    found = {name: value for name, value in flags.items() if value is not None}
    for key, text in named("--set", assignments).items():
        name = key.lower().replace("-", "_")
        if name in (*_FLAGS, "reader", "overwrite"):
            raise InputError(f"{name} is not a setting. See --help for its own option.")
        try:
            found[name] = tomllib.loads(f"value = {text.lower()}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            found[name] = text
    return found
