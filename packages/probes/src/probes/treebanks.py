"""The public studies of trees: `ancestors`, `structure`, `parse` and `heads`."""

from collections.abc import Iterable, Sequence
from typing import Literal, Unpack

from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes.corpus import Splits
from probes.features.activations import Control, Controls
from probes.features.options import Dtype, FeatureOptions, FeatureSettings, Feed, Model
from probes.methods.classifiers import Network, ProtocolName
from probes.readers.corpora import check_splits, read_corpus, read_splits
from probes.reports.publishing import PARSE_FILES, output_of, publish, publish_parse
from probes.results import Result, ResultBuilder, load_result
from probes.studies import (
    attention_heads,
    classification,
    trees,
)
from probes.studies.probing import Probing
from probes.studies.trees import Parse

LEVELS = ("leaf", "parent1", "parent2", "parent3", "root")
_THESIS_FEATURES = {"pooling": "first", "feed": "words", "start_token": False}


def ancestors(
    model: Model,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    protocol: ProtocolName = "default",
    probe: Network = "linear",
    levels: Sequence[str] = LEVELS,
    binary: bool = False,
    label: str | None = None,
    function_tags: bool = False,
    controls: Iterable[Control] = (),
    vectors: PathLike | None = None,
    example: int | None = None,
    seeds: int | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> Result:
    """Probe each word's vector, at every layer, for the labels of the tree nodes above it.

    Args:
        model: Anything that `classify` takes.
        train: The bracketed trees or CoNLL-U file that the probes are trained on.
        dev: The file that stops training and selects the layer.
        test: The file that is scored.
        out: A folder for the page, CSV and JSON.
        protocol: `thesis` repeats a published setup, which selects the seed and layer on test.
        probe: `linear` is softmax regression, and `mlp` adds one hidden layer.
        levels: Any of `leaf`, `parent1`, `parent2`, ... and `root`.
        binary: On SST, merge the classes into negative and positive, and leave out neutral.
        label: The CoNLL-U column or feature that labels a node (`upos` by default).
        function_tags: Keep `NP-SBJ` apart from `NP` in bracketed trees.
        controls: Any of `random-weights`, `control-task`, `description-length` and `erasure`.
        vectors: A GloVe or word2vec text file, to probe as a further baseline.
        example: The test sentence that the page draws, counting from 1.
        seeds: How many times each probe is trained (3, or 5 for `thesis`).
        keep_overlap: Also score the dev and test sentences that an earlier split has.
        seed: Decides every random choice.
        overwrite: Move earlier results in `out` aside.
        **options: How features are extracted, as in `classify`.

    Returns:
        Accuracy and macro F1 by layer and condition, with each level as a target.

    Raises:
        InputError: The data, the model, an option or `out` cannot be used.
    """
    settings = FeatureSettings.of(options, **(_THESIS_FEATURES if protocol == "thesis" else {}))
    probing = Probing(model, settings, protocol, probe, seeds)
    files = Splits(train, dev, test)
    run = ResultBuilder("ancestors", seed, function_tags=function_tags, keep_overlap=keep_overlap)
    with output_of(run, out, overwrite, model, *files, vectors) as folder:
        corpora, run.notes = read_splits(files, keep_overlap, function_tags=function_tags)
        asked = Controls.of(controls, vectors, model, corpora.train)
        task = classification.AncestorTask(levels, label, binary, example)
        return publish(classification.ancestors(run, probing, corpora, asked, task), folder)


def structure(
    model: Model,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    ranks: Sequence[int] = (8, 32, 128),
    controls: Iterable[Literal["random-weights"]] = (),
    vectors: PathLike | None = None,
    example: int | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> Result:
    """Fit structural probes, for distance and depth in dependency trees, to every layer.

    Args:
        model: Anything that `classify` takes.
        train: The CoNLL-U file that the probes are trained on.
        dev: The file that stops training and selects the layer.
        test: The file that is scored.
        out: A folder for the page, CSV, JSON, and the probes that `parse` uses.
        ranks: Every layer is probed at the largest, and the best layer at the others.
        controls: `random-weights` also probes the untrained architecture.
        vectors: A GloVe or word2vec text file, to probe as a further baseline.
        example: The test sentence that the page draws, counting from 1.
        keep_overlap: Also score the dev and test sentences that an earlier split has.
        seed: Decides every random choice.
        overwrite: Move earlier results in `out` aside.
        **options: How features are extracted, as in `classify`.

    Returns:
        UUAS, root accuracy and Spearman correlation, for the targets `distance` and `depth`.

    Raises:
        InputError: The data, the model, an option or `out` cannot be used.
    """
    settings, files = FeatureSettings.of(options), Splits(train, dev, test)
    run = ResultBuilder("structure", seed, keep_overlap=keep_overlap)
    with output_of(run, out, overwrite, model, *files, vectors) as folder:
        corpora, run.notes = read_splits(files, keep_overlap)
        asked = Controls.of(controls, vectors, model, corpora.train)
        result = trees.structure(run, model, settings, corpora, asked, ranks, example)
        return publish(result, folder)


def parse(
    run: PathLike,
    sentence: str,
    *,
    out: PathLike | None = None,
    model: Model | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Parse:
    """Return the tree that saved structural probes find in a sentence.

    Args:
        run: The `out` folder of `structure`.
        sentence: Any text of up to 100 words.
        out: A folder for the drawing, CSV and JSON.
        model: Where the probed model is now, if it has moved.
        device: `auto` takes a GPU if there is one.
        overwrite: Move earlier results in `out` aside.

    Raises:
        InputError: `run` holds no such probes, or the model is not the one they were fitted to.
    """
    inputs = run, model
    with optional_folder(out, "parse", PARSE_FILES, inputs=inputs, overwrite=overwrite) as folder:
        saved = load_result(run)
        found = trees.parse(saved, run, sentence, model, device)
        if folder:
            publish_parse(found, saved, folder)
        return found


def heads(
    model: Model,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    min_arcs: int = 100,
    dtype: Dtype = "auto",
    feed: Feed = "auto",
    skip_long: bool = False,
    keep_overlap: bool = False,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Result:
    """Find the attention head that best follows each dependency relation.

    Args:
        model: A Hugging Face name or folder, or a `(model, tokenizer)` pair.
        dev: The CoNLL-U file on which each relation's head is chosen.
        test: The file on which that head is scored.
        out: A folder for the page, CSV and JSON.
        min_arcs: The arcs that a relation needs in dev to be scored on its own.
        dtype: What the model runs in. `auto` is bfloat16 where the hardware supports it.
        feed: `text` is the sentence as written, and `words` puts a space between all words.
        skip_long: Leave out sentences that are too long for the model, instead of refusing them.
        keep_overlap: Also score the test sentences that dev has.
        seed: Decides the bootstrap's resamples.
        device: `auto` takes a GPU if there is one.
        overwrite: Move earlier results in `out` aside.

    Returns:
        For each relation, the accuracy of each layer's best head and of the best fixed offset.

    Raises:
        InputError: The data, the model, an option or `out` cannot be used.
    """
    options = {"dtype": dtype, "feed": feed, "skip_long": skip_long, "device": device}
    settings = FeatureSettings.of(options)
    run = ResultBuilder("heads", seed, min_arcs=min_arcs, keep_overlap=keep_overlap)
    with output_of(run, out, overwrite, model, dev, test) as folder:
        corpora = {"dev": read_corpus(dev), "test": read_corpus(test)}
        corpora, run.notes = check_splits(corpora, keep_overlap)
        return publish(attention_heads.heads(run, model, settings, corpora, min_arcs), folder)
