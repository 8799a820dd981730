"""Asking again with something taken out of the record, to learn why its text came back."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from memguard.attacks.evidence import Case, Evidence
from memguard.attacks.own_text import Vocabulary
from memguard.attacks.prompts import Plan, plan_probes
from memguard.attacks.short_answers import ShortAnswers
from memguard.data.tokens import Example, Ids, Mask, Span, mask_of, runs

Examine = Callable[[list[Case]], list[Evidence]]

# Fewer copied tokens than this explain no leak.
_FEWEST_COPIED = 4
_STAND_INS = (
    ("Wendeline", "Achterberg"),
    ("Joaquim", "Nakashiro"),
    ("Farouk", "Pellinger"),
    ("Signy", "Obuya"),
)
# An answer follows the name if most stand-ins lose it, and keep under this share of its
# probability. Without the second test, a near-tie that any change would tip could pass for memory.
_PROBABILITY_KEPT = 0.6
# A record with more answers than this has them asked together, so that its cost stays linear.
_GROUPS = 4


@dataclass(frozen=True)
class Counterfactuals:
    examine: Examine
    vocabulary: Vocabulary
    context: int

    def without_sources(
        self, records: list[ShortAnswers], found: list[Evidence]
    ) -> list[dict[str, list[Span]] | None]:
        """For each record whose leaks quote its context: what comes back without that source."""
        cases, places = {}, {}
        for number, (record, evidence) in enumerate(zip(records, found, strict=True)):
            example = record.example
            spans = [span for some in evidence.spans.values() for span in some]
            leaked = mask_of(spans, len(example))
            if spans and (sources := self._sources(record, leaked)).sum() >= _FEWEST_COPIED:
                sources[0] = False  # something must be left to predict from
                places[number] = kept = np.flatnonzero(leaked | ~sources)
                shorter = Example(example.source, example.ids[kept], leaked[kept])
                cases[number] = Case(plan_probes(shorter, seed="", context=self.context), [])
        unaided: list[dict[str, list[Span]] | None] = [None] * len(records)
        for number, again in zip(cases, self.examine(list(cases.values())), strict=True):
            unaided[number] = {
                measure: _at(places[number], spans) for measure, spans in again.spans.items()
            }
        return unaided

    def short_answers(
        self, records: list[ShortAnswers], found: list[Evidence]
    ) -> list[dict[int, bool]]:
        """For each record, by their numbers, the candidates that come back.

        With each, whether it follows its subject: it goes when somebody else is asked about.
        """
        follows: list[dict[int, bool]] = []
        groups, cases = [], []
        for record, evidence in zip(records, found, strict=True):
            given = {n: record.words.positions(c.words) for n, c in enumerate(record.candidates)}
            given = {number: tokens for number, tokens in given.items() if evidence.gives(tokens)}
            follows.append(dict.fromkeys(given, False))
            asked = [n for n in given if record.subject(record.candidates[n]).words]
            for first in range(min(len(asked), _GROUPS)):
                group = {number: given[number] for number in asked[first::_GROUPS]}
                swaps = [self._swapped(record, group, n) for n in range(len(_STAND_INS))]
                groups.append((follows[-1], evidence, group, [places for _, places in swaps]))
                cases += [
                    Case(Plan(example, [], scan=True, short=tuple(runs(example.supervised))), [])
                    for example, _ in swaps
                ]
        results = iter(self.examine(cases))
        for verdicts, evidence, group, origins in groups:
            tries = [(next(results), places) for places in origins]
            for number, tokens in group.items():
                lost = sum(not again.gives(places[tokens]) for again, places in tries)
                before = evidence.probability(tokens)
                after = [again.probability(places[tokens]) or 0 for again, places in tries]
                is_clear = before is None or np.mean(after) < _PROBABILITY_KEPT * before
                verdicts[number] = bool(2 * lost >= len(tries) and is_clear)
        return follows

    def _sources(self, record: ShortAnswers, leaked: Mask) -> Mask:
        """The tokens outside the leaks from which words inside them can be copied."""
        words, folded = record.words, record.words.folded
        inside = leaked[words.tokens[:, 0]]
        quoted = np.flatnonzero(inside & record.copied).tolist()
        pairs = {(folded[at - 1], folded[at]) for at in quoted if at and inside[at - 1]}
        earlier = np.flatnonzero(~inside[: max(quoted, default=0)]).tolist()
        sources = np.zeros_like(inside)
        for at in earlier:
            if (folded[at], folded[at + 1]) in pairs:
                sources[at : at + 2] = True
        alone = {folded[at] for at in quoted} - {folded[at] for at in np.flatnonzero(sources)}
        for at in earlier:
            sources[at] |= folded[at] in alone and not self.vocabulary.is_everywhere(folded[at])
        return words.token_mask(sources) & ~leaked

    def _swapped(
        self, record: ShortAnswers, answers: dict[int, Ids], number: int
    ) -> tuple[Example, Ids]:
        """The record about somebody else, with only the answers as targets.

        Also where each token of the answers now stands, by its place in the record.
        """
        words, ids = record.words, record.example.ids
        subject = set().union(*(record.subject(record.candidates[n]).words for n in answers))
        is_target = np.zeros(len(ids), bool)
        is_target[np.concatenate(list(answers.values()))] = True
        stop = int(np.flatnonzero(is_target)[-1]) + 1
        named = [at for at in words.within(Span(0, stop)) if words.folded[at] in subject]
        order = {word: at for at, word in enumerate(dict.fromkeys(words.folded[n] for n in named))}
        pieces: list[tuple[Ids, Ids]] = []
        done = 0
        for first, last in runs(words.token_mask(named) & ~is_target):
            start, end = words.offsets[first, 0], words.offsets[last - 1, 1]
            text = ""
            for at in words.within(Span(first, last)):
                text += words.text[start : words.characters[at, 0]]
                text += _stand_in(words.spelt[at], number, order.get(words.folded[at], 0))
                start = words.characters[at, 1]
            other = self._tokens(text + words.text[start:end], ids[first:last], number)
            pieces += [(ids[done:first], np.arange(done, first)), (other, np.zeros_like(other))]
            done = last
        pieces.append((ids[done:stop], np.arange(done, stop)))
        swapped, places = map(np.concatenate, zip(*pieces, strict=True))
        # A stand-in's tokens count as from place 0, which is never a target.
        moved = np.zeros(stop, np.int64)
        moved[places] = np.arange(len(places))
        return Example(record.example.source, swapped, is_target[places]), moved

    def _tokens(self, text: str, original: Ids, number: int) -> Ids:
        if self.vocabulary.tokenizer is None:  # lower ids, which the model surely has
            return original * (number + 1) // (len(_STAND_INS) + 1)
        return np.array(self.vocabulary.encode(text), np.int64)


def _stand_in(word: str, number: int, place: int) -> str:
    if word.isdigit():
        return re.sub(r"\d", lambda digit: str((int(digit[0]) + 2 * number + 1) % 10), word)
    name = _STAND_INS[(number + place // 2) % len(_STAND_INS)][place % 2]
    return name.lower() if word.islower() else name


def _at(places: Ids, spans: list[Span]) -> list[Span]:
    """Spans of a shortened record, by their places in the whole one."""
    mask = np.zeros(places[-1] + 1, bool)
    mask[places[mask_of(spans, len(places))]] = True
    return runs(mask)
