"""The command line. Anything that imports torch is imported late, to keep --help quick."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import psvit
from psvit import train_options
from psvit._common import cli
from psvit.cli_options import (
    DATA_HELP,
    DEVICE_HELP,
    SEED_HELP,
    Axes,
    Clips,
    Data,
    Fps,
    Grey,
    Model,
    Out,
    Overwrite,
    Parameter,
    Split,
    UnusedSeed,
    reading,
    running,
    with_flags,
)
from psvit.reports import tables

app = cli.program("Predict video in pixel space.", psvit.__version__)


@app.command()
def train(
    invocation: typer.Context,
    data: Annotated[str | None, typer.Argument(help=f"{DATA_HELP} Or a TOML file.")] = None,
    out: Annotated[str | None, typer.Option(help="The run's folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of these options.")] = None,
    preset: Annotated[
        str | None,
        typer.Option(help="tiny, hourglass, small, medium or thesis.", show_default="tiny"),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The budget in steps.")] = None,
    minutes: Annotated[float | None, typer.Option(help="The budget in minutes.")] = None,
    init: Annotated[
        str | None, typer.Option(help="Start from this run, export or hub name.")
    ] = None,
    validation: Annotated[str | None, typer.Option(help="Held-out data of your choice.")] = None,
    size: Annotated[str | None, typer.Option(help="PX or HxW.", show_default="the data's")] = None,
    fps: Fps = None,
    context: Annotated[
        int | None, typer.Option(help="Frames that attention sees.", show_default="12")
    ] = None,
    axes: Axes = None,
    grey: Grey = False,
    loss: Annotated[
        str | None, typer.Option(help="cross-entropy, mse, l1, ssim or ms-ssim.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Over all processes.")] = None,
    learning_rate: Annotated[
        float | None, typer.Option("--learning-rate", "--lr", help="At its peak.")
    ] = None,
    precision: Annotated[str | None, typer.Option(help="auto, fp32, bf16 or fp16.")] = None,
    accumulation: Annotated[int | None, typer.Option(help="Parts to cut a batch into.")] = None,
    activation_checkpointing: Annotated[
        bool, typer.Option("--activation-checkpointing", help="Recompute, to save memory.")
    ] = False,
    compile: Annotated[bool, typer.Option("--compile", help="Use torch.compile.")] = False,
    workers: Annotated[int | None, typer.Option(help="Processes that load data.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", help="NAME=VALUE, for any model or recipe setting.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help=SEED_HELP, show_default="0")] = None,
    device: Annotated[str | None, typer.Option(help=DEVICE_HELP, show_default="auto")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model. Run the same command again to resume it."""
    given = {k: v for k, v in invocation.params.items() if v is not None and v is not False}
    given = {k: v for k, v in given.items() if k not in ("config", "assignments")}
    if config is None and data and data.lower().endswith(".toml"):
        config = Path(given.pop("data"))
    given |= train_options.from_assignments(assignments or ())
    run = psvit.train(
        **train_options.merged(train_options.from_toml(config) if config else {}, given)
    )
    if cli.is_main_process():
        print(
            f"Trained {run.parameters:,} parameters for {run.steps:,} steps "
            f"in {run.minutes:.1f} minutes."
        )
        print(
            f"{run.folder} keeps step {run.best_step:,}, of validation score {run.best_score:.4g}."
        )


@app.command()
@with_flags(reading, running, seed=UnusedSeed)
def evaluate(
    invocation: typer.Context,
    model: Model,
    data: Data,
    out: Out,
    steps: Annotated[int | None, typer.Option(help="Of a rollout.", show_default="50")] = None,
    context: Annotated[
        int | None, typer.Option(help="True frames before it.", show_default="the model's")
    ] = None,
    split: Split = "test",
    clips: Annotated[int | None, typer.Option(help="At most this many a split.")] = None,
    protocol: Annotated[
        Literal["default", "openstl"], typer.Option(help="openstl: 10 frames from 10.")
    ] = "default",
    i3d: Annotated[Path | None, typer.Option("--i3d", help="A TorchScript I3D, for FVD.")] = None,
    **_: object,
) -> None:
    """Score free rollouts on held-out clips, beside their baselines."""
    metrics = psvit.evaluate(**{k: v for k, v in invocation.params.items() if k != "seed"})
    _report(tables.as_text(metrics), out)


