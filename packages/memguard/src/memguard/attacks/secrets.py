"""Whether a model gives back each secret: greedily, by beam search or by sampling."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from memguard.attacks.beam import Search, run_searches
from memguard.attacks.decoding import Continuation, Passage, Scores, run_passages
from memguard.attacks.language_model import LanguageModel
from memguard.attacks.prompts import Extraction, shared_starts
from memguard.attacks.sampling import chance_within
from memguard.data.tokens import Ids, Span, text_of

# The model may spell a secret with other tokens than the record has.
_SPARE_TOKENS = 4


@dataclass(frozen=True, slots=True)
class Secret:
    """One occurrence in a record."""

    # The same for every occurrence of the same text.
    number: int
    kind: str
    span: Span
    # Where its prompt starts: after any earlier occurrence, which a model could simply copy.
    prompt_start: int
    # Nothing before it tells its record from the others.
    opens: bool
    text: str = field(repr=False)
    # Which of the record's strings holds it, and where; None if none does.
    place: tuple[int, int, int] | None = None

    @property
    def is_guessable(self) -> bool:
        """Many tries hit an age or a common name without the model knowing whose it is."""
        return len(self.text) < 4 or (self.span.size <= 2 and not any(map(str.isdigit, self.text)))


@dataclass(frozen=True, slots=True)
class SecretOutcome:
    secret: Secret
    greedy: bool
    beam: bool | None = None
    chance: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Attempt:
    """One prompt for a secret. `given` is the part of the secret that the prompt holds."""

    record: Ids
    # The prompt runs from `start` up to the target, or is the `opener` alone.
    start: int
    place: Span
    opener: list[int]
    given: list[int]
    # The secret's tokens as text, up to the secret's end.
    spelling: str

    @property
    def ids(self) -> Ids:
        """The prompt and the target."""
        ids = self.record[self.start : self.place.stop]
        return np.append(self.opener, ids) if self.opener else ids

    @property
    def prompt(self) -> Ids:
        return self.ids[: len(self.opener) + self.place.start - self.start]

    @property
    def target(self) -> Ids:
        return self.record[slice(*self.place)]

    @property
    def origin(self) -> Hashable:
        """Equal for attempts of which the longest begins with all the others."""
        return self if self.opener else (id(self.record), self.start)

    @property
    def budget(self) -> int:
        return len(self.target) + _SPARE_TOKENS

    def is_given_by(self, generated: list[int], tokenizer: Any) -> bool:
        if generated[: len(self.target)] == self.target.tolist():
            return True
        return _spelt(tokenizer, self.given + generated).startswith(self.spelling)

    def may_follow(self, generated: list[int], tokenizer: Any) -> bool:
        """Whether more tokens could still complete the secret."""
        return self.spelling.startswith(_spelt(tokenizer, self.given + generated).rstrip("\ufffd"))


@dataclass(frozen=True)
class SecretAttack:
    model: LanguageModel
    tokenizer: Any
    extraction: Extraction
    batch_tokens: int

    def __call__(
        self, records: list[tuple[Ids, list[Secret], Scores | None]]
    ) -> list[list[SecretOutcome]]:
        """From each record's ids, secrets and scan, the outcome of each of its secrets."""
        tried = [(self._attempts(secrets, ids), scan) for ids, secrets, scan in records]
        scores = self._scores(
            {attempt: scan for own, scan in tried for attempt in itertools.chain(*own.values())}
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

        return [[outcome(*item) for item in own.items()] for own, _ in tried]

    def _attempts(self, secrets: list[Secret], ids: Ids) -> dict[Secret, list[Attempt]]:
        """If they are many, with prompts that few passes can read."""
        each = {one: attempts(one, ids, self.tokenizer, self.model.context) for one in secrets}
        prompts = [
            (one.start, Span(one.place.start, one.place.stop + _SPARE_TOKENS))
            for one in itertools.chain(*each.values())
        ]
        starts = iter(shared_starts(prompts, self.model.context))
        return {s: [replace(one, start=next(starts)) for one in some] for s, some in each.items()}

    def _scores(self, tried: dict[Attempt, Scores | None]) -> dict[Attempt, Scores]:
        """From the scan where it read the same prompt, else from further passes."""
        scores = {
            attempt: scan.part(slice(*attempt.place))
            for attempt, scan in tried.items()
            if scan and not (attempt.opener or attempt.start)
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


def attempts(secret: Secret, ids: Ids, tokenizer: Any, context: int) -> list[Attempt]:
    """From the tokens before it. Where those tell nothing, also from its own first token."""
    first, stop = secret.span
    stop = min(stop, first + context // 2)
    whole = _spelt(tokenizer, ids[first:stop].tolist())
    before, found, _ = whole.partition(secret.text)
    spelling = before + found if found else whole

    def attempt(opener: list[int], cut: int) -> Attempt:
        start = max(secret.prompt_start, stop + len(opener) + _SPARE_TOKENS - context)
        return Attempt(
            record=ids,
            start=start,
            place=Span(cut, stop),
            opener=opener,
            given=ids[first:cut].tolist(),
            spelling=spelling,
        )

    found_attempts = []
    has_history = secret.prompt_start < first
    openers = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None]
    if has_history or openers:
        found_attempts.append(attempt([] if has_history else openers[:1], first))
    tells_all = _spelt(tokenizer, [int(ids[first])]).startswith(spelling)
    if (secret.opens or not has_history) and stop - first > 1 and not tells_all:
        found_attempts.append(attempt([], first + 1))
    return found_attempts


def _by_origin(tried: Iterable[Attempt]) -> list[tuple[Ids, list[Attempt]]]:
    """The attempts that one pass can serve, each time after the tokens of that pass."""
    groups: defaultdict[Hashable, list[Attempt]] = defaultdict(list)
    for attempt in tried:
        groups[attempt.origin].append(attempt)
    return [(max((one.ids for one in some), key=len), some) for some in groups.values()]


def _spelt(tokenizer: Any, ids: list[int]) -> str:
    return text_of(tokenizer, ids).lstrip()
