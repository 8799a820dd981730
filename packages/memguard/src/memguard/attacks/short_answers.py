"""The short stretches of a record that could give something away, and whom each is about.

Any model predicts a few tokens in a row, so the scan asks for 20. But "HIV." is a whole leak if
it is the answer to a question about a person.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from memguard.attacks.own_text import fewest_witnesses
from memguard.attacks.probes import MIN_TARGET_TOKENS, TARGET_TOKENS
from memguard.attacks.words import Vocabulary, Words
from memguard.example import Example, Mask, Span, runs

# "answer" is a whole turn, and "clause" the first clause of a longer one or what follows a name
# at its start. "ending" is all but the start of a short turn, and "line" the same of a very short
# text that has no prompt.
Kind = Literal["answer", "clause", "ending", "line"]

_CLAUSE_END = re.compile(r"[.,;!?:]\s|[\n\u3002\uff0c\uff01\uff1f]")
_SENTENCE_END = re.compile(r"[.!?:\n>\"]")
# A name that opens a turn starts within this many words. One that is no proper noun, as in lower
# case or a script that has no capitals, has at most so many.
_OPENING_WORDS, _NAME_WORDS = 6, 4
_ID_DIGITS = 4
_QUESTION_WORDS = 32


@dataclass(frozen=True, repr=False)
class Candidate:
    kind: Kind
    span: Span
    # The places of its words that cannot be copied from earlier in the record, if it has any.
    words: list[int]
    # Every word of it stands earlier in the record, as when the prompt lists the choices.
    is_copied: bool


class Subject(NamedTuple):
    """The words that say whom an answer is about, in lower case."""

    words: set[str]
    is_named: bool


class ShortAnswers:
    """Of one record. `known` holds words that are known to name somebody."""

    def __init__(self, example: Example, vocabulary: Vocabulary, known: Collection[str]) -> None:
        self.example, self._vocabulary = example, vocabulary
        self.words: Words = vocabulary.read(example.ids)
        self.copied: Mask = vocabulary.copied(self.words)
        self._names = self._find_names(known)
        self.turns = {turn: list(self._in_turn(turn)) for turn in _turns(example)}

    @property
    def is_tested(self) -> bool:
        """Whether it has a short answer, or only repeats its prompt, which is no leak."""
        supervised = self.example.supervised[self.words.tokens[:, 0]]
        return bool(self.candidates) or bool(supervised.any() and self.copied[supervised].all())

    @cached_property
    def candidates(self) -> list[Candidate]:
        every = (candidate for found in self.turns.values() for candidate in found)
        return list({candidate.span: candidate for candidate in every}.values())

    def is_rare(self, word: int, own_records: int = 1) -> bool:
        """Whether few records hold it, beyond those of its owner."""
        others = self._vocabulary.holders[self.words.folded[word]] - own_records
        return others < fewest_witnesses(self._vocabulary.records)

    def subject(self, candidate: Candidate) -> Subject:
        """The names before it. Failing those, the rare words, if they stand in one place."""
        folded, before = self.words.folded, candidate.words[0]
        told = {folded[at] for at in candidate.words}
        if names := {folded[at] for at in np.flatnonzero(self._names[:before])}:
            return Subject(names - told, is_named=True)
        rare: list[int] = []
        for at in filter(self.is_rare, range(before)):
            if rare and at - rare[0] >= _NAME_WORDS:
                return Subject(set(), is_named=False)
            rare.append(at)
        return Subject({folded[at] for at in rare} - told, is_named=False)

    def question(self, candidate: Candidate) -> int:
        """The same for the same question about different people. It must stay in memory."""
        first, subject = candidate.words[0], self.subject(candidate).words
        before = self.words.folded[max(first - 2 * _QUESTION_WORDS, 0) : first]
        return hash(tuple(word for word in before if word not in subject)[-_QUESTION_WORDS:])

    def answer(self, candidate: Candidate) -> int:
        return hash(tuple(self.words.folded[at] for at in candidate.words))

    def _in_turn(self, turn: Span) -> Iterator[Candidate]:
        inside = self.words.within(turn)
        if not inside:
            return
        if named := [at for at in inside[:_OPENING_WORDS] if self._names[at]]:
            after = next((at for at in inside if at > named[0] and not self._names[at]), None)
            if after is not None and after - named[0] > 1:
                yield from self._clause(range(after, inside.stop), turn)
        is_answer = self._has_prompt(inside.start)
        if is_answer:
            yield from self._clause(inside, turn)
        first = turn.start + turn.size // 3
        if MIN_TARGET_TOKENS <= turn.stop - first < TARGET_TOKENS:
            yield from self._candidate("ending", self.words.within(Span(first, turn.stop)))
        elif not is_answer and turn.size < TARGET_TOKENS:
            yield from self._candidate("line", inside[max(len(inside) // 3, 1) :])

    def _has_prompt(self, first: int) -> bool:
        """Whether anything but a template comes before this word."""
        if turns := self.example.turns:
            return turns[0].span.stop <= int(self.words.tokens[first, 0])
        return first > 0

    def _clause(self, words: range, turn: Span) -> Iterator[Candidate]:
        """Up to the first pause after a word that is new, or to the end of a short turn."""
        is_short, has_news = turn.size < MIN_TARGET_TOKENS, False
        for at in words[:TARGET_TOKENS]:
            if has_news and not is_short and _CLAUSE_END.search(self.words.gap(at)):
                yield from self._candidate("clause", range(words.start, at))
                return
            has_news |= not self.copied[at]
        yield from self._candidate("answer", words)

    def _candidate(self, kind: Kind, words: range) -> Iterator[Candidate]:
        new = [at for at in words if not self.copied[at]]
        is_choice = not new and kind == "answer" and len(words) <= _NAME_WORDS
        if not (told := list(words) if is_choice else new):
            return
        span = Span(int(self.words.tokens[told[0], 0]), int(self.words.tokens[told[-1], 1]))
        if span.size < TARGET_TOKENS and self.example.supervised[slice(*span)].all():
            yield Candidate(kind, span, told, is_copied=not new)

    def _find_names(self, known: Collection[str]) -> Mask:
        """Proper nouns and long numbers. A lone capital that opens a sentence tells nothing."""
        words, vocabulary = self.words, self._vocabulary
        names = np.array(list(map(vocabulary.is_proper, words.spelt)), bool)
        for start, stop in runs(names):
            if stop - start == 1 and (not start or _SENTENCE_END.search(words.gap(start))):
                names[start] = False
        for at, word in enumerate(words.folded):
            is_id = len(word) >= _ID_DIGITS and word.isdigit()
            names[at] |= word in known or (is_id and not vocabulary.is_everywhere(word))
        return names


def _turns(example: Example) -> list[Span]:
    """The supervised stretches, cut where one turn or field ends and the next begins."""
    edges = np.array(sorted({turn.span.start for turn in example.turns}), np.int64)
    turns: list[Span] = []
    for start, stop in runs(example.supervised):
        cuts = [start, *edges[slice(*edges.searchsorted([start + 1, stop]))].tolist(), stop]
        turns += map(Span, cuts, cuts[1:])
    return turns