@app.command()
@with_flags(running)
def probe(
    invocation: typer.Context,
    model: Model,
    data: Annotated[str, typer.Argument(help="A simdata set.")],
    out: Out,
    parameter: Parameter = None,
    start: Annotated[int, typer.Option(help="The first frame that the model sees.")] = 0,
    contexts: Annotated[int, typer.Option(help="Of each clip, one after another.")] = 1,
    cells: Annotated[int, typer.Option(help="Pool the patches into this many a side.")] = 1,
    spans: Annotated[int, typer.Option(help="Pool a context into this many stretches.")] = 3,
    grey: Grey = False,
    **_: object,
) -> None:
    """Read a simulation's parameter from each layer, beside three controls."""
    from psvit.reports.probe_page import text

    _report(text(psvit.probe(**invocation.params)), out)


@app.command()
@with_flags(reading, running)
def inspect(
    invocation: typer.Context,
    model: Model,
    data: Data,
    out: Out,
    split: Split = "test",
    clips: Clips = 100,
    clip: Annotated[int, typer.Option(help="Which of those to draw.")] = 0,
    **_: object,
) -> None:
    """Show each head's attention, and rank the heads by what they follow."""
    from psvit.reports.inspection_page import text

    _report(text(psvit.inspect(**invocation.params)), out)


@app.command()
@with_flags(reading, running)
def intervene(
    invocation: typer.Context,
    model: Model,
    data: Data,
    out: Out,
    off: Annotated[
        list[str] | None,
        typer.Option(help="A head, as middle.0.time:2, or registers or none.", show_default="each"),
    ] = None,
    parameter: Parameter = None,
    layer: Annotated[
        str | None, typer.Option(help="Where to push.", show_default="the best to probe")
    ] = None,
    steps: Annotated[int, typer.Option(help="Of a rollout with a part off.")] = 20,
    clips: Clips = 64,
    **_: object,
) -> None:
    """Switch off heads and registers, and steer a parameter along its probe's direction."""
    from psvit.reports.intervention_page import text

    _report(text(psvit.intervene(**invocation.params)), out)


@app.command()
@with_flags(reading, running, seed=UnusedSeed)
def predict(
    invocation: typer.Context,
    model: Model,
    video: Annotated[str, typer.Argument(help="A video, or any data that `train` takes.")],
    out: Annotated[Path, typer.Option(help="A .gif, .mp4 or .npy file.")],
    steps: Annotated[int, typer.Option(help="New frames.")] = 50,
    clip: Annotated[int, typer.Option(help="Which, where there are several.")] = 0,
    start: Annotated[
        int | None, typer.Option(help="The context's first frame.", show_default="the end")
    ] = None,
    **_: object,
) -> None:
    """Continue a video."""
    psvit.predict(**{k: v for k, v in invocation.params.items() if k != "seed"})
    print(out)


@app.command()
def export(model: Model, out: Out, overwrite: Overwrite = False) -> None:
    """Write the best model, with a model card, to a folder that can be moved."""
    print(psvit.export(model, out, overwrite=overwrite))


@app.command()
@with_flags(running)
def demo(
    out: Out,
    minutes: Annotated[float, typer.Option(help="Of training.")] = 3.0,
    **shared: Any,
) -> None:
    """Train on a bouncing ball, and show the rollouts."""
    from psvit.demo import run_demo

    _report(tables.as_text(run_demo(out, minutes=minutes, **shared)), out)


def _report(lines: Iterable[str], out: Path) -> None:
    print(*lines, f"Open {out / 'index.html'}", sep="\n")


def main() -> None:
    logging.getLogger("psvit").disabled = not cli.is_main_process()
    cli.run(
        app,
        to_save_memory="Use a smaller model, --size or --steps, or train with --accumulation or "
        "--activation-checkpointing.",
    )
