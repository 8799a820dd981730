"""The command line: it parses, calls and prints. Nothing heavy is imported until a command runs."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

import probes
from probes._common import cli
from probes._common.errors import printable
from probes.features import options
from probes.flags import (
    Cache,
    Controls,
    Dev,
    Device,
    Dtype,
    Example,
    Feed,
    FunctionTags,
    KeepOverlap,
    Label,
    Model,
    Models,
    Moved,
    Out,
    Overwrite,
    Probe,
    Saved,
    Seed,
    Seeds,
    SkipLong,
    Test,
    TextColumn,
    TextPooling,
    WordPooling,
    control,
    feature_flags,
    for_api,
    own_split,
    run_flags,
    split_flags,
)

app = cli.program(
    "Find what a transformer's layers hold, with probes and controls.", probes.__version__
)
_MOST_LISTED = 20


def _command(*groups: Callable[..., None]) -> Callable[[Callable[..., None]], object]:
    """A command that takes each group's flags in place of its `**_`, required ones first."""

    def register(command: Callable[..., None]) -> object:
        declared = (own for f in (command, *groups) for own in signature(f).parameters.values())
        flags = [own.replace(kind=own.KEYWORD_ONLY) for own in declared if own.name != "_"]
        flags.sort(key=lambda own: own.default is not own.empty)
        command.__signature__ = Signature(flags)  # type: ignore[attr-defined]
        return app.command()(command)

    return register


@_command()
def inspect(
    file: Annotated[Path, Argument(help="A table, bracketed trees or CoNLL-U.")],
    as_json: Annotated[bool, Option("--json", help="Print every count, as JSON.")] = False,
    label: Label = None,
    text_column: TextColumn = None,
    function_tags: FunctionTags = False,
) -> None:
    """Check a file, and count its sentences, words, labels and depths."""
    found = probes.inspect(file, label=label, text_column=text_column, function_tags=function_tags)
    _print([json.dumps(found, indent=1)] if as_json else _count_lines(found))


@_command(feature_flags, run_flags)
def classify(
    context: Context,
    models: Models,
    data: Annotated[
        Path | None, Option(help="Labelled texts, pairs or chats, which are split here.")
    ] = None,
    test: Annotated[
        Path | None, Option(help="A second data set to score on. With --train, the test split.")
    ] = None,
    label: Annotated[
        str | None, Option(help="A table's column, or a CoNLL-U column or feature (upos, Case).")
    ] = None,
    text_column: TextColumn = None,
    group_by: Annotated[str | None, Option(help="A column whose groups stay in one split.")] = None,
    chat: Annotated[bool, Option("--chat", help="Read each text as a user's turn.")] = False,
    positive: Annotated[
        str | None, Option(help="Of two classes, the one to detect. 1, yes or true, or the rarer.")
    ] = None,
    probe: Annotated[options.ProbeKind, Option(help="ridge is for a number.")] = "linear",
    seeds: Seeds = None,
    pooling: TextPooling = "auto",
    controls: Controls = None,
    train: Annotated[Path | None, own_split("The file to train on, in place of --data.")] = None,
    dev: Annotated[Path | None, own_split("The file on which every choice is made.")] = None,
    keep_overlap: KeepOverlap = False,
    **_: object,
) -> None:
    """Probe every layer for the label of a text, a chat or a word. A text's best probe is kept."""
    _run(probes.classify, context)


