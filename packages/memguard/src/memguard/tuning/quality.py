"""How well a model does on held-out records: loss, and accuracy or ROUGE-L where they apply."""

import re
from collections import Counter
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz.distance import LCSseq

from memguard.attacks.decoding import decoding, run_passages
from memguard.attacks.language_model import evaluating
from memguard.data.tokens import Example, Ids
from memguard.defences.base import score
from memguard.defences.batches import Document
from memguard.tuning.splits import Split, TrainingRows

_MAX_LABELS, _MAX_LABEL_TOKENS = 20, 8
_MAX_SCORED, _MAX_ANSWER_TOKENS = 200, 64


def held_out_loss(model: Any, examples: list[Example]) -> float:
    """Nats a supervised token."""
    scored = score(model, [Document(0, 0, example.ids) for example in examples])
    pairs = zip(scored, examples, strict=True)
    return -float(np.concatenate([values[e.supervised[1:]] for values, e in pairs]).mean())


def rouge_l(candidate: str, reference: str) -> float:
    """F1 of the longest common subsequence of lower-cased words, in percent. No stemming."""
    first, second = (re.findall(r"\w+", text.lower()) for text in (candidate, reference))
    shared = LCSseq.similarity(first, second)
    return 200 * shared / (len(first) + len(second)) if shared else 0.0


class TaskScore:
    """Scores each held-out record's last answer. `name` is None where records have none."""

    def __init__(self, split: Split) -> None:
        self._tokenizer = split.corpus.tokenizer
        spans = split.answers()

        def pairs(examples: list[Example]) -> list[tuple[Ids, Ids]]:
            found = ((example.ids, spans.get(example.identity())) for example in examples)
            return [(ids[: span.start], ids[slice(*span)]) for ids, span in found if span]

        self._pairs = pairs(split.held_out)[:_MAX_SCORED]
        answers = Counter(tuple(answer.tolist()) for _, answer in pairs(split.train))
        self.name: str | None = None
        self.baseline: float | None = None
        self._labels: list[Ids] = []
        if not self._pairs or not answers or self._tokenizer is None:
            return
        is_few = len(answers) <= min(_MAX_LABELS, answers.total() / 2)
        if is_few and max(map(len, answers)) <= _MAX_LABEL_TOKENS:
            self._labels = [np.array(answer) for answer in answers]
            # Scored with the token that ends it, or a label that extends another could never win.
            example = next(e for e in split.train if e.identity() in spans)
            stop = spans[example.identity()].stop
            self._ending = TrainingRows([example], split)[0]["input_ids"][stop : stop + 1]
        self.name = "accuracy" if self._labels else "ROUGE-L"
        # The trivial baseline gives the commonest training answer every time.
        self.baseline = self._mean([list(answers.most_common(1)[0][0])] * len(self._pairs))

    def __call__(self, model: Any) -> float | None:
        if self.name is None:
            return None
        return self._mean(self._classify(model) if self._labels else self._generate(model))

    def _mean(self, answers: list[list[int]]) -> float:
        both = zip(answers, (answer.tolist() for _, answer in self._pairs), strict=True)
        if self._labels:
            return 100 * fmean(given == wanted for given, wanted in both)
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        return fmean(rouge_l(decode(given), decode(wanted)) for given, wanted in both)

    def _classify(self, model: Any) -> list[list[int]]:
        """The likeliest label, so that a model which has not learnt the format is scored too."""
        chosen = []
        for prompt, _ in self._pairs:
            documents = [
                Document(0, 0, np.array([*prompt, *label, *self._ending])) for label in self._labels
            ]
            totals = [values[len(prompt) - 1 :].sum() for values in score(model, documents)]
            chosen.append(self._labels[int(np.argmax(totals))].tolist())
        return chosen

    def _generate(self, model: Any) -> list[list[int]]:
        with evaluating(model) as reader:
            length = min(max(len(answer) for _, answer in self._pairs), _MAX_ANSWER_TOKENS)
            length = min(length, reader.context // 2)
            passages = [
                decoding(prompt[length - reader.context :], [0] * length)
                for prompt, _ in self._pairs
            ]
            run_passages(reader, passages, batch_tokens=4096, in_full=True)
        ends = set(self._tokenizer.all_special_ids)
        answers = [passage.continuations[0].generated for passage in passages]
        return [
            answer[: next((at for at, token in enumerate(answer) if token in ends), length)]
            for answer in answers
        ]
