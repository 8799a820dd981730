"""The command line. Anything that imports torch is imported late, to keep --help quick."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

import framecast
from framecast._common import cli
from framecast._common.errors import InputError
from framecast.reports import text

_TASK = Argument(
    help="text-classification, image-classification, audio-classification, video-classification, "
    "video-qa, tracking, colorization, or a FILE.py that defines your own."
)
_DATA = Argument(help="A folder with a subfolder for each class, a table, or a known data set.")
_INPUTS = Argument(help="Texts or files. After a video, its question or first box: x,y,w,h.")
_NOT_SETTINGS = {"task", "data", "out", "preset", "init", "columns", "group_by", "media", "device"}

Model = Annotated[str, Argument(metavar="RUN", help="A run, an export or a name on the hub.")]
Out = Annotated[Path, Option(help="The folder to write to.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Move earlier results aside.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, ...")]
Preset = Annotated[Literal["tiny", "thesis"], Option(help="The model's size. tiny suits a CPU.")]
Reader = Annotated[Literal["templates", "tesseract"], Option(help="How to read words in frames.")]
WhichTask = Annotated[str | None, Option(help="One of the model's tasks, or your task's FILE.py.")]
Columns = Annotated[
    list[str] | None, Option("--column", help="Name a column, as in text=review. Repeatable.")
]
GroupBy = Annotated[str | None, Option(help="A column, or speaker. Each value stays in one split.")]
Media = Annotated[Path | None, Option(help="The folder that a table's paths start from.")]
Settings = Annotated[
    list[str] | None, Option("--set", help="Change a setting, as in words=40. Repeatable.")
]
Seed = Annotated[int, Option(help="Decides the split and every other random choice.")]
UnusedSeed = Annotated[int, Option("--seed", help="No effect: answering is deterministic.")]

app = cli.program(
    "Text, image, audio and video tasks as next-frame prediction.", framecast.__version__
)


@app.command()
def preview(
    given: Context,
    task: Annotated[str, _TASK],
    data: Annotated[str, _DATA],
    out: Annotated[Path | None, Option(help="The folder to write to, or a temporary one.")] = None,
    preset: Preset = "tiny",
    reader: Reader = "templates",
    columns: Columns = None,
    group_by: GroupBy = None,
    media: Media = None,
    assignments: Settings = None,
    seed: Seed = 0,
    device: Annotated[str, Option(help="No effect: a preview runs no model.")] = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Check the data, and show what the model will see and the best that it could score."""
    out = out or Path(tempfile.mkdtemp(prefix="framecast-"))
    results = framecast.preview(out=out, **_for_api(given, "out", "device"))
    print(*text.preview_lines(results), f"Open {out / 'index.html'}", sep="\n")


