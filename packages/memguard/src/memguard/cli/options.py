"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from memguard.data.options import Supervise, TextUnit
from memguard.tuning.recipe import Tune

_DATA, _TRAINING = "Reading the data", "Training"

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A hub name, a folder, a Trainer checkpoint or a PEFT adapter."
    ),
]
Data = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A JSONL, JSON, CSV, TSV, Parquet or text file, a folder of them, or a data set.",
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Start afresh in a used folder. Earlier results move aside."),
]
Seed = Annotated[int, typer.Option(help="Seeds every random choice.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, ...")]

TextField = Annotated[
    str | None,
    typer.Option(
        metavar="F",
        help="The field that holds the text, if that is unclear.",
        rich_help_panel=_DATA,
    ),
]
Template = Annotated[
    str | None,
    typer.Option(
        help="How a record is rendered: auto, plain, alpaca, chat, chatml, roles, a data set of "
        "the thesis, a Jinja file, or a format like 'Q: {question}\\nA: {answer}'.",
        rich_help_panel=_DATA,
    ),
]
Supervised = Annotated[
    Supervise | None,
    typer.Option(
        help="Which turns had a loss. An audit assumes all, and training takes the answers.",
        rich_help_panel=_DATA,
    ),
]
Instruction = Annotated[
    bool | None,
    typer.Option(
        "--instruction/--no-instruction",
        help="Keep the instruction (the default) or leave it out.",
        rich_help_panel=_DATA,
    ),
]
MaxLength = Annotated[
    int | None,
    typer.Option(help="The number of tokens at which a record is cut.", rich_help_panel=_DATA),
]
MaxRecords = Annotated[
    int | None, typer.Option(help="Read only the first so many.", rich_help_panel=_DATA)
]
Unit = Annotated[
    TextUnit | None,
    typer.Option(
        help="What makes one record in a .txt file; a line by default.", rich_help_panel=_DATA
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB|field:NAME",
        help="Set aside files, subfolders or a field that training did not use. Repeatable.",
        rich_help_panel=_DATA,
    ),
]
Date = Annotated[
    str | None,
    typer.Option(
        metavar="YYYY-MM-DD",
        help="The day of training, if the chat template prints it. Today by default.",
        rich_help_panel=_DATA,
    ),
]
Split = Annotated[
    str, typer.Option(help="The split to read from a data set.", rich_help_panel=_DATA)
]
Public = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ENTRY",
        help="What the model is meant to learn: a file or folder, field:NAME, role:NAME, "
        "pattern:REGEX or @list.txt. Repeatable.",
        rich_help_panel=_DATA,
    ),
]
HeldOut = Annotated[
    str | None,
    typer.Option(metavar="DATA", help="Records to measure quality on.", rich_help_panel=_DATA),
]

HeldOutSplit = Annotated[
    str | None, typer.Option(help="Hold out this split of the data set.", rich_help_panel=_DATA)
]

Tuned = Annotated[Tune, typer.Option(help="Which weights to train.", rich_help_panel=_TRAINING)]
TopLayers = Annotated[
    int, typer.Option(help="How many, with --tune top.", rich_help_panel=_TRAINING)
]
LoraRank = Annotated[int, typer.Option(help="With --tune lora.", rich_help_panel=_TRAINING)]
Epochs = Annotated[float, typer.Option(help="Passes over the data.", rich_help_panel=_TRAINING)]
LearningRate = Annotated[
    float | None, typer.Option(help="5e-5 by default, or 2e-4 for LoRA.", rich_help_panel=_TRAINING)
]
BatchSize = Annotated[int, typer.Option(help="Records a forward pass.", rich_help_panel=_TRAINING)]
Accumulation = Annotated[
    int, typer.Option(help="Forward passes a step.", rich_help_panel=_TRAINING)
]


def unescaped(template: str | None) -> str | None:
    """A shell passes \\n as two characters. A path has no braces, and keeps its backslashes."""
    if template is None or "{" not in template:
        return template
    return template.replace("\\n", "\n").replace("\\t", "\t")
