"""The arguments and flags that commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Command = Callable[..., None]

DATA_HELP = "A simdata set, videos, folders of frames, .npy, HDF5, TFRecords or MNIST's idx file."
Model = Annotated[str, typer.Argument(metavar="RUN", help="A run, an export or a hub name.")]
Data = Annotated[str, typer.Argument(help=DATA_HELP)]
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
Split = Annotated[str, typer.Option(help="test, val, ood, train or all.")]
Clips = Annotated[int, typer.Option(help="At most this many.")]
Parameter = Annotated[
    str | None, typer.Option(help="Of the simulation.", show_default="the one held out")
]
Fps = Annotated[float | None, typer.Option(help="Resample videos to this rate.")]
Axes = Annotated[str | None, typer.Option(help="An array's axes, such as NTHWC, if misread.")]
Grey = Annotated[bool, typer.Option("--grey", "--gray", help="Drop the data's colour.")]
SEED_HELP, DEVICE_HELP = "Decides every random choice.", "auto, cpu, cuda, cuda:1, ..."
Seed = Annotated[int, typer.Option(help=SEED_HELP)]
UnusedSeed = Annotated[int, typer.Option(help="A rollout draws no random numbers.")]
Device = Annotated[str, typer.Option(help=DEVICE_HELP)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Move earlier results aside.")]


def reading(fps: Fps = None, axes: Axes = None, grey: Grey = False) -> None: ...


def running(seed: Seed = 0, device: Device = "auto", overwrite: Overwrite = False) -> None: ...


def with_flags(*groups: Command, **retyped: Any) -> Callable[[Command], Command]:
    """Give a command the flags of each group, in its `**`. Typer has no groups of its own."""

    def extended(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        shared = [
            flag.replace(annotation=retyped.get(name, flag.annotation))
            for group in groups
            for name, flag in inspect.signature(group).parameters.items()
        ]
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return command

    return extended