@_command()
def apply(
    context: Context,
    probe: Saved,
    data: Annotated[Path, Argument(help="A table of texts, pairs or chats. It needs no labels.")],
    out: Out,
    text_column: TextColumn = None,
    model: Moved = None,
    dtype: Dtype = "auto",
    skip_long: SkipLong = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Score every row of a file with a saved probe, and colour the tokens by their scores."""
    from probes.reports.applied import applied_lines

    found = probes.apply(**for_api(context.params))
    written = f"Every score is in {Path(out, 'predictions.csv')}"
    _print([*applied_lines(found), *(f"Note: {note}" for note in found.notes), written], out)


@_command(run_flags)
def steer(
    context: Context,
    probe: Saved,
    prompts: Annotated[
        Path | None, Option(help="A table of texts or chats.", show_default="16 open questions")
    ] = None,
    towards: Annotated[
        str | None, Option(help="The class to steer towards.", show_default="the positive one")
    ] = None,
    strengths: Annotated[
        str, Option(help="Multiples of the difference between the classes' means.")
    ] = "-4,-2,-1,1,2,4",
    random_directions: Annotated[int, Option(help="How many to try, as controls.")] = 3,
    new_tokens: Annotated[int, Option(help="The longest reply.")] = 32,
    judge: Annotated[
        str | None, Option(help="A text classifier to score the replies.", show_default="TF-IDF")
    ] = None,
    judge_class: Annotated[str | None, Option(help="Its name for the class, if another.")] = None,
    data: Annotated[Path | None, Option(help="TF-IDF's labelled file, if it has moved.")] = None,
    model: Moved = None,
    dtype: Dtype = "auto",
    **_: object,
) -> None:
    """Add and remove a saved probe's direction during generation, beside random directions."""
    _run(probes.steer, context)


@_command(split_flags, feature_flags, run_flags)
def ancestors(
    context: Context,
    models: Models,
    protocol: Annotated[
        Literal["default", "thesis"], Option(help="thesis, a published setup, selects on test.")
    ] = "default",
    probe: Probe = "linear",
    levels: Annotated[
        str, Option(help="The nodes to predict: any of leaf, parentN and root.")
    ] = "leaf,parent1,parent2,parent3,root",
    binary: Annotated[bool, Option("--binary", help="SST as negative or positive.")] = False,
    label: Annotated[str | None, Option(help="A node's label in CoNLL-U; upos by default.")] = None,
    function_tags: FunctionTags = False,
    example: Example = None,
    seeds: Seeds = None,
    controls: Controls = None,
    pooling: WordPooling = "auto",
    **_: object,
) -> None:
    """Probe each word's vector, at every layer, for the labels of the tree nodes above it."""
    _run(probes.ancestors, context)


@_command(split_flags, feature_flags, run_flags)
def structure(
    context: Context,
    models: Models,
    ranks: Annotated[
        str, Option(help="The largest is tried at every layer, and the others at the best.")
    ] = "8,32,128",
    example: Example = None,
    controls: Annotated[list[str] | None, control("random-weights is the only one here.")] = None,
    pooling: WordPooling = "auto",
    **_: object,
) -> None:
    """Fit structural probes, for distance and depth in dependency trees, to every layer."""
    _run(probes.structure, context)


@_command()
def parse(
    folder: Annotated[Path, Argument(metavar="RUN", help="The --out of `probes structure`.")],
    sentence: Annotated[list[str], Argument(help="Any sentence.")],
    out: Annotated[Path | None, Option(help="A folder for the drawing, JSON and CSV.")] = None,
    model: Moved = None,
    seed: Annotated[int, Option(help="Not used: parsing draws no random numbers.")] = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Draw the tree that a saved structural probe finds in a sentence."""
    text = " ".join(sentence)
    found = probes.parse(folder, text, out=out, model=model, device=device, overwrite=overwrite)
    _print(_tree_lines(found.words, found.heads), out)


@_command(run_flags)
def heads(
    context: Context,
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Hugging Face models. Several make a sweep.")
    ],
    dev: Dev,
    test: Test,
    train: Annotated[str | None, Option(help="Not used: nothing is trained.")] = None,
    min_arcs: Annotated[int, Option(help="The arcs in dev that a relation needs for a row.")] = 100,
    dtype: Dtype = "auto",
    feed: Feed = "auto",
    skip_long: SkipLong = False,
    keep_overlap: KeepOverlap = False,
    **_: object,
) -> None:
    """Find the attention head that best follows each dependency relation."""
    context.params.pop("train")  # accepted, so that the three splits can be pasted as they are
    _run(probes.heads, context)


@_command(run_flags)
def vision(
    context: Context,
    model: Model,
    images: Annotated[Path, Argument(help="An image, a folder, or a folder of class folders.")],
    shots: Annotated[str, Option(help="Numbers of labelled images a class to try.")] = "1,5,10",
    show: Annotated[int, Option(help="How many images to draw attention maps for.")] = 6,
    layer: Annotated[int | None, Option(help="The layer to draw.", show_default="the last")] = None,
    mass: Annotated[float, Option(help="The share of attention that a mask keeps.")] = 0.6,
    size: Annotated[
        int | None, Option(help="An image's side in pixels, if not the model's.")
    ] = None,
    dtype: Dtype = "auto",
    cache: Cache = None,
    keep_overlap: KeepOverlap = False,
    **_: object,
) -> None:
    """Draw a vision transformer's attention maps, and score its layers by few-shot accuracy."""
    _run(probes.vision, context)


@_command(split_flags, run_flags)
def finetune(
    context: Context,
    model: Model,
    label: Label = None,
    text_column: TextColumn = None,
    epochs: Annotated[int, Option(help="Passes over train. The best on dev is saved.")] = 3,
    batch_size: Annotated[int, Option(help="Sentences in a step.")] = 32,
    learning_rate: Annotated[float, Option("--learning-rate", "--lr", help="At its peak.")] = 3e-5,
    freeze: Annotated[int, Option(help="How many of the lowest layers to leave untrained.")] = 0,
    checkpoints: Annotated[int, Option(help="How many to save along the way, for a sweep.")] = 0,
    dtype: Dtype = "auto",
    skip_long: SkipLong = False,
    **_: object,
) -> None:
    """Fine-tune a model on sentence labels. Run the same command again to resume it."""
    _run(probes.finetune, context)


@_command()
def compare(
    context: Context,
    runs: Annotated[list[Path], Argument(help="--out folders. The first is the reference.")],
    out: Out,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Show what changed between two or more runs, with paired intervals."""
    _run(probes.compare, context)


@_command(run_flags)
def demo(
    context: Context,
    model: Annotated[str | None, Option(help="To probe.", show_default="DistilBERT")] = None,
    **_: object,
) -> None:
    """Probe a small model on a small generated treebank, and show the results."""
    from probes.reports.tables import summary

    for result in probes.demo(**for_api(context.params)):
        _print([result.command, *summary(result).lines(), ""])
    _print([], context.params["out"])


def main() -> None:
    log = logging.getLogger("probes")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    cli.run(app, to_save_memory="Try fewer --layers, --dtype bfloat16, or shorter rows.")


def _run(study: Callable[..., "probes.Result"], context: Context) -> None:
    """Call the study with the flags, or sweep it over several models, and print its table."""
    from probes.reports import tables

    given = for_api(context.params)
    models = given.pop("models", [])
    if len(models) > 1:
        results = probes.sweep(study, models, **given)
        lines, notes = tables.across_models(results).lines(), tables.notes_across_models(results)
    else:
        results = [study(*models, **given)]
        lines, notes = tables.printed(results[0]), results[0].notes
    took = f"Took {sum(result.minutes for result in results):.1f} minutes."
    _print([*lines, *(f"Note: {note}" for note in notes), took], given["out"])


def _print(lines: Iterable[str], out: Path | None = None) -> None:
    print(printable("\n".join([*lines, f"Open {Path(out, 'index.html')}"] if out else lines)))


def _tree_lines(
    words: Sequence[str], heads: Sequence[int | None], head: int = 0, indent: str = ""
) -> Iterator[str]:
    below = [word for word, own in enumerate(heads) if own == head]
    for word in below:
        branch, stem = ("└─ ", "   ") if word == below[-1] else ("├─ ", "│  ")
        yield indent + branch * bool(head) + words[word]
        yield from _tree_lines(words, heads, word + 1, indent + stem * bool(head))


def _count_lines(found: Mapping[str, Any]) -> Iterator[str]:
    for name, value in found.items():
        if isinstance(value, dict):
            listed = [f"{key} {count:,}" for key, count in value.items()]
            if name == "depths" and value:
                mean = sum(int(depth) * n for depth, n in value.items()) / sum(value.values())
                listed = [f"mean {mean:.1f}", f"deepest {max(map(int, value))}"]
            elif len(listed) > _MOST_LISTED:
                listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED:,} more"]
            value = ", ".join(listed)
        if name != "format_version" and value != "":
            shown = f"{value:,}" if isinstance(value, int) else value
            yield f"{name.replace('_', ' '):<20}{shown}"
