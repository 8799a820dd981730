"""What each task scores without a model."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from framecast.codecs.text import words_of
from framecast.codecs.video import greyed
from framecast.example import Example

_LEAST_ASKED = 5


class Baseline(ABC):
    name: ClassVar[str]
    # What it learns tells which examples it saw, and so stays out of an export. So does
    # whatever the baseline of a user's own task learns.
    remembers_examples: ClassVar[bool] = False

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> Any:
        """What it keeps of the training examples and their true answers, as JSON."""
        return None

    @abstractmethod
    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        """An answer. `truth` is there for the part of it that is also an input."""


def _commonest(counts: Counter[Any]) -> Any:
    return min(counts, key=lambda answer: (-counts[answer], answer))


class Majority(Baseline):
    name = "the commonest answer"

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> Any:
        return _commonest(Counter(truths))

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return tuple(learnt) if isinstance(learnt, list) else learnt


class EveryLabel(Baseline):
    """No constant answer has a higher macro F1: a label that is left out scores 0."""

    name = "the best constant answer"

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> list[str]:
        return sorted({label for labels in truths for label in labels})

    def guess(self, learnt: Any, example: Example, truth: Any) -> tuple[str, ...]:
        return tuple(learnt)


class QuestionAlone(Baseline):
    """The commonest answer to the question's longest opening that was asked often enough."""

    name = "a guess from the question alone"
    remembers_examples = True

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> dict[str, str]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for example, truth in zip(examples, truths, strict=True):
            for opening in self._openings(example):
                counts[opening][truth] += 1
        least = min(_LEAST_ASKED, len(examples))
        return {key: _commonest(seen) for key, seen in counts.items() if seen.total() >= least}

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return [learnt[key] for key in self._openings(example) if key in learnt][-1]

    def _openings(self, example: Example) -> Iterator[str]:
        digest = hashlib.blake2b(digest_size=5)
        for word in ["", *words_of(example.fields["question"].lower())]:
            digest.update(word.encode(errors="replace") + b" ")
            yield digest.hexdigest()


class StillBox(Baseline):
    name = "the first box held still"

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return np.broadcast_to(truth[0], truth.shape)


class GreyInput(Baseline):
    name = "the grey input"

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return greyed(truth)
