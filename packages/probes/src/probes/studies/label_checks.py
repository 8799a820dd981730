"""Whether the splits have labels that a classifier can learn."""

from collections.abc import Callable

from probes._common.errors import InputError, unknown
from probes.corpus import Corpus, Splits
from probes.method.targets import column_labels, sentence_labels

MAX_CLASSES = 2000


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
