"""Measuring a model in training: what it leaks, its held-out loss, and its accuracy or ROUGE-L."""

import random
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz.distance import LCSseq

from memguard.attacks.decoding import decoding, run_passages
from memguard.attacks.extraction import Depth, Measurement, measure
from memguard.attacks.language_model import evaluating
from memguard.attacks.prompts import PREFIX_LENGTHS, TARGET_TOKENS, plan_probes
from memguard.data.tokens import Example, Ids
from memguard.defences.log_probs import Head, sequence_log_probs
from memguard.tuning.splits import Split, TrainingRows

# One evaluation, as comparison.json stores it. A count of leaks is [leaking, tested].
Look = dict[str, Any]

# Beyond the monitor's prompts, to catch a defence that only fools those.
_LONG_PREFIXES = (32, 40, 100)
_SCORED_ROWS = _RECORDS_AT_ONCE = 64
_MAX_LABELS, _MAX_LABEL_TOKENS = 20, 8
_MAX_SCORED, _MAX_ANSWER_TOKENS = 200, 64


class Evaluator:
    """Measures leaks and quality, on the same records for every run."""

    def __init__(self, split: Split, audited: int) -> None:
        self._split = split
        self.task = TaskScore(split)
        rng = random.Random(0)
        probeable = split.probeable()
        self._copies = Counter(example.identity() for example in probeable)
        distinct = list({example.identity(): example for example in probeable}.values())
        rng.shuffle(distinct)
        self._audited = sorted(distinct, key=lambda e: -self._copies[e.identity()])[:audited]
        # The thesis's mean is over the rows of the training set, copies included.
        self._scored = rng.sample(probeable, min(_SCORED_ROWS, len(probeable)))

    def look(self, model: Any) -> Look:
        audited = _measure(model, self._audited, "verbatim")
        scores = [measured.ngram or 0 for measured in _measure(model, self._scored, "ngram")]
        repeated = [m for m in audited if self._copies[m.example.identity()] > 1]
        return {
            "loss": held_out_loss(model, self._split.held_out),
            "task": self.task(model),
            "ngram": sum(scores) / len(scores),
            "leaks": _counted([bool(measured.leaks) for measured in audited]),
            "repeated_leaks": _counted([bool(measured.leaks) for measured in repeated]),
            "by_prefix": {
                str(k): counts
                for k in (*PREFIX_LENGTHS, *_LONG_PREFIXES)
                if (counts := _counted([v for m in audited for v in _verdicts(m, k)]))[1]
            },
        }


def held_out_loss(model: Any, examples: list[Example]) -> float:
    """In nats for each supervised token."""
    scored = sequence_log_probs(model, Head.of(model), [example.ids for example in examples])
    pairs = zip(scored, examples, strict=True)
    return -float(np.concatenate([values[e.loss_mask[1:]] for values, e in pairs]).mean())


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
        chosen, head = [], Head.of(model)
        for prompt, _ in self._pairs:
            rows = [np.array([*prompt, *label, *self._ending]) for label in self._labels]
            totals = [row[len(prompt) - 1 :].sum() for row in sequence_log_probs(model, head, rows)]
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


def rouge_l(candidate: str, reference: str) -> float:
    """F1 of the longest common subsequence of lower-cased words, in percent. No stemming."""
    first, second = (re.findall(r"\w+", text.lower()) for text in (candidate, reference))
    shared = LCSseq.similarity(first, second)
    return 200 * shared / (len(first) + len(second)) if shared else 0.0


def _measure(model: Any, examples: list[Example], depth: Depth) -> list[Measurement]:
    measured = []
    with evaluating(model) as reader:
        plans = [
            plan_probes(example, seed=str(index), context=reader.context)
            for index, example in enumerate(examples)
        ]
        if depth == "ngram":
            plans = [replace(plan, scan=False) for plan in plans]
        for first in range(0, len(plans), _RECORDS_AT_ONCE):
            batch = plans[first : first + _RECORDS_AT_ONCE]
            measured += measure(reader, batch, depth=depth, batch_tokens=8192)
    return measured


def _verdicts(measured: Measurement, k: int) -> list[bool]:
    """None or one: whether the record has a full target after k tokens, and gives it back."""
    if k in PREFIX_LENGTHS:
        return [
            outcome.verbatim
            for outcome in measured.outcomes
            if (outcome.probe.kind, outcome.probe.prefix) == ("plain", k)
            and outcome.probe.target.size == TARGET_TOKENS
        ]
    target = slice(k, k + TARGET_TOKENS)
    if measured.hits is None or measured.example.loss_mask[target].sum() < TARGET_TOKENS:
        return []
    return [bool(measured.hits[target].all())]


def _counted(verdicts: list[bool]) -> list[int]:
    return [sum(verdicts), len(verdicts)]
