"""Which layers know a word's tag or feature, or a sentence's label?"""

from collections.abc import Callable, Iterable
from typing import Unpack

from probes.corpus import Corpus, Splits
from probes.errors import InputError, unknown
from probes.features.options import Extraction, FeatureOptions, Model
from probes.features.sources import load_features
from probes.files import PathLike, check_out
from probes.method.grid import Probe
from probes.method.targets import SENTIMENT, Target, column_labels
from probes.readers.corpora import read_splits
from probes.reports.publishing import publish
from probes.results import Result
from probes.studies.controls import Control, Controls
from probes.studies.labelling import probe_targets
from probes.studies.ledger import Ledger, described
from probes.studies.probing import Probing

MAX_CLASSES = 2000


def classify(
    model: Model,
    train: PathLike,
    dev: PathLike,
    test: PathLike,
    *,
    out: PathLike | None = None,
    label: str | None = None,
    text_column: str | None = None,
    probe: Probe = "linear",
    controls: Iterable[Control] = (),
    vectors: PathLike | None = None,
    seeds: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> Result:
    """Probe every layer for one label.

    In CoNLL-U, `label` is a column or a feature of each word, upos by default. In CSV or JSONL it
    is the column of each sentence's label. Bracketed trees give their root's label.
    """
    check_out(out, overwrite=overwrite)
    probing = Probing.of("default", probe, seeds, seed, Extraction.of(options).device)
    ledger = Ledger(seed)
    files = Splits(train, dev, test)
    corpora, ledger.notes = read_splits(files, label=label, text_column=text_column)
    is_by_word = corpora.train.format == "conllu"
    name = label or ("upos" if is_by_word else "label")
    if is_by_word:
        check_word_label(corpora, name)
    else:
        check_sentence_labels(corpora, label)
    extraction = Extraction.of(options, whole_sentences=not is_by_word)
    asked = Controls.of(controls, vectors, model, corpora, extraction)

    def labels(corpus: Corpus) -> list[str]:
        if is_by_word:
            return [one for sentence in corpus.sentences for one in column_labels(sentence, name)]
        return sentence_labels(corpus)

    features = load_features(model, corpora, extraction)
    ledger.notes += features.notes
    probe_targets(ledger, features, [Target.of(name, features.corpora.map(labels))], probing, asked)
    settings = {
        "format": corpora.train.format,
        "unit": "word" if is_by_word else "sentence",
        "label": name,
        "protocol": "default",
        "probe": probe,
        "seeds": len(probing.seeds),
        **asked.settings(),
        **features.settings(),
    }
    result = ledger.result(
        "classify", features.name, described(features.corpora._asdict()), settings
    )
    return publish(result, out)


def sentence_labels(corpus: Corpus) -> list[str]:
    names = SENTIMENT if corpus.format == "sentiment" else {}
    return [names.get(str(s.label), str(s.label)) for s in corpus.sentences]


def check_sentence_labels(corpora: Splits[Corpus], label: str | None) -> None:
    train = corpora.train
    if train.format == "conllu":
        raise InputError(f"{train.path} labels words. Give sentence labels: CSV, JSONL or SST.")
    if label and train.format != "table":
        raise InputError(f"--label chooses a column, and {train.path} has bracketed trees.")
    labels = sentence_labels(train)
    if len(labels) > 20 and len(set(labels)) > len(labels) / 2:
        raise InputError(
            f"{train.path}: {len(labels):,} sentences have {len(set(labels)):,} different labels. "
            "Name a column of classes with --label."
        )
    _check_classes(corpora, label or "the label", lambda corpus: set(sentence_labels(corpus)))


def check_word_label(corpora: Splits[Corpus], name: str) -> None:
    train = corpora.train
    columns = train.sentences[0].columns
    if name.lower() not in columns:
        keys = {key for sentence in train.sentences for own in sentence.features() for key in own}
        if name not in keys:
            raise unknown(
                f"column or feature in {train.path} named", name, [*columns, *sorted(keys)]
            )
    _check_classes(
        corpora, name, lambda c: {one for s in c.sentences for one in column_labels(s, name)}
    )


def _check_classes(
    corpora: Splits[Corpus], name: str, classes_of: Callable[[Corpus], set[str]]
) -> None:
    train, classes = corpora.train, classes_of(corpora.train)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{train.path}: {name} has {len(classes):,} different values, and a probe takes from 2 "
            f"to {MAX_CLASSES:,}. Choose another --label."
        )
    for corpus in (corpora.dev, corpora.test):
        if classes.isdisjoint(own := classes_of(corpus)):
            here, there = (", ".join(sorted(some)[:5]) for some in (own, classes))
            raise InputError(
                f"{corpus.path} has labels such as {here}, and none of them is in {train.path}, "
                f"which has {there}. Give labelled splits that name their classes alike."
            )
