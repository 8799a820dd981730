"""The program, and the commands that do not sweep."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

import probes
from probes._common import cli
from probes.cli import options as flag
from probes.cli import probing
from probes.cli.output import invitation, show, show_result
from probes.cli.sharing import run, splits, with_flags
from probes.reports import terminal

app = cli.program("Find where a transformer's layers hold hierarchy.", probes.__version__)
for command in (probing.ancestors, probing.classify, probing.structure, probing.heads):
    app.command()(command)


@app.command()
def parse(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The --out of `probes structure`.")],
    sentence: Annotated[list[str], typer.Argument(help="Any sentence.")],
    out: Annotated[
        Path | None, typer.Option(help="A folder for the drawing, JSON and CSV.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Where the model is, if it has moved.")] = None,
    seed: Annotated[int, typer.Option(help="Parsing draws no random numbers.")] = 0,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Draw the tree that a saved structural probe finds in a sentence."""
    text = " ".join(sentence)
    found = probes.parse(folder, text, out=out, model=model, device=device, overwrite=overwrite)
    show(terminal.tree_lines(found.words, found.heads))
    if out:
        show([invitation(out)])


@app.command()
@with_flags(run)
def vision(
    invocation: typer.Context,
    model: flag.Model,
    images: Annotated[
        Path, typer.Argument(help="An image, a folder, or a folder of class folders.")
    ],
    shots: Annotated[str, typer.Option(help="Labelled images a class.")] = "1,5,10",
    show: Annotated[int, typer.Option(help="Images to draw maps for.")] = 6,
    layer: Annotated[int | None, typer.Option(help="Of the maps.", show_default="the last")] = None,
    mass: Annotated[float, typer.Option(help="The share of attention that a mask keeps.")] = 0.6,
    size: Annotated[int | None, typer.Option(help="In pixels.", show_default="the model's")] = None,
    dtype: flag.Dtype = "auto",
    cache: flag.Cache = None,
    keep_overlap: flag.KeepOverlap = False,
    **_: object,
) -> None:
    """Draw a vision transformer's attention, and score its layers with few labels."""
    given = flag.for_api(invocation.params)
    show_result(probes.vision(**given), given["out"])


@app.command()
@with_flags(splits, run)
def finetune(
    invocation: typer.Context,
    model: flag.Model,
    label: flag.Label = None,
    text_column: flag.TextColumn = None,
    epochs: Annotated[int, typer.Option(help="The best on dev is saved.")] = 3,
    batch_size: Annotated[int, typer.Option(help="Sentences a step.")] = 32,
    learning_rate: Annotated[
        float, typer.Option("--learning-rate", "--lr", help="At its peak.")
    ] = 3e-5,
    freeze: Annotated[int, typer.Option(help="Layers at the bottom to leave as they are.")] = 0,
    checkpoints: Annotated[int, typer.Option(help="To save along the way, for a sweep.")] = 0,
    dtype: flag.Dtype = "auto",
    skip_long: flag.SkipLong = False,
    **_: object,
) -> None:
    """Tune a model on sentence labels. Run the same command again to resume it."""
    given = flag.for_api(invocation.params)
    show_result(probes.finetune(**given), given["out"])


@app.command()
def compare(
    runs: Annotated[
        list[Path], typer.Argument(help="Two or more --out folders. The first is the reference.")
    ],
    out: flag.Out,
    seed: flag.Seed = 0,
    overwrite: flag.Overwrite = False,
) -> None:
    """Show what changed between models or checkpoints, with paired intervals."""
    show_result(probes.compare(runs, out=out, seed=seed, overwrite=overwrite), out)


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="SST, bracketed trees, CoNLL-U, CSV or JSONL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    label: flag.Label = None,
    text_column: flag.TextColumn = None,
    function_tags: flag.FunctionTags = False,
) -> None:
    """Check a file, and count its sentences, words, labels and depths."""
    found = probes.inspect(file, label=label, text_column=text_column, function_tags=function_tags)
    show([json.dumps(found, indent=1)] if as_json else terminal.inspection_lines(found))


@app.command()
@with_flags(run)
def demo(
    invocation: typer.Context,
    model: Annotated[
        str | None, typer.Option(help="To probe.", show_default="distilbert-base-uncased")
    ] = None,
    **_: object,
) -> None:
    """Probe a small model on a small treebank, and show the results."""
    from probes.reports import tables

    given = flag.for_api(invocation.params)
    for result in probes.demo(**given):
        show([result.command, *terminal.table_lines(tables.summary(result)), ""])
    show([invitation(given["out"])])


def main() -> None:
    log = logging.getLogger("probes")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    cli.run(app)
