"""The command line, with `train`'s TOML file. Torch is imported late, to keep --help quick."""

import logging
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

import psvit
from psvit._common import cli
from psvit._common.errors import InputError, printable
from psvit._common.text import read_text
from psvit.config import BUDGETS

_PATHS = ("data", "out", "validation", "init")
_ALIASES = {"lr": "learning_rate", "gray": "grey"}
_TYPES: dict[str, tuple[type, ...]] = {"fps": (int, float), "grey": (bool,), "overwrite": (bool,)}
_TYPES |= dict.fromkeys((*_PATHS, "preset", "axes", "device"), (str,))
_DATA = "Videos, frames, a simdata set, .npy, HDF5, NetCDF, Zarr, TFRecords or MNIST's idx file."
_NO_SEED = "Has no effect: a rollout draws no random numbers."
_DEVICE = "Where to run: auto (the default), cpu, cuda, cuda:1, ..."

Model = Annotated[str, Argument(metavar="RUN", help="A run's folder, an export or a hub name.")]
Data = Annotated[str, Argument(help=_DATA)]
Out = Annotated[Path, Option(help="The folder to write to.")]
Split = Annotated[str, Option(help="Which clips to use: test, val, train, ood or all.")]
Clips = Annotated[int, Option(help="Use at most this many clips.")]
Parameter = Annotated[str | None, Option(help="Such as gravity. By default, the one held out.")]
Fps = Annotated[float | None, Option(help="Resample videos to this many frames a second.")]
Axes = Annotated[str | None, Option(help="An array's axes, such as NTHWC, if they are misread.")]
Grey = Annotated[bool, Option("--grey", "--gray", help="Turn colour clips grey.")]
Seed = Annotated[int, Option(help="Decides every random choice.")]
UnusedSeed = Annotated[int, Option(help=_NO_SEED, expose_value=False)]
Device = Annotated[str, Option(help=_DEVICE)]
Overwrite = Annotated[bool, Option("--overwrite", help="Move earlier results to earlier/N.")]

app = cli.program("Train, evaluate and look inside a video predictor.", psvit.__version__)


@app.command()
def train(
    given: Context,
    data: Annotated[str | None, Argument(help=f"{_DATA} Or a TOML file of options.")] = None,
    out: Annotated[str | None, Option(help="The run's folder.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of these options.")] = None,
    preset: Annotated[
        str | None,
        Option(
            help="auto (the default) chooses fields, sprites, video, object or tiny by the data. "
            "Or hourglass, small, medium or thesis."
        ),
    ] = None,
    steps: Annotated[int | None, Option(help="Train for this many steps.")] = None,
    minutes: Annotated[float | None, Option(help="Or for about this many minutes.")] = None,
    init: Annotated[str | None, Option(help="Fine-tune this run, export or hub name.")] = None,
    validation: Annotated[str | None, Option(help="Validate on this data, not a split.")] = None,
    size: Annotated[str | None, Option(help="The frame size, as 64 or HxW.")] = None,
    fps: Fps = None,
    context: Annotated[int | None, Option(help="Frames given to a rollout (default 12).")] = None,
    axes: Axes = None,
    grey: Grey = False,
    fields: Annotated[str | None, Option(help="Predict only these variables, as t2m,msl.")] = None,
    constants: Annotated[str | None, Option(help="Take only these constant fields.")] = None,
    periodic: Annotated[str | None, Option(help="The axes that wrap: x, y, xy or none.")] = None,
    loss: Annotated[str | None, Option(help="cross-entropy, mse, l1, ssim or ms-ssim.")] = None,
    batch_size: Annotated[int | None, Option(help="Clips in a step, over all processes.")] = None,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", "--lr", help="The peak learning rate.")
    ] = None,
    precision: Annotated[str | None, Option(help="auto, fp32, bf16 or fp16.")] = None,
    accumulation: Annotated[int | None, Option(help="Gradient accumulation steps.")] = None,
    activation_checkpointing: Annotated[
        bool, Option("--activation-checkpointing", help="Recompute activations, to save memory.")
    ] = False,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    workers: Annotated[int | None, Option(help="Processes that load data.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", help="NAME=VALUE, for a field of PSViTConfig or Recipe.")
    ] = None,
    seed: Annotated[int | None, Option(help="Decides every random choice (default 0).")] = None,
    device: Annotated[str | None, Option(help=_DEVICE)] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model. Run the same command again to resume it."""
    flags = {name: x for name, x in given.params.items() if x is not None and x is not False}
    flags = {name: x for name, x in flags.items() if name not in ("config", "assignments")}
    if config is None and data and data.lower().endswith(".toml"):
        config = Path(flags.pop("data"))
    flags |= from_assignments(assignments or ())
    run = psvit.train(**merged(from_toml(config) if config else {}, flags))
    if cli.is_main_process():
        took = f"{run.steps:,} steps in {run.minutes:.1f} minutes"
        print(f"Trained {run.parameters:,} parameters for {took}.")
        print(f"{run.folder} keeps step {run.best_step:,} (validation score {run.best_score:.4g}).")


@app.command()
def evaluate(
    given: Context,
    model: Model,
    data: Data,
    out: Out,
    steps: Annotated[int | None, Option(help="Frames to predict.", show_default="50")] = None,
    context: Annotated[int | None, Option(help="True frames given, if not the model's.")] = None,
    split: Split = "test",
    clips: Annotated[int | None, Option(help="Score at most this many of each split.")] = None,
    protocol: Annotated[
        Literal["default", "openstl"], Option(help="openstl predicts 10 frames from 10.")
    ] = "default",
    i3d: Annotated[Path | None, Option("--i3d", help="A TorchScript I3D, to add FVD.")] = None,
    fps: Fps = None,
    axes: Axes = None,
    grey: Grey = False,
    seed: UnusedSeed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Score rollouts on held-out clips, beside simple baselines."""
    _print("evaluate", psvit.evaluate(**given.params), out)


@app.command()
def predict(
    given: Context,
    model: Model,
    video: Annotated[str, Argument(help="A video, or any data that `train` takes.")],
    out: Annotated[Path, Option(help="A .gif, .mp4, .nc or .npy file, or a folder.")],
    steps: Annotated[int, Option(help="Frames to predict.")] = 50,
    clip: Annotated[int | None, Option(help="Continue this clip alone, from 0.")] = None,
    split: Annotated[str | None, Option(help="This split, or all, in place of test.")] = None,
    start: Annotated[int | None, Option(help="Start the context here, not near the end.")] = None,
    actions: Annotated[Path | None, Option(help="A .npy with an action for each step.")] = None,
    fps: Fps = None,
    axes: Axes = None,
    grey: Grey = False,
    seed: UnusedSeed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Continue videos or fields, at their own size and in their own units."""
    psvit.predict(**given.params)
    print(out)


@app.command()
def export(model: Model, out: Out, overwrite: Overwrite = False) -> None:
    """Write the best model, with a model card, to a folder that you can share."""
    print(psvit.export(model, out, overwrite=overwrite))


@app.command()
def probe(
    given: Context,
    model: Model,
    data: Annotated[str, Argument(help="A simdata set.")],
    out: Out,
    parameter: Parameter = None,
    start: Annotated[int, Option(help="The first frame that the model sees.")] = 0,
    contexts: Annotated[int, Option(help="How many contexts it sees, one after another.")] = 1,
    cells: Annotated[int, Option(help="Pool the patches into this many cells a side.")] = 1,
    spans: Annotated[int, Option(help="Pool a context into this many stretches of time.")] = 3,
    grey: Grey = False,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Probe each layer for a simulation's parameter, beside three controls."""
    _print("probe", psvit.probe(**given.params), out)


@app.command()
def inspect(
    given: Context,
    model: Model,
    data: Data,
    out: Out,
    split: Split = "test",
    clips: Clips = 100,
    clip: Annotated[int, Option(help="Which of those clips to draw.")] = 0,
    fps: Fps = None,
    axes: Axes = None,
    grey: Grey = False,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Draw each head's attention maps, and rank the heads by what they follow."""
    _print("inspect", psvit.inspect(**given.params), out)


@app.command()
def intervene(
    given: Context,
    model: Model,
    data: Data,
    out: Out,
    off: Annotated[
        list[str] | None, Option(help="Ablate only this head (middle.0.time:2), registers or none.")
    ] = None,
    parameter: Parameter = None,
    layer: Annotated[str | None, Option(help="Steer here, not at the best layer to probe.")] = None,
    steps: Annotated[int, Option(help="Frames to predict with a part ablated.")] = 20,
    clips: Clips = 64,
    fps: Fps = None,
    axes: Axes = None,
    grey: Grey = False,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Ablate each head and the registers, and steer a parameter along its probe's direction."""
    _print("intervene", psvit.intervene(**given.params), out)


@app.command()
def demo(
    given: Context,
    out: Out,
    minutes: Annotated[float, Option(help="Train for about this many minutes.")] = 3.0,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train on a bouncing ball, and show the rollouts. It needs no data."""
    from psvit.api import demo

    _print("evaluate", demo(**given.params), out)


def _print(job: str, metrics: dict[str, Any], out: Path) -> None:
    from psvit.reports import analysis, evaluation

    texts = {
        "evaluate": evaluation.evaluate_text,
        "probe": analysis.probe_text,
        "inspect": analysis.inspect_text,
        "intervene": analysis.intervene_text,
    }
    print(*map(printable, texts[job](metrics)), f"Open {out / 'index.html'}", sep="\n")


def main() -> None:
    logging.getLogger("psvit").disabled = not cli.is_main_process()
    cli.run(
        app,
        to_save_memory="Use a smaller model, --size or --steps, or train with --accumulation or "
        "--activation-checkpointing.",
    )


def from_toml(path: Path) -> dict[str, Any]:
    """Keys stand at the top, or in tables of any name. Paths start from the file's folder."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    groups = [value if isinstance(value, dict) else {key: value} for key, value in table.items()]
    options = _named((pair for group in groups for pair in group.items()), path)
    for name in options.keys() & _PATHS:
        place = path.parent / os.path.expanduser(options[name])
        if name != "init" or place.exists():  # or else a name on the hub
            options[name] = str(place)
    return options


def from_assignments(items: Iterable[str]) -> dict[str, Any]:
    pairs = []
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {item!r}.")
        pairs.append((name, cli.setting_value(text)))
    return _named(pairs, "--set")


def merged(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What is given on the command line wins, and its budget replaces the file's."""
    if given.keys() & BUDGETS:
        stored = {name: value for name, value in stored.items() if name not in BUDGETS}
    options = stored | given
    if isinstance(size := options.get("size"), str):
        if not (sides := re.fullmatch(r"\s*(\d{1,5})\s*(?:[xX\u00d7]\s*(\d{1,5})\s*)?", size)):
            raise InputError(f"size takes PX or HxW, not {size!r}.")
        options["size"] = int(sides[1]), int(sides[2] or sides[1])
    for name in ("fields", "constants"):
        if isinstance(names := options.get(name), str):
            options[name] = [part.strip() for part in names.split(",") if part.strip()]
    for name, flag in (("data", "DATA"), ("out", "--out")):
        if name not in options:
            raise InputError(f"Give {flag}, on the command line or as `{name}` in a TOML file.")
    return options


def _named(pairs: Iterable[tuple[str, Any]], place: object) -> dict[str, Any]:
    options = {}
    for key, value in pairs:
        name = key.lower().replace("-", "_")
        if (name := _ALIASES.get(name, name)) in options:
            raise InputError(f"{place} gives {name} twice.")
        if not isinstance(value, _TYPES.get(name, object)):
            kind = _TYPES[name][-1].__name__
            raise InputError(f"{place}: {name} must be a {kind}, not {value!r}.")
        if "\0" in str(value):
            raise InputError(f"{place}: {name} holds a NUL character. Take it out.")
        options[name] = value
    return options
