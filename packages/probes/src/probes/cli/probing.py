"""The commands that probe one model, or sweep over several."""

from typing import Annotated, Literal

import typer

import probes
from probes.cli import options as flag
from probes.cli.output import show_result, show_sweep
from probes.cli.sharing import features, run, splits, with_flags


def _study(name: str, invocation: typer.Context) -> None:
    given, study = flag.for_api(invocation.params), getattr(probes, name)
    models = given.pop("models")
    if len(models) > 1:
        show_sweep(probes.sweep(study, models, **given), given["out"])
    else:
        show_result(study(models[0], **given), given["out"])


@with_flags(splits, features, run)
def ancestors(
    invocation: typer.Context,
    models: flag.Models,
    protocol: Annotated[
        Literal["default", "thesis"], typer.Option(help="thesis selects on test, as published.")
    ] = "default",
    probe: flag.Probe = "linear",
    levels: Annotated[
        str, typer.Option(help="Any of leaf, parentN, root.")
    ] = "leaf,parent1,parent2,parent3,root",
    binary: Annotated[bool, typer.Option("--binary", help="SST as negative or positive.")] = False,
    label: Annotated[
        str | None,
        typer.Option(help="A node's label in CoNLL-U, such as deprel.", show_default="upos"),
    ] = None,
    function_tags: flag.FunctionTags = False,
    example: flag.Example = None,
    seeds: flag.Seeds = None,
    controls: flag.Controls = None,
    **_: object,
) -> None:
    """Predict each word's ancestors from its vector, at every layer."""
    _study("ancestors", invocation)


@with_flags(splits, features, run)
def classify(
    invocation: typer.Context,
    models: flag.Models,
    label: Annotated[
        str | None,
        typer.Option(help="A CoNLL-U column or feature (upos, Case), or a table's column."),
    ] = None,
    text_column: flag.TextColumn = None,
    probe: flag.Probe = "linear",
    seeds: flag.Seeds = None,
    controls: flag.Controls = None,
    **_: object,
) -> None:
    """Predict a word's tag or feature, or a sentence's label, at every layer."""
    _study("classify", invocation)


@with_flags(splits, features, run)
def structure(
    invocation: typer.Context,
    models: flag.Models,
    ranks: Annotated[
        str, typer.Option(help="The largest at every layer, and the others at the best.")
    ] = "8,32,128",
    example: flag.Example = None,
    controls: flag.RandomWeights = None,
    **_: object,
) -> None:
    """Find dependency trees in each layer's geometry, with distance and depth probes."""
    _study("structure", invocation)


@with_flags(run)
def heads(
    invocation: typer.Context,
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Hugging Face models. Several make a sweep."),
    ],
    dev: flag.Dev,
    test: flag.Test,
    train: Annotated[str | None, typer.Option(help="Not used: nothing is trained.")] = None,
    min_arcs: Annotated[int, typer.Option(help="In dev, for a relation to get a row.")] = 100,
    dtype: flag.Dtype = "auto",
    feed: flag.Feed = "auto",
    skip_long: flag.SkipLong = False,
    keep_overlap: flag.KeepOverlap = False,
    **_: object,
) -> None:
    """Score every attention head as a classifier of dependency relations."""
    invocation.params.pop("train")  # accepted, so that the three splits can be pasted as they are
    _study("heads", invocation)
