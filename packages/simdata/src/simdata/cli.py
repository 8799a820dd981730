"""The command line."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import simdata
from simdata._common import cli
from simdata._common.errors import InputError
from simdata.demo import run_demo
from simdata.ranges import Interval
from simdata.reports import terminal
from simdata.reports.previews import is_data_set
from simdata.systems.catalogue import find_system

app = cli.program("Physics videos with exact ground truth.", simdata.__version__)

_SYSTEM_HELP = f"{', '.join(simdata.SYSTEMS)}, or your own FILE.py."
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Move earlier results aside.")]
Seed = Annotated[int | None, typer.Option(help="Decides every clip.", show_default="0")]
Frames = Annotated[int | None, typer.Option(help="Frames a clip.", show_default="100")]
Size = Annotated[str | None, typer.Option(help="PX or HxW.", show_default="128; moving-mnist 64")]
Colour = Annotated[bool, typer.Option("--colour", "--color", help="RGB instead of grey.")]
Fields = Annotated[bool, typer.Option("--fields", help="A PDE's float fields, not pictures.")]
Labels = Annotated[bool, typer.Option("--labels", help="balls2d with labels and questions.")]
Digits = Annotated[Path | None, typer.Option(help="MNIST's idx file of images, for moving-mnist.")]
Ranges = Annotated[
    list[str] | None, typer.Option("--range", help="NAME=LOW:HIGH, or NAME=VALUE. Repeatable.")
]
OodRanges = Annotated[
    list[str] | None, typer.Option("--ood-range", help="NAME=LOW:HIGH for the ood split.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", help="NAME=VALUE. `simdata systems` lists them.")
]
Device = Annotated[Literal["auto", "cpu"], typer.Option(help="simdata runs on the CPU.")]


@app.command()
def generate(
    context: typer.Context,
    system: Annotated[str, typer.Argument(help=_SYSTEM_HELP)],
    out: Out,
    clips: Annotated[int, typer.Option(help="Split 80/10/10.")] = 1000,
    ood_clips: Annotated[
        int | None, typer.Option(help="Out-of-range clips, on top.", show_default="a tenth")
    ] = None,
    frames: Frames = None,
    size: Size = None,
    seed: Seed = None,
    colour: Colour = False,
    fields: Fields = False,
    labels: Labels = False,
    digits: Digits = None,
    ranges: Ranges = None,
    ood_ranges: OodRanges = None,
    settings: Settings = None,
    workers: Annotated[
        int | None, typer.Option(help="Processes.", show_default="all cores")
    ] = None,
    shard: Annotated[str | None, typer.Option(help="I/N: be job I of N, from 0.")] = None,
    shard_clips: Annotated[int | None, typer.Option(help="Clips a file.")] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Write a data set. Run the same command again to resume it."""
    made = simdata.generate(
        simdata.Simulator(system, **_simulator_options(context.params)),
        out,
        clips=clips,
        ood_clips=ood_clips,
        workers=workers,
        shard=None if shard is None else _two_numbers("--shard", shard, "/", "I/N"),
        shard_clips=shard_clips,
        overwrite=overwrite,
    )
    print(*terminal.generated_lines(made), sep="\n")


@app.command()
def preview(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help=f"A data set's folder, or {_SYSTEM_HELP}")],
    out: Annotated[Path, typer.Option(help="A folder, or a .gif or .mp4 file.")],
    clips: Annotated[int, typer.Option(help="How many to show.")] = 4,
    split: Annotated[str, typer.Option(help="train, val, test or ood.")] = "train",
    video: Annotated[
        Literal["gif", "mp4"], typer.Option(help="The format, where --out is a folder.")
    ] = "gif",
    frames: Frames = None,
    size: Size = None,
    seed: Seed = None,
    colour: Colour = False,
    fields: Fields = False,
    labels: Labels = False,
    digits: Digits = None,
    ranges: Ranges = None,
    ood_ranges: OodRanges = None,
    settings: Settings = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Make an animation, and a contact sheet with the true positions marked."""
    options = _simulator_options(context.params)
    if is_data_set(source) and options:
        raise InputError(f"{source} is shown as it is stored: drop {', '.join(options)}.")
    shown = source if is_data_set(source) else simdata.Simulator(source, **options)
    paths = simdata.preview(shown, out, clips=clips, split=split, video=video, overwrite=overwrite)
    print(*(f"Open {path}" if path.suffix == ".html" else path for path in paths), sep="\n")


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(help="A data set.")],
    out: Annotated[Path | None, typer.Option(help="A folder for JSON and a page.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Read a data set through. Exits 1 for a fault in its clips, and 2 for a broken shard."""
    report = simdata.check(folder, out, overwrite=overwrite)
    print(*terminal.check_lines(report), sep="\n")
    if out:
        print(f"Open {out / 'index.html'}")
    if report.broken:
        raise InputError(terminal.broken_message(report))
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def systems(system: Annotated[str | None, typer.Argument(help="Only this one.")] = None) -> None:
    """List each system's parameter ranges and settings."""
    for name in [system] if system else simdata.SYSTEMS:
        print(*terminal.system_lines(find_system(name)), sep="\n")


@app.command()
def demo(
    out: Out, seed: Seed = None, overwrite: Overwrite = False, device: Device = "auto"
) -> None:
    """Generate, check and show a small set of every system."""
    print(f"Open {run_demo(out, seed=seed or 0, overwrite=overwrite)}")


def _simulator_options(given: dict[str, Any]) -> dict[str, Any]:
    """Only those that the user set."""
    options = {name: given[name] for name in ("frames", "seed") if given[name] is not None}
    options |= {name: True for name in ("colour", "fields") if given[name]}
    if (size := given["size"]) is not None:
        square = f"{size}x{size}" if size.isdecimal() else size
        options["size"] = _two_numbers("--size", square, "[xX\u00d7]", "PX or HxW")
    for name, flag in (("ranges", "--range"), ("ood_ranges", "--ood-range")):
        if named := _named(flag, given[name]):
            options[name] = {key: _interval(flag, key, text) for key, text in named.items()}
    shorthands = {name: given[name] for name in ("labels", "digits") if given[name]}
    if settings := _named("--set", given["settings"]) | shorthands:
        options["settings"] = settings
    return options


def _two_numbers(flag: str, text: str, separator: str, form: str) -> tuple[int, int]:
    if not (found := re.fullmatch(rf"\s*(\d{{1,9}})\s*{separator}\s*(\d{{1,9}})\s*", text)):
        raise InputError(f"{flag} takes {form}, in whole numbers, not {text!r}.")
    return int(found[1]), int(found[2])


def _named(flag: str, items: list[str] | None) -> dict[str, str]:
    named = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"{flag} takes NAME=..., not {item!r}.")
        if name in named:
            raise InputError(f"{flag} names {name} twice.")
        named[name] = value
    return named


def _interval(flag: str, name: str, text: str) -> Interval:
    low, colon, high = text.partition(":")
    try:
        return float(low), float(high if colon else low)
    except ValueError:
        raise InputError(f"{flag} takes {name}=LOW:HIGH or {name}=VALUE, not {text!r}.") from None


def main() -> None:
    cli.run(app)
