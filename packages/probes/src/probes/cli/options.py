"""The flags that commands share, and their text turned into the API's values."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from probes._common.errors import InputError
from probes.features import options as extraction

_FEATURES, _CONTROLS = "Features", "Controls"
_MODEL_HELP = (
    "A Hugging Face name, NAME@REVISION or folder; a GloVe or word2vec text file; or a folder with "
    "train.npy, dev.npy and test.npy. Several make a sweep."
)
_CONTROL_HELP = "Any of random-weights, control-task, description-length and erasure, with commas."


def _feature(text: str, default: str | bool = True) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel=_FEATURES)


Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP)]
Model = Annotated[str, typer.Argument(help="A Hugging Face name, NAME@REVISION or folder.")]
Train = Annotated[Path, typer.Option(help="The file to train on.")]
Dev = Annotated[Path, typer.Option(help="The file that makes every choice.")]
Test = Annotated[Path, typer.Option(help="The file to score on.")]
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Move earlier results aside.")]
Seed = Annotated[int, typer.Option(help="Decides every random choice.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1, ...")]
Probe = Annotated[
    Literal["linear", "mlp"], typer.Option(help="mlp has one ReLU layer of model width.")
]
Seeds = Annotated[
    int | None, typer.Option(help="Runs of each probe.", show_default="the protocol's")
]
Example = Annotated[int | None, typer.Option(help="The test sentence to draw, from 1.")]
Label = Annotated[str | None, typer.Option(help="The column of labels.")]
TextColumn = Annotated[str | None, typer.Option(help="The column of text, in CSV or JSONL.")]
FunctionTags = Annotated[bool, typer.Option("--function-tags", help="Keep NP-SBJ apart from NP.")]
KeepOverlap = Annotated[
    bool,
    typer.Option("--keep-overlap", help="Score what an earlier split has too, as papers do."),
]
Controls = Annotated[list[str] | None, typer.Option(help=_CONTROL_HELP, rich_help_panel=_CONTROLS)]
RandomWeights = Annotated[
    list[str] | None,
    typer.Option(help="random-weights is the only one here.", rich_help_panel=_CONTROLS),
]
Vectors = Annotated[
    Path | None, typer.Option(help="Static word vectors to probe too.", rich_help_panel=_CONTROLS)
]
Layers = Annotated[str | None, _feature("Such as 0,4,8-12 or -1. 0 is the embeddings.", "all")]
Dtype = Annotated[
    extraction.Dtype,
    _feature("To run and store in. auto is bfloat16 where the hardware has it."),
]
Pooling = Annotated[
    extraction.Pooling,
    _feature("Of a word's pieces. auto is mean, or last for a decoder."),
]
Feed = Annotated[
    extraction.Feed,
    _feature("The surface text, or the words with spaces between."),
]
SkipLong = Annotated[
    bool,
    typer.Option(
        "--skip-long", help="Leave out sentences too long for the model.", rich_help_panel=_FEATURES
    ),
]
Cache = Annotated[Path | None, _feature("The folder for features.", "~/.cache/probes")]


def for_api(given: dict[str, Any]) -> dict[str, Any]:
    """Flags that were not given are left to the API's defaults."""
    values = {name: value for name, value in given.items() if value is not None}
    for name in values.keys() & {"layers", "ranks", "shots"}:
        values[name] = _numbers(name, values[name])
    if "levels" in values:
        values["levels"] = values["levels"].replace(",", " ").split()
    if "controls" in values:
        values["controls"] = " ".join(values["controls"]).replace(",", " ").split()
    return values


def _numbers(name: str, text: str) -> list[int]:
    numbers: list[int] = []
    for part in text.replace(",", " ").split() or [""]:
        found = re.fullmatch(r"(-?[0-9]{1,5})(?:-([0-9]{1,5}))?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise InputError(
                f"--{name} takes numbers and rising ranges, as in 1,4,8-12, not {text!r}."
            )
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers
