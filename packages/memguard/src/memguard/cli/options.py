"""Arguments and options that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from memguard.data.options import DataOptions, Supervise, TextUnit, options_for
from memguard.tuning.recipe import Tune


def panel(title: str | None) -> Any:
    """A maker of options that --help shows under this title."""

    def option(text: str, *flags: str, metavar: str | None = None) -> Any:
        return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=title)

    return option


_data, _training = panel("Reading the data"), panel("Training")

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
    str | None, _data("The field that holds the text, if that is unclear.", metavar="F")
]
Template = Annotated[
    str | None,
    _data(
        "How a record is rendered: auto, plain, alpaca, chat, chatml, roles, a data set of "
        "the thesis, a Jinja file, or a format like 'Q: {question}\\nA: {answer}'."
    ),
]
Supervised = Annotated[
    Supervise | None,
    _data("Which turns have a loss. By default all in an audit, and answers in training."),
]
Instruction = Annotated[
    bool | None,
    _data("Keep the instruction (the default) or leave it out.", "--instruction/--no-instruction"),
]
MaxLength = Annotated[int | None, _data("The number of tokens at which a record is cut.")]
MaxRecords = Annotated[int | None, _data("Read only this many records.")]
Unit = Annotated[TextUnit | None, _data("What makes one record in a .txt file; a line by default.")]
Ignore = Annotated[
    list[str] | None,
    _data(
        "Set aside files, subfolders or a field that training did not use. Repeatable.",
        metavar="GLOB|field:NAME",
    ),
]
Date = Annotated[
    str | None,
    _data(
        "The day of training, if the chat template prints it. Today by default.",
        metavar="YYYY-MM-DD",
    ),
]
Split = Annotated[str, _data("The split to read from a data set.")]
Public = Annotated[
    list[str] | None,
    _data(
        "What the model is meant to learn: a file or folder, field:NAME, role:NAME, "
        "pattern:REGEX or @list.txt. Repeatable.",
        metavar="ENTRY",
    ),
]
HeldOut = Annotated[str | None, _data("Records to measure quality on.", metavar="DATA")]

HeldOutSplit = Annotated[str | None, _data("Hold out this split of the data set.")]

Tuned = Annotated[Tune, _training("Which weights to train.")]
TopLayers = Annotated[int, _training("Layers to train, with --tune top.")]
LoraRank = Annotated[int, _training("The rank, with --tune lora.")]
Epochs = Annotated[float, _training("Passes over the data.")]
LearningRate = Annotated[float | None, _training("5e-5 by default, or 2e-4 for LoRA.")]
BatchSize = Annotated[int, _training("Records a forward pass.")]
Accumulation = Annotated[int, _training("Gradient accumulation steps.")]


def given(context: typer.Context, kind: Any) -> dict[str, Any]:
    """The options that have a value, and the name of a field of the dataclass `kind`."""
    values = {field.name: context.params.get(field.name) for field in fields(kind)}
    return {name: value for name, value in values.items() if value not in (None, (), [])}


def data_options(context: typer.Context, model: str | None = None) -> DataOptions:
    """Those that were given, over any that `finetune` saved with the model."""
    template = unescaped(context.params["template"])
    return options_for(model, **given(context, DataOptions) | {"template": template})


def unescaped(template: str | None) -> str | None:
    """A shell passes \\n as two characters. A path has no braces, and keeps its backslashes."""
    if template is None or "{" not in template:
        return template
    return template.replace("\\n", "\n").replace("\\t", "\t")
