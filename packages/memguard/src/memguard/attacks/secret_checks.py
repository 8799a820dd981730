"""Whether a model gives back each secret: greedily, by beam search or by sampling."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.attacks.beams import Search, run_searches
from memguard.attacks.extraction import Extraction, chance_within
from memguard.attacks.greedy import Passage, Scores, decoding, run_passages
from memguard.attacks.language_model import LanguageModel
from memguard.attacks.measuring import Measurement
from memguard.attacks.secret_probes import Attempt, Secret, SecretOutcome, attempts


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
        tried = [
            {
                secret: attempts(secret, measured.example.ids, self.tokenizer, self.model.context)
                for secret in own
            }
            for own, measured in zip(secrets, measurements, strict=True)
        ]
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

    def _scores(self, tried: dict[Attempt, Measurement]) -> dict[Attempt, Scores]:
        """From the scan where it read the same prompt, else from a pass of their own."""
        scores, passages = {}, {}
        for attempt, measured in tried.items():
            if attempt.in_record and measured.scores:
                scores[attempt] = measured.scores.part(slice(*attempt.in_record))
            else:
                ids = np.concatenate([attempt.prompt, attempt.target])
                passages[attempt] = Passage(ids, np.arange(len(ids)) >= len(attempt.prompt))
        run_passages(
            self.model,
            [*passages.values()],
            batch_tokens=self.batch_tokens,
            sampling=self.extraction,
        )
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
                jobs[attempt] = decoding(attempt.prompt, [-1] * attempt.budget)
        run_passages(self.model, [*jobs.values()], batch_tokens=self.batch_tokens, in_full=True)
        return given | {
            attempt
            for attempt, passage in jobs.items()
            if attempt.is_given_by(passage.continuations[0].generated, self.tokenizer)
        }

    def _given_by_beams(self, remaining: list[Attempt]) -> set[Attempt]:
        if not (width := self.extraction.beams):
            return set()
        searches = {attempt: Search(attempt.prompt, attempt.target) for attempt in remaining}
        run_searches(self.model, [*searches.values()], width=width, batch_tokens=self.batch_tokens)
        return {attempt for attempt, search in searches.items() if search.found}
