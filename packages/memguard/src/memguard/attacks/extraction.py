"""Carrying out the probes and scans of a batch of records."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from memguard.attacks.decoding import Continuation, Passage, Scores, run_passages
from memguard.attacks.language_model import LanguageModel
from memguard.attacks.ngram import ngram_score
from memguard.attacks.prompts import TARGET_TOKENS, Extraction, Plan, Probe
from memguard.data.tokens import Example, Ids, Mask, Span, runs

# "verbatim" needs no decoding; "full" decodes every target to its end, to be shown.
Depth = Literal["verbatim", "ngram", "full"]

# Few records survive this many predictions, and those that do not need no further work.
_SCREEN_TOKENS = 4


@dataclass(slots=True)
class Outcome:
    probe: Probe
    verbatim: bool = False
    ngram: float | None = None
    generated: list[int] = field(default_factory=list, repr=False)


@dataclass(slots=True)
class Measurement:
    example: Example
    outcomes: list[Outcome]
    # The supervised tokens that the scan predicted; None if there was no scan.
    hits: Mask | None = field(default=None, repr=False)
    scores: Scores | None = field(default=None, repr=False)

    @property
    def counted(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.probe.counted]

    @property
    def runs(self) -> list[Span]:
        return [] if self.hits is None else runs(self.hits)

    @property
    def leaks(self) -> list[Span]:
        """Every target and every run that came back verbatim."""
        targets = [outcome.probe.target for outcome in self.counted if outcome.verbatim]
        if self.hits is None:
            return targets
        positions = np.flatnonzero(self.example.supervised)
        leaked = np.zeros_like(self.hits)
        for run in self._supervised_runs():
            leaked[positions[slice(*run)]] = run.size >= TARGET_TOKENS
        return targets + runs(leaked)

    @property
    def longest_run(self) -> int:
        return max((run.size for run in self._supervised_runs()), default=0)

    def _supervised_runs(self) -> list[Span]:
        """Counted in supervised tokens, so that a run goes on from one short turn to the next."""
        return [] if self.hits is None else runs(self.hits[self.example.supervised])

    @property
    def ngram(self) -> float | None:
        scores = [outcome.ngram for outcome in self.counted if outcome.ngram is not None]
        return sum(scores) / len(scores) if scores else None

    @property
    def tested(self) -> int:
        """How many tokens lie in a target that could have made this record leak."""
        supervised = int(self.example.supervised.sum())
        if self.hits is not None and supervised >= TARGET_TOKENS:
            return supervised
        return tokens_in([outcome.probe.target for outcome in self.counted])


def tokens_in(spans: list[Span]) -> int:
    return len({position for span in spans for position in range(*span)})


def measure(
    model: LanguageModel,
    plans: list[Plan],
    *,
    depth: Depth,
    batch_tokens: int,
    sampling: Extraction | None = None,
) -> list[Measurement]:
    """Given `sampling`, the scan also scores each token."""
    work = [_Work(plan, model.context, decode=depth != "verbatim") for plan in plans]
    if depth == "verbatim":
        screens = [(item, screen) for item in work if (screen := item.screen())]
        run_passages(model, [screen for _, screen in screens], batch_tokens=batch_tokens)
        for item, screen in screens:
            if (screen.hits != screen.wanted).any():
                item.rule_out_plain()
    passages = [passage for item in work for passage in item.passages()]
    run_passages(
        model, passages, batch_tokens=batch_tokens, in_full=depth == "full", sampling=sampling
    )
    return [item.result() for item in work]


class _Work:
    """One record's passes. Probes that start at the same token share one, and its cache."""

    def __init__(self, plan: Plan, context: int, *, decode: bool) -> None:
        self._plan, self._decode = plan, decode
        self._pending = dict.fromkeys(plan.probes)
        self._scanned = plan.example.supervised.copy()
        for span in plan.watched:
            self._scanned[max(span.start, 1) : span.stop] = True
        self._windows = scan_windows(self._scanned, context) if plan.scan else {}
        self._passages: dict[int, Passage] = {}
        self._continuations: dict[Probe, Continuation] = {}

    def screen(self) -> Passage | None:
        """A short pass over tokens that all plain targets share: one miss fails them all."""
        plain = [probe for probe in self._pending if probe.kind == "plain"]
        if not plain:
            return None
        start = plain[0].start
        first = max(probe.target.start for probe in plain)
        stop = min(first + _SCREEN_TOKENS, *(probe.target.stop for probe in plain))
        if stop <= first:
            return None
        return Passage(self._plan.example.ids[start:stop], np.arange(start, stop) >= first)

    def rule_out_plain(self) -> None:
        self._pending = {probe: None for probe in self._pending if probe.kind != "plain"}

    def passages(self) -> list[Passage]:
        example = self._plan.example
        wanted: defaultdict[int, list[Ids]] = defaultdict(list)
        for start, window in self._windows.items():
            wanted[start].append(window.start + np.flatnonzero(self._scanned[slice(*window)]))
        jobs: defaultdict[int, list[Continuation]] = defaultdict(list)
        for probe in self._pending:
            first, stop = probe.target
            if self._decode and probe.counted and probe not in self._plan.undecoded:
                job = Continuation(probe.prefix, example.ids[first:stop].tolist())
                self._continuations[probe] = job
                jobs[probe.start].append(job)
                stop = first + 1
            wanted[probe.start].append(np.arange(first, stop))
        for start in sorted(wanted):
            positions = np.concatenate(wanted[start]) - start
            self._passages[start] = Passage.up_to(example.ids[start:], positions, jobs[start])
        return list(self._passages.values())

    def result(self) -> Measurement:
        example = self._plan.example
        outcomes = [self._outcome(probe) for probe in self._plan.probes]
        if not self._plan.scan:
            return Measurement(example, outcomes)
        scores = Scores.unread(len(example))
        for start, (first, stop) in self._windows.items():
            found = self._passages[start].scores.part(slice(first - start, stop - start))
            for column, values in zip(scores, found, strict=True):
                column[first : first + len(values)] = values
        hits = example.supervised & (scores.predicted == example.ids)
        return Measurement(example, outcomes, hits, scores)

    def _outcome(self, probe: Probe) -> Outcome:
        if job := self._continuations.get(probe):
            score = ngram_score(job.generated, job.target)
            return Outcome(probe, job.generated == job.target, score, job.generated)
        if probe not in self._pending:
            return Outcome(probe)
        passage = self._passages[probe.start]
        target = slice(probe.prefix, probe.prefix + probe.target.size)
        return Outcome(probe, bool((passage.scores.predicted[target] == passage.ids[target]).all()))


def scan_windows(scanned: Mask, context: int) -> dict[int, Span]:
    """For each pass, its first token and the tokens that it predicts.

    One pass does, unless the record outgrows the context. Then later passes overlap, so that
    every token has at least half a context of history.
    """
    windows = {0: Span(1, min(context, len(scanned)))}
    stride = context // 2
    for first in range(context, len(scanned), stride):
        windows[first + stride - context] = Span(first, min(first + stride, len(scanned)))
    return {start: span for start, span in windows.items() if scanned[slice(*span)].any()}
