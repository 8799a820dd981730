"""The flags that several commands share, and their text as the API's values."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from probes._common.errors import InputError
from probes.features import options


def feature(text: str, *names: str, default: str | bool = True) -> Any:
    return Option(*names, help=text, show_default=default, rich_help_panel="Features")


def control(text: str) -> Any:
    return Option(help=text, rich_help_panel="Controls")


def own_split(text: str) -> Any:
    return Option(help=text, rich_help_panel="Your own splits")


_MODELS = (
    "A Hugging Face name, NAME@REVISION, folder or PEFT adapter; a GloVe or word2vec text file; or "
    "a folder with train.npy, dev.npy and test.npy. Several make a sweep."
)
_CONTROLS = "Any of random-weights, control-task, description-length and erasure, with commas."
_OVERLAP = "Also score what an earlier split has too, as published figures do."
_DTYPE = "To run the model in. auto is bfloat16 where the hardware supports it, else float32."
_POOLING = (
    "The tokens to read: one, their mean, or a chat's last turn or one role's turns. auto is mean, "
    "or last for a decoder on plain text."
)
_WORD_POOLING = "Which of a word's tokens to read. auto is mean, or last for a decoder."
_FEED = "text (auto) is the sentence as written, and words puts a space between all words."
Models = Annotated[list[str], Argument(metavar="MODEL...", help=_MODELS)]
Model = Annotated[str, Argument(help="A Hugging Face name, NAME@REVISION or folder.")]
Saved = Annotated[Path, Argument(metavar="RUN", help="The --out of `probes classify`.")]
Moved = Annotated[str | None, Option(help="Where the model is, if it has moved.")]
Dev = Annotated[Path, Option(help="The validation file, on which every choice is made.")]
Test = Annotated[Path, Option(help="The file to score on.")]
Out = Annotated[Path, Option(help="The folder to write to.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Move earlier results in --out aside.")]
Seed = Annotated[int, Option(help="Decides every random choice.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda, cuda:1, ...")]
Probe = Annotated[Literal["linear", "mlp"], Option(help="mlp adds a hidden layer of model width.")]
Seeds = Annotated[int | None, Option(help="How often to train each probe. 3, or 5 for thesis.")]
Example = Annotated[int | None, Option(help="The test sentence to draw, counting from 1.")]
Label = Annotated[str | None, Option(help="A table's column of labels.")]
TextColumn = Annotated[str | None, Option(help="A table's column of text or chats. A,B is a pair.")]
FunctionTags = Annotated[bool, Option("--function-tags", help="Keep NP-SBJ apart from NP.")]
KeepOverlap = Annotated[bool, Option("--keep-overlap", help=_OVERLAP)]
Controls = Annotated[list[str] | None, control(_CONTROLS)]
Dtype = Annotated[options.Dtype, feature(_DTYPE)]
TextPooling = Annotated[options.Pooling, feature(_POOLING)]
WordPooling = Annotated[options.WordPooling, feature(_WORD_POOLING)]
Feed = Annotated[options.Feed, feature(_FEED)]
SkipLong = Annotated[bool, feature("Leave out sentences too long for the model.", "--skip-long")]
Cache = Annotated[Path | None, feature("The folder for features.", default="~/.cache/probes")]


def split_flags(
    train: Annotated[Path, Option(help="The file to train on.")],
    dev: Dev,
    test: Test,
    keep_overlap: KeepOverlap = False,
) -> None: ...


def feature_flags(
    vectors: Annotated[Path | None, control("Static word vectors to probe too.")] = None,
    layers: Annotated[
        str | None, feature("Such as 0,4,8-12 or -1. 0 is the embeddings.", default="all")
    ] = None,
    dtype: Dtype = "auto",
    feed: Feed = "auto",
    skip_long: SkipLong = False,
    cache: Cache = None,
) -> None: ...


def run_flags(
    out: Out, seed: Seed = 0, device: Device = "auto", overwrite: Overwrite = False
) -> None: ...


def for_api(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags' text as the API's values. Those that were not given are left to its defaults."""
    values = {name: value for name, value in given.items() if value is not None}
    for name in values.keys() & {"layers", "ranks", "shots"}:
        values[name] = _numbers(name, values[name])
    if "strengths" in values:
        try:
            values["strengths"] = list(map(float, values["strengths"].replace(",", " ").split()))
        except ValueError:
            raise InputError("--strengths takes numbers with commas, such as -4,-1.5,4.") from None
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
            raise InputError(f"--{name} takes numbers and rising ranges (1,4,8-12), not {text!r}.")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers
