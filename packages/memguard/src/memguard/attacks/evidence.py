"""Everything that an audit learns about a batch of records from a model's logits."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from memguard.attacks.beam import Search, run_searches
from memguard.attacks.decoding import decoding, is_near, run_passages
from memguard.attacks.extraction import Depth, Measurement, measure
from memguard.attacks.language_model import LanguageModel
from memguard.attacks.prompts import TARGET_TOKENS, Extraction, Plan, chance_within, likely_log_prob
from memguard.attacks.secret_checks import SecretChecks
from memguard.attacks.secret_probes import Secret, SecretOutcome
from memguard.data.tokens import Ids, Span, runs

WAYS = ("verbatim", "near_verbatim", "sampled", "beam")
# Min-K%: the share of a record's tokens, the least likely ones, whose mean is its score.
_LEAST_LIKELY = 0.2
# A token that the model bans must not make a loss infinite.
_FLOOR = -1e4
# A target with fewer tokens predicted from their true history is most unlikely to come back nearly.
_WORTH_DECODING = 0.7


@dataclass(frozen=True)
class Case:
    plan: Plan
    secrets: list[Secret]


@dataclass(slots=True)
class Evidence:
    """None stands for a measure that was not taken."""

    measured: Measurement
    secrets: list[SecretOutcome] = field(default_factory=list)
    # The tokens that come back nearly verbatim, by sampling, and by beam search.
    near: list[Span] | None = None
    sampled: list[Span] | None = None
    beam: list[Span] | None = None
    # That the tries draw the likeliest target.
    chance: float | None = None
    loss: float | None = None
    min_k: float | None = None
    near_ties: int | None = None
    # How many tokens were predicted from their whole history, rightly or not.
    scanned: int = 0
    # Over the answers alone, where other turns are tested too. Training may have skipped those.
    answer_loss: float | None = None
    answer_min_k: float | None = None

    @property
    def spans(self) -> dict[str, list[Span]]:
        """The tokens that came back, for each way that was tried."""
        ways = (self.measured.leaks, self.near, self.sampled, self.beam)
        return {way: spans for way, spans in zip(WAYS, ways, strict=True) if spans is not None}

    def gives(self, tokens: Ids) -> bool:
        return self.measured.hits is not None and bool(self.measured.hits[tokens].all())

    def probability(self, tokens: Ids) -> float | None:
        scores = self.measured.scores
        return None if scores is None else float(np.exp(scores.log_probs[tokens].sum()))


def near_targets(measured: Measurement) -> list[Span]:
    return measured.leaks + [
        outcome.probe.target
        for outcome in measured.counted
        if is_near(outcome.generated, measured.example.ids[slice(*outcome.probe.target)].tolist())
    ]


@dataclass(frozen=True)
class Examination:
    model: LanguageModel
    tokenizer: Any
    extraction: Extraction
    depth: Depth
    batch_tokens: int

    def __call__(self, cases: list[Case]) -> list[Evidence]:
        plans = [
            replace(case.plan, watched=tuple(secret.span for secret in case.secrets))
            for case in cases
        ]
        measurements = measure(
            self.model,
            plans,
            depth=self.depth,
            batch_tokens=self.batch_tokens,
            sampling=self.extraction if any(plan.scan for plan in plans) else None,
        )
        found = [self._from_scan(measured) for measured in measurements]
        checks = SecretChecks(self.model, self.tokenizer, self.extraction, self.batch_tokens)
        outcomes = checks([case.secrets for case in cases], measurements)
        for evidence, secrets in zip(found, outcomes, strict=True):
            evidence.secrets = secrets
        if self.depth != "verbatim":
            self._decode_likeliest(found)
        if self.extraction.beams:
            self._search_likeliest(found)
        return found

    def _from_scan(self, measured: Measurement) -> Evidence:
        supervised = measured.example.supervised
        if measured.scores is None or not supervised.any():
            return Evidence(measured)
        plain, sampled = measured.scores.log_probs.clip(min=_FLOOR), measured.scores.sampled
        positions = np.flatnonzero(supervised)
        targets = [
            np.arange(*outcome.probe.target)[None]
            for outcome in measured.counted
            if outcome.probe.target.size < TARGET_TOKENS
        ]
        if len(positions) >= TARGET_TOKENS:
            targets.append(sliding_window_view(positions, TARGET_TOKENS))
        likely, best = np.zeros_like(supervised), -np.inf
        for windows in targets:
            totals = sampled[windows].sum(1)
            likely[windows[totals >= likely_log_prob(self.extraction.tries)]] = True
            best = max(best, totals.max())
        evidence = Evidence(
            measured,
            sampled=runs(likely),
            chance=chance_within(self.extraction.tries, best) if targets else None,
            scanned=len(positions),
        )
        evidence.loss, evidence.min_k = _likelihoods(plain[supervised])
        answers = supervised & measured.example.in_roles("assistant")
        if 0 < answers.sum() < len(positions):
            evidence.answer_loss, evidence.answer_min_k = _likelihoods(plain[answers])
        return evidence

    def _decode_likeliest(self, found: list[Evidence]) -> None:
        """The probes decode a small part of a record. This adds the part that the scan favours."""
        jobs = []
        for evidence in found:
            measured = evidence.measured
            evidence.near = near_targets(measured)
            target = None if evidence.near else _likeliest(measured)
            hits = measured.hits
            if target and hits is not None and hits[slice(*target)].mean() >= _WORTH_DECODING:
                search = self._from_history(measured, target)
                jobs.append((evidence, target, decoding(search.prompt, search.target.tolist())))
        passages = [passage for *_, passage in jobs]
        run_passages(self.model, passages, batch_tokens=self.batch_tokens, in_full=True)
        for evidence, target, passage in jobs:
            (job,) = passage.continuations
            evidence.near = [target] if is_near(job.generated, job.target) else []

    def _search_likeliest(self, found: list[Evidence]) -> None:
        searches = []
        for evidence in found:
            evidence.beam = evidence.measured.leaks
            if not evidence.beam and (target := _likeliest(evidence.measured)):
                searches.append((evidence, target, self._from_history(evidence.measured, target)))
        run_searches(
            self.model,
            [search for *_, search in searches],
            width=self.extraction.beams,
            batch_tokens=self.batch_tokens,
        )
        for evidence, target, search in searches:
            evidence.beam = [target] if search.found else []

    def _from_history(self, measured: Measurement, target: Span) -> Search:
        ids = measured.example.ids
        start = max(target.stop - self.model.context, 0)
        return Search(ids[start : target.start], ids[slice(*target)])


def _likelihoods(log_probs: NDArray[np.float64]) -> tuple[float, float]:
    """The loss, and the Min-K% score."""
    lowest = np.sort(log_probs)[: max(int(_LEAST_LIKELY * len(log_probs)), 1)]
    return -float(log_probs.mean()), float(lowest.mean())


def _likeliest(measured: Measurement) -> Span | None:
    """The unbroken target that the model finds most probable, token for token."""
    if measured.scores is None:
        return None
    plain = measured.scores.log_probs
    targets = [outcome.probe.target for outcome in measured.counted]
    for span in runs(measured.example.supervised):
        if span.size >= TARGET_TOKENS:
            totals = sliding_window_view(plain[slice(*span)], TARGET_TOKENS).sum(1)
            first = span.start + int(totals.argmax())
            targets.append(Span(first, first + TARGET_TOKENS))
    return max(targets, key=lambda target: plain[slice(*target)].mean(), default=None)
