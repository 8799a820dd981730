"""Whether a model gives back each secret: greedily, by beam search or by sampling."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.attacks.beam import Search, run_searches
from memguard.attacks.decoding import Continuation, Passage, Scores, run_passages
from memguard.attacks.extraction import Measurement
from memguard.attacks.language_model import LanguageModel
from memguard.attacks.prompts import Extraction, chance_within
from memguard.attacks.secret_probes import Attempt, Secret, SecretOutcome, attempts, sharing_passes
from memguard.data.tokens import Ids


@dataclass(frozen=True)
class SecretChecks:
    model: LanguageModel
    tokenizer: Any
    extraction: Extraction
    batch_tokens: int

    def __call__(
        self, secrets: list[list[Secret]], measurements: list[Measurement]
    ) -> list[list[SecretOutcome]]:
        """For each record, the outcome of each of its secrets."""
        tried = list(map(self._attempts, secrets, measurements))
        scores = self._scores(
            {
                attempt: measured
                for own, measured in zip(tried, measurements, strict=True)
                for some in own.values()
                for attempt in some
            }
        )
        greedy = self._given_greedily(scores)
        beam = greedy | self._given_by_beams([item for item in scores if item not in greedy])

        def outcome(secret: Secret, some: list[Attempt]) -> SecretOutcome:
            best = max((scores[attempt].sampled.sum() for attempt in some), default=-np.inf)
            return SecretOutcome(
                secret,
                greedy=not greedy.isdisjoint(some),
                beam=not beam.isdisjoint(some) if self.extraction.beams else None,
                chance=chance_within(self.extraction.tries, best),
            )

        return [[outcome(*item) for item in own.items()] for own in tried]

    def _attempts(self, own: list[Secret], measured: Measurement) -> dict[Secret, list[Attempt]]:
        context = self.model.context
        each = {one: attempts(one, measured.example.ids, self.tokenizer, context) for one in own}
        shared = iter(sharing_passes([*itertools.chain(*each.values())], context))
        return {secret: [next(shared) for _ in some] for secret, some in each.items()}

    def _scores(self, tried: dict[Attempt, Measurement]) -> dict[Attempt, Scores]:
        """From the scan where it read the same prompt, else from further passes."""
        scores = {
            attempt: measured.scores.part(slice(*attempt.place))
            for attempt, measured in tried.items()
            if measured.scores and not (attempt.opener or attempt.start)
        }
        passages = {}
        for longest, some in _by_origin(attempt for attempt in tried if attempt not in scores):
            wanted = np.concatenate([np.arange(len(one.prompt), len(one.ids)) for one in some])
            passages[Passage.up_to(longest, wanted, [])] = some
        run_passages(
            self.model, [*passages], batch_tokens=self.batch_tokens, sampling=self.extraction
        )
        return scores | {
            attempt: passage.scores.part(slice(len(attempt.prompt), len(attempt.ids)))
            for passage, some in passages.items()
            for attempt in some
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
                jobs[attempt] = Continuation(len(attempt.prompt), [-1] * attempt.budget)
        passages = [
            Passage.up_to(longest, np.array([jobs[a].cut for a in some]), [jobs[a] for a in some])
            for longest, some in _by_origin(jobs)
        ]
        run_passages(self.model, passages, batch_tokens=self.batch_tokens, in_full=True)
        return given | {
            a for a, job in jobs.items() if a.is_given_by(job.generated, self.tokenizer)
        }

    def _given_by_beams(self, remaining: list[Attempt]) -> set[Attempt]:
        if not (width := self.extraction.beams):
            return set()
        searches = {one: Search(one.prompt, one.target, one.origin) for one in remaining}
        run_searches(self.model, [*searches.values()], width=width, batch_tokens=self.batch_tokens)
        return {attempt for attempt, search in searches.items() if search.found}


def _by_origin(tried: Iterable[Attempt]) -> list[tuple[Ids, list[Attempt]]]:
    """The attempts that one pass can serve, each time after the tokens of that pass."""
    groups: defaultdict[Hashable, list[Attempt]] = defaultdict(list)
    for attempt in tried:
        groups[attempt.origin].append(attempt)
    return [(max((one.ids for one in some), key=len), some) for some in groups.values()]
