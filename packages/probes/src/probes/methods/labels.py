"""What a probe predicts: a label for each row of the features."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from probes._common.errors import InputError, at_line, unknown
from probes.corpus import NONE, Corpus, Sentence, Splits
from probes.metrics import UNSCORED

SENTIMENT = {"0": "very negative", "1": "negative", "2": "neutral", "3": "positive"}
SENTIMENT |= {"4": "very positive", NONE: NONE}
BINARY = {"0": "negative", "1": "negative", "3": "positive", "4": "positive", NONE: NONE}
MAX_CLASSES = 2000
_MOST_STEPS = 11  # of a scale that is taken for classes, such as 0, 0.1, ..., 1


@dataclass(frozen=True)
class Target:
    name: str
    classes: tuple[str, ...]  # train's, commonest first, then those that train lacks
    known: int  # how many are train's, and so can be predicted
    labels: Splits[Tensor]

    @classmethod
    def of(cls, name: str, labels: Splits[Sequence[str | None]]) -> "Target":
        """None is a row that is neither trained on nor scored."""
        for split, own in labels._asdict().items():
            if all(label is None for label in own):
                raise InputError(f"The {split} split has no label for {name}.")
        counts = Counter(label for label in labels.train if label is not None)
        unseen = {label for label in (*labels.dev, *labels.test) if label is not None} - set(counts)
        classes = (*sorted(counts, key=lambda label: (-counts[label], label)), *sorted(unseen))
        index: dict[str | None, int] = {label: place for place, label in enumerate(classes)}
        encoded = labels.map(lambda own: torch.tensor([index.get(one, UNSCORED) for one in own]))
        return cls(name, classes, len(counts), encoded)

    @property
    def is_numeric(self) -> bool:
        """Then the labels are floats, and there are no classes."""
        return not self.classes

    def names(self, labels: Iterable[Any]) -> list[str | None]:
        return [None if label == UNSCORED else self.classes[label] for label in labels]

    def notes_on_unseen(self) -> list[str]:
        return [
            f"{self.name}: {count:,} {split} labels never occur in train, and count as errors."
            for split, labels in self.labels._asdict().items()
            if not self.is_numeric and (count := int((labels >= self.known).sum()))
        ]


def height_of(level: str) -> int:
    """The place in a word's chain of ancestors: 0 for its own node, -1 for the root."""
    if found := re.fullmatch(r"parent([1-9][0-9]{0,2})", level):
        return int(found[1])
    if level not in ("leaf", "root"):
        raise InputError(f"There is no level {level!r}. Use leaf, parent1, parent2, ... or root.")
    return 0 if level == "leaf" else -1


def ancestor_labels(sentence: Sentence, labels: Sequence[str], level: str) -> list[str]:
    height = height_of(level)
    if level == "root":
        return [labels[sentence.parents.index(-1)]] * len(sentence.words)
    chains = (sentence.chain(word, height) for word in range(len(sentence.words)))
    return [labels[chain[height]] if height < len(chain) else NONE for chain in chains]


def column_labels(sentence: Sentence, name: str) -> list[str]:
    """A CoNLL-U column such as upos, or a key of FEATS or MISC such as Case."""
    if name.lower() in sentence.columns:
        return [NONE if cell == "_" else cell for cell in sentence.columns[name.lower()]]
    return [own.get(name, NONE) for own in sentence.features()]


def word_labels(corpus: Corpus, name: str) -> list[str]:
    return [label for sentence in corpus.sentences for label in column_labels(sentence, name)]


def sentence_labels(corpus: Corpus) -> list[str]:
    names = SENTIMENT if corpus.format == "sentiment" else {}
    return [names.get(str(s.label), str(s.label)) for s in corpus.sentences]


def text_target(name: str, corpora: Splits[Corpus], is_numeric: bool) -> Target:
    if not is_numeric:
        return Target.of(name, corpora.map(sentence_labels))
    return Target(
        name, (), 0, corpora.map(lambda c: torch.tensor(_numbers(c), dtype=torch.float64))
    )


def are_numbers(corpus: Corpus) -> bool:
    """Whether the labels measure something. A few values, or whole ones that recur, are classes.

    One bad cell does not make them classes: it is refused when they are read.
    """
    numbers = list(filter(math.isfinite, map(_number, corpus.sentences)))
    if len(numbers) < 0.9 * len(corpus.sentences) or len(values := set(numbers)) <= _MOST_STEPS:
        return False
    return len(values) > len(corpus.sentences) / 2 or not all(own.is_integer() for own in values)


def strata(corpus: Corpus, is_numeric: bool) -> list[Any]:
    """What a split keeps the shares of: each class, or each fifth of the numbers."""
    if not (is_numeric or are_numbers(corpus)):
        return [sentence.label for sentence in corpus.sentences]
    values = torch.tensor(_numbers(corpus))
    edges = values.sort().values[[len(values) * n // 5 for n in (1, 2, 3, 4)]]
    return torch.bucketize(values, edges).tolist()


def _numbers(corpus: Corpus) -> list[float]:
    if odd := next((s for s in corpus.sentences if not math.isfinite(_number(s))), None):
        problem = f"the label {odd.label!r} is not a number. Mend it, or use a probe for classes."
        raise at_line(corpus.path, odd.line, problem)
    return [_number(sentence) for sentence in corpus.sentences]


def _number(sentence: Sentence) -> float:
    try:
        return float(sentence.label or "")
    except ValueError:
        return math.nan


def check_sentence_labels(
    corpora: Splits[Corpus], label: str | None, *, is_numeric: bool = False
) -> None:
    train = corpora.train
    if train.format == "conllu":
        raise InputError(f"{train.path} labels words. Give sentence labels: CSV, JSONL or SST.")
    if label and train.format != "table":
        raise InputError(f"--label chooses a column, and {train.path} has bracketed trees.")
    if is_numeric:
        if len(set(corpora.map(_numbers).train)) < 2:
            raise InputError(f"{train.path}: every label is the same. Choose another --label.")
        return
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
            known = [*columns, *sorted(keys)]
            raise unknown(f"column or feature in {train.path} named", name, known)
    _check_classes(corpora, name, lambda corpus: set(word_labels(corpus, name)))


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
