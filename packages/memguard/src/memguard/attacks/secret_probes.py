"""Prompts that lead up to a secret, and whether a continuation holds it."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from memguard.attacks.prompts import shared_starts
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


def sharing_passes(tried: list[Attempt], context: int) -> list[Attempt]:
    """One record's attempts. If they are many, with prompts that few passes can read."""
    prompts = [(one.start, Span(one.place.start, one.place.stop + _SPARE_TOKENS)) for one in tried]
    starts = shared_starts(prompts, context)
    return [replace(one, start=start) for one, start in zip(tried, starts, strict=True)]


def _spelt(tokenizer: Any, ids: list[int]) -> str:
    return text_of(tokenizer, ids).lstrip()
