"""From a record's evidence to its row."""

import os

from memguard.attacks.evidence import Evidence
from memguard.attacks.extraction import LIKELY
from memguard.attacks.measuring import Measurement, tokens_in
from memguard.attacks.ngrams import ngram_score
from memguard.attacks.probes import TARGET_TOKENS
from memguard.attacks.secret_probes import SecretOutcome
from memguard.auditing.rows import ROUTES, Excerpt, ProbeResult, Row, SecretResult


def make_row(evidence: Evidence, *, context: int, text: Excerpt | None, show_text: bool) -> Row:
    measured = evidence.measured
    example, leaks, hits = measured.example, measured.leaks, measured.hits
    supervised = int(example.supervised.sum()) + example.cut_tokens
    skipped = None
    if not measured.tested:
        skipped = "too short" if supervised else "no supervised token"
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
        near_ties=evidence.near_ties,
        secrets=[_secret_result(outcome, show_text) for outcome in evidence.secrets],
        tokens=len(example),
        supervised_tokens=supervised,
        tested_tokens=measured.tested,
        scanned_tokens=evidence.scanned,
        predicted_tokens=0 if hits is None else int(hits.sum()),
        cut_tokens=example.cut_tokens,
        over_context=len(example) > context,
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
        text=text,
    )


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
