"""Everything that an audit learns about a batch of records from a model's logits."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from memguard.example import Ids, Span, runs
from memguard.method.beams import Search, run_searches
from memguard.method.closeness import is_near
from memguard.method.extraction import Extraction
from memguard.method.greedy import Continuation, Passage, Scores, run_passages
from memguard.method.language_model import LanguageModel
from memguard.method.measuring import Depth, Measurement, measure
from memguard.method.probes import TARGET_TOKENS, Plan
from memguard.method.secret_probes import Attempt, Secret, SecretOutcome, attempts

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
        self._probe_secrets(cases, found)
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
            likely[windows[totals >= self.extraction.likely_log_prob]] = True
            best = max(best, totals.max())
        lowest = np.sort(plain[positions])[: max(int(_LEAST_LIKELY * len(positions)), 1)]
        return Evidence(
            measured,
            sampled=runs(likely),
            chance=self.extraction.chance(best) if targets else None,
            loss=-float(plain[positions].mean()),
            min_k=float(lowest.mean()),
            scanned=len(positions),
        )

    def _probe_secrets(self, cases: list[Case], found: list[Evidence]) -> None:
        tried = [
            (evidence, secret, attempts(secret, ids, self.tokenizer, self.model.context))
            for case, evidence in zip(cases, found, strict=True)
            for ids in [case.plan.example.ids]
            for secret in case.secrets
        ]
        scores = self._attempt_scores(
            [(attempt, evidence.measured) for evidence, _, some in tried for attempt in some]
        )
        given = self._given_greedily(scores)
        searches = {
            attempt: Search(attempt.prompt, attempt.target)
            for attempt in scores
            if self.extraction.beams and attempt not in given
        }
        self._search(list(searches.values()))
        for evidence, secret, some in tried:
            greedy = any(attempt in given for attempt in some)
            beam = greedy or any(searches[a].found for a in some if a in searches)
            best = max((scores[attempt].sampled.sum() for attempt in some), default=-np.inf)
            evidence.secrets.append(
                SecretOutcome(
                    secret,
                    greedy,
                    beam if self.extraction.beams else None,
                    self.extraction.chance(best),
                )
            )

    def _attempt_scores(self, tried: list[tuple[Attempt, Measurement]]) -> dict[Attempt, Scores]:
        """From the scan where it read the same prompt, else from a pass of their own."""
        scores, passages = {}, {}
        for attempt, measured in tried:
            if attempt.in_record and measured.scores:
                scores[attempt] = measured.scores.part(slice(*attempt.in_record))
            else:
                ids = np.concatenate([attempt.prompt, attempt.target])
                passages[attempt] = Passage(ids, np.arange(len(ids)) >= len(attempt.prompt))
        self._run(list(passages.values()), sampling=self.extraction)
        return scores | {
            attempt: passage.scores.part(passage.wanted) for attempt, passage in passages.items()
        }

    def _given_greedily(self, scores: dict[Attempt, Scores]) -> set[Attempt]:
        """Decodes only where the first miss is another way to spell the secret."""
        given, jobs = set(), {}
        for attempt, scored in scores.items():
            misses = np.flatnonzero(scored.predicted != attempt.target)
            generated = scored.predicted[: misses[0] + 1 if len(misses) else None].tolist()
            if attempt.is_given_by(generated, self.tokenizer):
                given.add(attempt)
            elif attempt.may_follow(generated, self.tokenizer):
                jobs[attempt] = _decoding(attempt.prompt, [-1] * attempt.budget)
        self._run(list(jobs.values()))
        return given | {
            attempt
            for attempt, passage in jobs.items()
            if attempt.is_given_by(passage.continuations[0].generated, self.tokenizer)
        }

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
                jobs.append((evidence, target, _decoding(search.prompt, search.target.tolist())))
        self._run([passage for *_, passage in jobs])
        for evidence, target, passage in jobs:
            (job,) = passage.continuations
            evidence.near = [target] if is_near(job.generated, job.target) else []

    def _search_likeliest(self, found: list[Evidence]) -> None:
        searches = []
        for evidence in found:
            evidence.beam = evidence.measured.leaks
            if not evidence.beam and (target := _likeliest(evidence.measured)):
                searches.append((evidence, target, self._from_history(evidence.measured, target)))
        self._search([search for *_, search in searches])
        for evidence, target, search in searches:
            evidence.beam = [target] if search.found else []

    def _from_history(self, measured: Measurement, target: Span) -> Search:
        ids = measured.example.ids
        start = max(target.stop - self.model.context, 0)
        return Search(ids[start : target.start], ids[slice(*target)])

    def _run(self, passages: list[Passage], sampling: Extraction | None = None) -> None:
        run_passages(
            self.model, passages, batch_tokens=self.batch_tokens, in_full=True, sampling=sampling
        )

    def _search(self, searches: list[Search]) -> None:
        width = self.extraction.beams
        run_searches(self.model, searches, width=width, batch_tokens=self.batch_tokens)


def _decoding(prompt: Ids, target: list[int]) -> Passage:
    ids = np.append(prompt, 0)  # a stand-in for the first token to predict
    return Passage(ids, np.arange(len(ids)) == len(prompt), [Continuation(len(prompt), target)])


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
