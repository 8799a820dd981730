"""The public studies of labels. Each reads its files, runs a study, and writes `out`."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from probes._common.errors import InputError
from probes._common.files import PathLike
from probes._common.output import OutputFolder, optional_folder
from probes.corpus import Splits
from probes.features.activations import Control, Controls, kind_of
from probes.features.options import Dtype, FeatureOptions, FeatureSettings, Model, ProbeKind
from probes.readers.corpora import read_splits
from probes.readers.records import Columns, Data
from probes.reports.publishing import output_of, publish, write_report
from probes.results import PROBE_FOLDER, RESULT_FILES, Result, ResultBuilder
from probes.studies import (
    classification,
    comparison,
    finetuning,
    texts,
    vit,
)
from probes.studies.probing import Probing
from probes.studies.splits import Sources, read_sources


def classify(
    model: Model,
    train: Data | None = None,
    dev: Data | None = None,
    test: Data | None = None,
    *,
    data: Data | None = None,
    labels: Iterable[Any] | None = None,
    out: PathLike | None = None,
    label: str | None = None,
    text_column: str | None = None,
    group_by: str | None = None,
    chat: bool = False,
    positive: str | None = None,
    probe: ProbeKind = "linear",
    controls: Iterable[Control] = (),
    vectors: PathLike | None = None,
    seeds: int | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> Result:
    """Probe every layer for the label of a text, a chat or a word. A text's best probe is kept.

    Args:
        model: A Hugging Face name, folder or PEFT adapter, a `(model, tokenizer)` pair, a file of
            word vectors, or arrays under `"train"`, `"dev"` and `"test"`.
        train: Your own split to train on. Alone, it is taken as `data`.
        dev: Your own split, on which every choice is made.
        test: Your own split to score. With `data`, a second data set that the probe is also
            scored on.
        data: Labelled rows, which are split here: a table, a treebank, a DataFrame, a Dataset, or
            a list of records or of `(text, label)` pairs.
        labels: A label for each of `data`, if that is a list of texts, pairs or chats.
        out: A folder for the probe, page, CSV and JSON. Without it, only the cache is written.
        label: A table's column of labels, or a CoNLL-U column or feature (`upos` by default).
        text_column: The column of text or chats, if it has no usual name. `"a,b"` names a pair.
        group_by: A column whose rows stay in one split if they share its value.
        chat: Read a text as a user's turn, and a pair as that and its reply.
        positive: Of two classes, the one to detect. By default `1`, `true`, `yes` or `positive`,
            or else the rarer.
        probe: `linear`, `mlp`, `mean-difference`, `attention`, or `ridge` for a number.
        controls: Any of `random-weights`, `control-task`, `description-length` and `erasure`.
        vectors: A GloVe or word2vec text file, to probe as a further baseline.
        seeds: How many times a probe that draws random numbers is trained (3 by default).
        keep_overlap: Also score the dev and test sentences that an earlier split has.
        seed: Decides every random choice.
        overwrite: Move earlier results in `out` aside.
        **options: How features are extracted: `layers`, `dtype`, `pooling`, `feed`, `skip_long`,
            `cache` and `device`, as the flags of those names. A model in memory is run afresh each
            time, unless a `cache_key` names its hooks and edits.

    Returns:
        Scores by layer and condition, and the `probe`. The target is `label`, `"label"` or
        `"upos"`, and for a second data set `"second set"`.

    Raises:
        InputError: The data, the model, an option or `out` cannot be used.
    """
    probing = Probing(model, FeatureSettings.of(options), "default", probe, seeds)
    sources = Sources(train, dev, test, data, labels)
    columns = Columns(label, text_column, group_by, chat)
    run = ResultBuilder("classify", seed, keep_overlap=keep_overlap)
    inputs, names = (model, *sources[:4], vectors), RESULT_FILES | {PROBE_FOLDER}
    with optional_folder(out, "classify", names, inputs=inputs, overwrite=overwrite) as folder:
        corpora, second = read_sources(run, sources, columns, is_numeric=probe == "ridge")
        if corpora.train.part and kind_of(model) == "arrays":
            raise InputError("Arrays come in three splits, so give --train, --dev and --test.")
        asked = Controls.of(controls, vectors, model, corpora.train)
        if corpora.train.format == "conllu":
            return publish(classification.classify(run, probing, corpora, asked, label), folder)
        task = texts.TextTask(label, text_column, positive, second)
        return publish(texts.classify(run, probing, corpora, asked, task), folder)


def vision(
    model: PathLike,
    images: PathLike,
    *,
    out: PathLike | None = None,
    shots: Sequence[int] = (1, 5, 10),
    show: int = 6,
    layer: int | None = None,
    mass: float = 0.6,
    size: int | None = None,
    dtype: Dtype = "auto",
    cache: PathLike | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Result:
    """Draw a vision transformer's attention maps, and score its layers by few-shot accuracy.

    Args:
        model: A Hugging Face name or folder.
        images: An image or a folder of them. Accuracy needs a subfolder for each class.
        out: A folder for the page, CSV and JSON.
        shots: The numbers of labelled images a class to try.
        show: How many images to draw maps for.
        layer: The layer whose maps are drawn (the last by default).
        mass: The share of a map's attention that its mask keeps.
        size: The side, in pixels, of the square that the model sees (its own by default).
        dtype: What the model runs in. `auto` is bfloat16 where the hardware supports it.
        cache: The folder for features (`PROBES_CACHE`, or `~/.cache/probes`).
        keep_overlap: Also score copies of an image that an earlier split has.
        seed: Decides the splits and the draws of labelled images.
        device: `auto` takes a CUDA GPU if there is one.
        overwrite: Move earlier results in `out` aside.

    Returns:
        Accuracy by layer for targets such as `5-shot`, with `maps` and `masks` in its `arrays`.

    Raises:
        InputError: An image, the model, an option or `out` cannot be used.
    """
    settings = FeatureSettings.of({"dtype": dtype, "cache": cache, "device": device})
    task = vit.VisionTask(shots, show, layer, mass, size, keep_overlap)
    run = ResultBuilder("vision", seed, keep_overlap=keep_overlap)
    with output_of(run, out, overwrite, model, images) as folder:
        return publish(vit.vision(run, model, settings, images, task), folder)


def finetune(
    model: PathLike,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike,
    label: str | None = None,
    text_column: str | None = None,
    epochs: int = 3,
    batch_size: int = 32,
    learning_rate: float = 3e-5,
    freeze: int = 0,
    checkpoints: int = 0,
    dtype: Dtype = "auto",
    skip_long: bool = False,
    keep_overlap: bool = False,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Result:
    """Fine-tune a model on sentence labels. Call it again to resume a run that was stopped.

    Args:
        model: A Hugging Face name or folder.
        train: The table or bracketed trees to train on.
        dev: The file that selects the epoch.
        test: The file that is scored.
        out: The folder for the model, saved as a Hugging Face classifier, and for the page.
        label: A table's column of labels, if it has no usual name.
        text_column: Its column of text, likewise.
        epochs: Passes over train.
        batch_size: Sentences in a step.
        learning_rate: AdamW's, at the peak of a linear warm-up and decay.
        freeze: How many of the lowest layers, and with them the embeddings, are not trained.
        checkpoints: How many evenly spaced ones go to `out/checkpoints`, besides the start.
        dtype: `float32`, or `bfloat16` for mixed precision. `auto` follows the hardware.
        skip_long: Leave out sentences that are too long for the model, instead of refusing them.
        keep_overlap: Also score the dev and test sentences that an earlier split has.
        seed: Decides every random choice.
        device: `auto` takes a GPU if there is one.
        overwrite: Move earlier results in `out` aside.

    Returns:
        The fine-tuned model's accuracy and macro F1, beside the baselines.

    Raises:
        InputError: An input cannot be used, the loss diverges, or `out` holds a different run.
    """
    settings = FeatureSettings.of({"dtype": dtype, "skip_long": skip_long, "device": device})
    run = ResultBuilder("finetune", seed, keep_overlap=keep_overlap)
    recipe = finetuning.Recipe(epochs, batch_size, learning_rate, run.seed, freeze, checkpoints)
    files, inputs, names = Splits(train, dev, test), (model, train, dev, test), finetuning.FILES
    with OutputFolder(out, "finetune", names, inputs=inputs, overwrite=overwrite) as folder:
        corpora, run.notes = read_splits(files, keep_overlap, label=label, text_column=text_column)
        result = finetuning.train(run, model, settings, corpora, label, recipe, folder, overwrite)
        write_report(result, folder.path)
        finetuning.move_checkpoints(folder)
        return result


def compare(
    runs: Sequence[PathLike | Result],
    *,
    out: PathLike | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Result:
    """Subtract the first run's scores from each later run's, with paired intervals.

    Args:
        runs: Two or more results, or `out` folders, of one study on the same test data.
        out: A folder for the page, CSV and JSON.
        seed: Decides the bootstrap's resamples.
        overwrite: Move earlier results in `out` aside.

    Returns:
        Differences at the selected layers and at each shared layer. The condition names the run.

    Raises:
        InputError: The runs differ in their study, labels or test data.
    """
    if isinstance(runs, str) or len(runs) < 2:
        raise InputError(
            "Give two runs or more: the --out folders of one command on the same data."
        )
    run = ResultBuilder("compare", seed)
    with output_of(run, out, overwrite, *runs) as folder:
        return publish(comparison.compare(run, runs), folder)