@app.command()
def train(
    given: Context,
    out: Out,
    task: Annotated[str | None, _TASK] = None,
    data: Annotated[str | None, _DATA] = None,
    more: Annotated[list[str] | None, Option("--task", help="TASK=DATA, once a task.")] = None,
    preset: Preset = "tiny",
    steps: Annotated[int | None, Option(help="Train for this many steps, over all tasks.")] = None,
    minutes: Annotated[float | None, Option(help="Train for this many minutes.")] = None,
    init: Annotated[str | None, Option(help="Start from this psvit or framecast model.")] = None,
    columns: Columns = None,
    group_by: GroupBy = None,
    media: Media = None,
    assignments: Settings = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train a model on one task or several. Run the same command again to resume it."""
    if (task is None) != (data is None) or not (task or more):
        raise InputError("Give TASK and DATA, or --task TASK=DATA.")
    pairs = [*([(task, data)] if task else []), *_pairs("--task", more).items()]
    tasks, sources = zip(*pairs, strict=True)
    run = framecast.train(tasks, sources, **_for_api(given, "task", "data", "more"))
    if cli.is_main_process():
        from framecast.checkpoint import Checkpoint

        print(*text.training_lines(run, Checkpoint(run.folder).linear_scores()), sep="\n")


@app.command()
def evaluate(
    given: Context,
    model: Model,
    data: Annotated[str, _DATA],
    out: Out,
    task: WhichTask = None,
    split: Annotated[
        Literal["test", "val", "all"],
        Option(help="Which examples to score. all is every one that the model has not seen."),
    ] = "test",
    examples: Annotated[int | None, Option(help="Score at most this many examples.")] = None,
    reader: Reader = "templates",
    columns: Columns = None,
    media: Media = None,
    seed: UnusedSeed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Score a model on held-out examples, beside the strongest simple baseline."""
    metrics = framecast.evaluate(model, **_for_api(given, "model", "seed"))
    print(*text.evaluation_lines(metrics), f"Open {out / 'index.html'}", sep="\n")


@app.command()
def predict(
    given: Context,
    model: Model,
    inputs: Annotated[list[str] | None, _INPUTS] = None,
    data: Annotated[str | None, Option(help="A table or a folder, to answer all of it.")] = None,
    out: Annotated[Path | None, Option(help="Save to .json or .csv, or .gif for frames.")] = None,
    task: WhichTask = None,
    min_confidence: Annotated[float, Option(help="Abstain below this, from 0 to 1.")] = 0.0,
    reader: Reader = "templates",
    columns: Columns = None,
    media: Media = None,
    seed: UnusedSeed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Answer for your own texts, images, recordings or videos."""
    answers = framecast.predict(model, *inputs or (), **_for_api(given, "model", "inputs", "seed"))
    lines = text.answer_lines(answers, min_confidence, is_table=data is not None)
    print(*([out] if out else lines), sep="\n")


@app.command()
def attention(
    model: Model,
    inputs: Annotated[list[str], _INPUTS],
    out: Out,
    task: WhichTask = None,
    seed: UnusedSeed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Draw attention maps: the patches and the frames that the model attends to."""
    framecast.attention(model, *inputs, out=out, task=task, device=device, overwrite=overwrite)
    print(f"Open {out / 'index.html'}")


@app.command()
def export(model: Model, out: Out, overwrite: Overwrite = False) -> None:
    """Write a model to share, with its tasks and labels but no record of its training data."""
    print(framecast.export(model, out, overwrite=overwrite))


@app.command()
def demo(
    out: Out,
    minutes: Annotated[float, Option(help="Train for this many minutes.")] = 1.5,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train one model on made-up sentences, images and sounds."""
    from framecast.demo import run_demo

    for metrics in run_demo(out, minutes=minutes, seed=seed, device=device, overwrite=overwrite):
        print(*text.evaluation_lines(metrics), "", sep="\n")
    print(f"Open {out / 'index.html'}")


def _for_api(given: Context, *left_out: str) -> dict[str, Any]:
    """The flags that have a value, and the settings of `--set`, as keyword arguments."""
    flags = {name: x for name, x in given.params.items() if x is not None and name not in left_out}
    settings = _settings(flags.pop("assignments", None))
    return flags | {"columns": _pairs("--column", flags.get("columns"))} | settings


def _pairs(flag: str, items: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (equals and name and value):
            raise InputError(f"{flag} takes NAME=VALUE, not {item!r}.")
        if name in found:
            raise InputError(f"{flag} names {name} twice.")
        found[name] = value
    return found


def _settings(assignments: Iterable[str] | None) -> dict[str, Any]:
    found = {}
    for key, value in _pairs("--set", assignments).items():
        name = key.lower().replace("-", "_")
        if name in (*_NOT_SETTINGS, "reader", "overwrite"):
            raise InputError(f"{name} is not a setting. See --help for its own option.")
        found[name] = cli.setting_value(value)
    return found


def main() -> None:
    for name in ("framecast", "psvit"):
        logging.getLogger(name).disabled = not cli.is_main_process()
    cli.run(app, to_save_memory="Use a smaller --preset.")
