"""The command line. Anything that imports torch is imported late, to keep --help quick."""

import logging
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

import framecast
from framecast import arguments as given
from framecast._common import cli
from framecast._common.errors import InputError
from framecast.reports import words

app = cli.program(
    "Text, image, audio and video tasks as next-frame prediction.", framecast.__version__
)


@app.command()
def preview(
    task: Annotated[str, typer.Argument(help=given.TASK_HELP)],
    data: Annotated[str, typer.Argument(help=given.DATA_HELP)],
    out: Annotated[Path | None, typer.Option(show_default="a temporary folder")] = None,
    preset: given.Preset = "tiny",
    reader: given.Reader = "templates",
    columns: given.Columns = None,
    group_by: given.GroupBy = None,
    media: given.Media = None,
    assignments: given.Assignments = None,
    seed: int = 0,
    device: Annotated[str, typer.Option(help="A preview runs no model.")] = "auto",
    overwrite: given.Overwrite = False,
) -> None:
    """Show what the model will see, what is truncated, and the most that it could score."""
    out = out or Path(tempfile.mkdtemp(prefix="framecast-"))
    results = framecast.preview(
        task,
        data,
        out,
        preset=preset,
        reader=reader,
        columns=given.named("--column", columns),
        group_by=group_by,
        media=media,
        overwrite=overwrite,
        **given.settings(assignments, seed=seed),
    )
    print(*words.preview_lines(results), f"Open {out / 'index.html'}", sep="\n")


@app.command()
def train(
    out: given.Out,
    task: Annotated[str | None, typer.Argument(help=given.TASK_HELP)] = None,
    data: Annotated[str | None, typer.Argument(help=given.DATA_HELP)] = None,
    more: Annotated[
        list[str] | None, typer.Option("--task", help="NAME=DATA. Repeat it for several tasks.")
    ] = None,
    preset: given.Preset = "tiny",
    steps: Annotated[int | None, typer.Option(help="The budget in steps, for all tasks.")] = None,
    minutes: Annotated[float | None, typer.Option(help="The budget in minutes.")] = None,
    init: Annotated[str | None, typer.Option(help="Start from a psvit or framecast model.")] = None,
    columns: given.Columns = None,
    group_by: given.GroupBy = None,
    media: given.Media = None,
    assignments: given.Assignments = None,
    seed: int = 0,
    device: given.Device = "auto",
    overwrite: given.Overwrite = False,
) -> None:
    """Train a model. Run the same command again to resume it."""
    if (task is None) != (data is None) or not (task or more):
        raise InputError("Give TASK and DATA, or --task NAME=DATA.")
    pairs = [*([(task, data)] if task else []), *given.named("--task", more).items()]
    run = framecast.train(
        [name for name, _ in pairs],
        [source for _, source in pairs],
        out,
        preset=preset,
        init=init,
        columns=given.named("--column", columns),
        group_by=group_by,
        media=media,
        device=device,
        overwrite=overwrite,
        **given.settings(assignments, steps=steps, minutes=minutes, seed=seed),
    )
    if cli.is_main_process():
        print(*words.training_lines(run), sep="\n")


@app.command()
def evaluate(
    model: given.Model,
    data: Annotated[str, typer.Argument(help=given.DATA_HELP)],
    out: given.Out,
    task: given.WhichTask = None,
    split: Literal["test", "val", "all"] = "test",
    examples: Annotated[int | None, typer.Option(help="At most this many.")] = None,
    reader: given.Reader = "templates",
    columns: given.Columns = None,
    media: given.Media = None,
    seed: given.UnusedSeed = 0,
    device: given.Device = "auto",
    overwrite: given.Overwrite = False,
) -> None:
    """Score held-out examples by free generation, beside the baseline."""
    metrics = framecast.evaluate(
        model,
        data,
        out,
        task=task,
        split=split,
        examples=examples,
        reader=reader,
        columns=given.named("--column", columns),
        media=media,
        device=device,
        overwrite=overwrite,
    )
    print(*words.evaluation_lines(metrics), f"Open {out / 'index.html'}", sep="\n")


@app.command()
def predict(
    model: given.Model,
    inputs: given.Inputs,
    out: Annotated[Path | None, typer.Option(help="A .json file, or a .gif for frames.")] = None,
    task: given.WhichTask = None,
    reader: given.Reader = "templates",
    seed: given.UnusedSeed = 0,
    device: given.Device = "auto",
    overwrite: given.Overwrite = False,
) -> None:
    """Answer for sentences, pictures, recordings or videos."""
    from framecast.reports import answers

    file = out and answers.target(out, model, inputs, overwrite=overwrite)
    with file or nullcontext():
        found = framecast.predict(model, *inputs, task=task, reader=reader, device=device)
        if file:
            answers.save(found, file)
    print(*([out] if out else answers.lines(found)), sep="\n")


@app.command()
def attention(
    model: given.Model,
    inputs: given.Inputs,
    out: given.Out,
    task: given.WhichTask = None,
    seed: given.UnusedSeed = 0,
    device: given.Device = "auto",
    overwrite: given.Overwrite = False,
) -> None:
    """Overlay spatial attention on the input, and chart temporal attention."""
    framecast.attention(model, *inputs, out=out, task=task, device=device, overwrite=overwrite)
    print(f"Open {out / 'index.html'}")


@app.command()
def export(model: given.Model, out: given.Out, overwrite: given.Overwrite = False) -> None:
    """Write the best model, with its tasks and vocabularies, to a folder that can be moved."""
    print(framecast.export(model, out, overwrite=overwrite))


@app.command()
def demo(
    out: given.Out,
    minutes: Annotated[float, typer.Option(help="Of training.")] = 1.5,
    seed: int = 0,
    device: given.Device = "auto",
    overwrite: given.Overwrite = False,
) -> None:
    """Train one model on made-up sentences, pictures and sounds."""
    from framecast.demo import run_demo

    for metrics in run_demo(out, minutes=minutes, seed=seed, device=device, overwrite=overwrite):
        print(*words.evaluation_lines(metrics), "", sep="\n")
    print(f"Open {out / 'index.html'}")


def main() -> None:
    for name in ("framecast", "psvit"):
        logging.getLogger(name).disabled = not cli.is_main_process()
    cli.run(app, to_save_memory="Use a smaller --preset.")
