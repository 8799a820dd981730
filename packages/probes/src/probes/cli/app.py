"""The program, and the commands that do not sweep."""

import ctypes
import errno
import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import probes
from probes.cli import options as flag
from probes.cli import probing
from probes.cli.output import invitation, show, show_result
from probes.cli.sharing import run, splits, with_flags
from probes.reports import terminal

app = typer.Typer(
    help="Find where a transformer's layers hold hierarchy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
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


def _show_version(asked: bool) -> None:
    if asked:
        print(f"probes {probes.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None: ...


def _keep_freed_memory() -> None:
    """glibc hands each batch's tensors back to the system, and faults them in again on the next."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


def _run() -> None:
    """Results that are redirected to a file may meet a full disk too."""
    try:
        try:
            app(prog_name="probes")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Or Python would try to write what is left as it exits, and fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        place = error.filename or "The output"
        raise probes.InputError(
            f"{place}: cannot write it ({error.strerror}). Free some space."
        ) from error


def main() -> None:
    _keep_freed_memory()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("probes")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):  # not every terminal has every script
        sys.stdout.reconfigure(errors="replace")
    try:
        _run()
    except probes.InputError as error:
        print(terminal.printable(f"probes: {error}"), file=sys.stderr)
        sys.exit(2)
