"""The commands that probe one model, or sweep over several."""

from typing import Annotated, Literal

import typer

import probes
from probes.cli import options as flag
from probes.cli.output import show_result, show_sweep


def _run(name: str, invocation: typer.Context) -> None:
    given, study = flag.for_api(invocation.params), getattr(probes, name)
    models = given.pop("models")
    if len(models) > 1:
        show_sweep(probes.sweep(study, models, **given), given["out"])
    else:
        show_result(study(models[0], **given), given["out"])


def ancestors(
    invocation: typer.Context,
    models: flag.Models,
    train: flag.Train,
    dev: flag.Dev,
    test: flag.Test,
    out: flag.Out,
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
    vectors: flag.Vectors = None,
    layers: flag.Layers = None,
    dtype: flag.Dtype = "auto",
    pooling: flag.Pooling = "auto",
    feed: flag.Feed = "auto",
    skip_long: flag.SkipLong = False,
    cache: flag.Cache = None,
    seed: int = 0,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Predict each word's ancestors from its vector, at every layer."""
    _run("ancestors", invocation)


def classify(
    invocation: typer.Context,
    models: flag.Models,
    train: flag.Train,
    dev: flag.Dev,
    test: flag.Test,
    out: flag.Out,
    label: Annotated[
        str | None,
        typer.Option(help="A CoNLL-U column or feature (upos, Case), or a table's column."),
    ] = None,
    text_column: flag.TextColumn = None,
    probe: flag.Probe = "linear",
    seeds: flag.Seeds = None,
    controls: flag.Controls = None,
    vectors: flag.Vectors = None,
    layers: flag.Layers = None,
    dtype: flag.Dtype = "auto",
    pooling: flag.Pooling = "auto",
    feed: flag.Feed = "auto",
    skip_long: flag.SkipLong = False,
    cache: flag.Cache = None,
    seed: int = 0,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Predict a word's tag or feature, or a sentence's label, at every layer."""
    _run("classify", invocation)


def structure(
    invocation: typer.Context,
    models: flag.Models,
    train: flag.Train,
    dev: flag.Dev,
    test: flag.Test,
    out: flag.Out,
    ranks: Annotated[
        str, typer.Option(help="The largest at every layer, and the others at the best.")
    ] = "8,32,128",
    example: flag.Example = None,
    controls: flag.RandomWeights = None,
    vectors: flag.Vectors = None,
    layers: flag.Layers = None,
    dtype: flag.Dtype = "auto",
    pooling: flag.Pooling = "auto",
    feed: flag.Feed = "auto",
    skip_long: flag.SkipLong = False,
    cache: flag.Cache = None,
    seed: int = 0,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Find dependency trees in each layer's geometry, with distance and depth probes."""
    _run("structure", invocation)


def heads(
    invocation: typer.Context,
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Hugging Face models. Several make a sweep."),
    ],
    dev: flag.Dev,
    test: flag.Test,
    out: flag.Out,
    train: Annotated[str | None, typer.Option(hidden=True)] = None,
    min_arcs: Annotated[int, typer.Option(help="In dev, for a relation to get a row.")] = 100,
    dtype: flag.Dtype = "auto",
    feed: flag.Feed = "auto",
    skip_long: flag.SkipLong = False,
    seed: int = 0,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Score every attention head as a classifier of dependency relations."""
    invocation.params.pop("train")  # accepted, so that the three splits can be pasted as they are
    _run("heads", invocation)
