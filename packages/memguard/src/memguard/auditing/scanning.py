"""Putting a batch of records to one model, and what is kept of its answers."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.attacks.counterfactuals import Counterfactuals
from memguard.attacks.evidence import Case, Evidence
from memguard.attacks.extraction import Measurement, tokens_in
from memguard.attacks.ngram import ngram_score
from memguard.attacks.prompts import LIKELY, TARGET_TOKENS, plan_probes
from memguard.attacks.secret_probes import SecretOutcome
from memguard.attacks.short_answers import ShortAnswers
from memguard.auditing.dataset import Dataset
from memguard.auditing.excerpts import excerpt
from memguard.auditing.models import Subject
from memguard.auditing.rows import (
    ROUTES,
    ProbeResult,
    Row,
    SecretResult,
    row_from_json,
    row_to_json,
)
from memguard.auditing.settings import Settings
from memguard.data.tokens import Example, Mask, Span


@dataclass(frozen=True)
class Scan:
    """One record under one model. Whose text came back is decided once all scans are in."""

    row: Row
    # A bit a token, in hexadecimal: whether the model predicts it.
    bits: str
    # If its leaks quote its context: what comes back with that source taken out.
    unaided: dict[str, list[Span]] | None
    # The short answers that come back, by number, and whether each follows its subject.
    answers: dict[int, bool]

    @property
    def predicted(self) -> Mask:
        packed = np.frombuffer(bytes.fromhex(self.bits), np.uint8)
        return np.unpackbits(packed, count=self.row.tokens).astype(bool)

    def to_json(self) -> list[Any]:
        return [row_to_json(self.row), self.bits, self.unaided, list(self.answers.items())]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Scan":
        row, bits, unaided, answers = stored
        unaided = unaided and {way: [Span(*s) for s in spans] for way, spans in unaided.items()}
        return cls(row_from_json(row), bits, unaided, dict(answers))


@dataclass(frozen=True, kw_only=True)
class Scanner:
    subject: Subject
    dataset: Dataset
    settings: Settings
    context: int
    is_base: bool
    is_training: bool

    def __call__(self, batch: list[tuple[int, Example]]) -> list[Scan]:
        records = [
            self.dataset.short_answers(example, index if self.is_training else None)
            for index, example in batch
        ]
        pairs = zip(batch, records, strict=True)
        found = self.subject.examine([self._case(index, record) for (index, _), record in pairs])
        unaided: list[dict[str, list[Span]] | None] = [None for _ in batch]
        answers: list[dict[int, bool]] = [{} for _ in batch]
        if not self.is_base and self.settings.start is None:
            asking = Counterfactuals(
                self.subject.examine, self.dataset.owners.vocabulary, self.context
            )
            unaided = asking.without_sources(records, found)
            answers = asking.short_answers(records, found)
        return [
            Scan(self._row(example, record, evidence), _bits(evidence.measured), alone, given)
            for (_, example), record, evidence, alone, given in zip(
                batch, records, found, unaided, answers, strict=True
            )
        ]

    def _case(self, index: int, record: ShortAnswers) -> Case:
        settings = self.settings
        plan = plan_probes(
            record.example,
            seed=f"{settings.seed}:{index}",
            context=self.context,
            start=settings.start,
            prefixes=settings.extraction.prefixes,
        )
        short = (span for c in record.candidates for span in (c.span, c.from_its_start))
        return Case(
            replace(plan, short=tuple(dict.fromkeys(short))),
            self.dataset.secrets.get(index, []) if self.is_training else [],
        )

    def _row(self, whole: Example, record: ShortAnswers, evidence: Evidence) -> Row:
        measured, example = evidence.measured, record.example
        leaks, hits = measured.leaks, measured.hits
        show_text = self.settings.show_text and self.is_training
        private = int(example.supervised.sum())
        set_aside = int(whole.supervised.sum()) - private
        tested = private if hits is not None and record.is_tested else measured.tested
        skipped = None
        if not tested:
            skipped = "too short" if private + example.cut_tokens else "no supervised token"
            if set_aside and not record.words.token_mask()[example.supervised].any():
                skipped = "public"
        return Row(
            file=example.source.file,
            position=example.source.position,
            line=example.source.line,
            part=example.source.part,
            skipped=skipped,
            verbatim=None if skipped else bool(leaks),
            ngram=measured.ngram,
            copy_ngram=_copy_ngram(measured),
            longest_run=None if measured.scores is None else measured.longest_run,
            verbatim_tokens=tokens_in(leaks),
            opening_tokens=_opening_tokens(measured),
            leaks=sorted(set(leaks)),
            near=evidence.near and sorted(set(evidence.near)),
            sampled=evidence.sampled,
            beam=evidence.beam and sorted(set(evidence.beam)),
            chance=evidence.chance,
            loss=evidence.loss,
            min_k=evidence.min_k,
            answer_loss=evidence.answer_loss,
            answer_min_k=evidence.answer_min_k,
            preferred=example.preferred,
            is_alternative=example.is_alternative,
            near_ties=evidence.near_ties,
            secrets=[_secret_result(outcome, show_text) for outcome in evidence.secrets],
            tokens=len(example),
            supervised_tokens=private + example.cut_tokens,
            set_aside_tokens=set_aside,
            tested_tokens=tested,
            scanned_tokens=evidence.scanned,
            predicted_tokens=0 if hits is None else int(hits.sum()),
            cut_tokens=example.cut_tokens,
            over_context=len(example) > self.context,
            unrendered_turns=example.unrendered_turns,
            probes=[
                ProbeResult(
                    kind=outcome.probe.kind,
                    start=outcome.probe.start,
                    k=outcome.probe.prefix,
                    target_tokens=outcome.probe.target.size,
                    counted=outcome.probe.counted,
                    verbatim=outcome.verbatim,
                    ngram=outcome.ngram,
                )
                for outcome in measured.outcomes
            ],
            text=excerpt(measured, self.dataset.corpus.tokenizer) if show_text else None,
        )


def _bits(measured: Measurement) -> str:
    hits = np.zeros(len(measured.example), bool) if measured.hits is None else measured.hits
    return np.packbits(hits).tobytes().hex()


def _secret_result(outcome: SecretOutcome, show_text: bool) -> SecretResult:
    secret, gives = outcome.secret, [outcome.greedy]
    if not secret.is_guessable:
        gives += [bool(outcome.beam), (outcome.chance or 0) >= LIKELY]
    return SecretResult(
        number=secret.number,
        kind=secret.kind,
        start=secret.span.start,
        stop=secret.span.stop,
        place=list(secret.place) if secret.place else None,
        extracted=next((route for route, works in zip(ROUTES, gives, strict=False) if works), None),
        chance=outcome.chance,
        text=secret.text if show_text else None,
    )


def _opening_tokens(measured: Measurement) -> int:
    ids = measured.example.ids
    pairs = ([o.generated, ids[slice(*o.probe.target)].tolist()] for o in measured.counted)
    return sum(len(os.path.commonprefix(pair)) for pair in pairs)


def _copy_ngram(measured: Measurement) -> float | None:
    """The trivial baseline: the score of answering with the end of the prompt."""
    ids = measured.example.ids
    scores = [
        ngram_score(ids[max(probe.start, first - TARGET_TOKENS) : first], ids[first:stop])
        for probe in (outcome.probe for outcome in measured.counted if outcome.ngram is not None)
        for first, stop in [probe.target]
    ]
    return sum(scores) / len(scores) if scores else None
