"""From the short answers that came back, to every place where the same kind of fact is told.

A model learns a diagnosis from all of a person's records, so it cannot lose it in one and be held
to it in the next. And once one person's goes, another's is next in line for the same question.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from memguard.attacks.ranks import Floats
from memguard.attacks.short_answers import ShortAnswers
from memguard.auditing.dataset import Dataset, chosen
from memguard.data.tokens import Mask, Span, mask_of

# A word is taken to be said of a person if it follows the name within so many words.
_AFTER_A_NAME = 4


class Facts:
    """Of one audit. Records are known by their index, and a person by the audit's owner."""

    def __init__(
        self, dataset: Dataset, leaks: Mapping[int, Sequence[Span]], forgotten: set[bytes]
    ) -> None:
        """`leaks` has the short answers that came back."""
        self._dataset, owners = dataset, dataset.owners
        self._holders = owners.vocabulary.holders
        # By owner: the rarest word of each answer that came back.
        self._told: dict[int, set[str]] = {int(owners.numbers[index]): set() for index in leaks}
        self._pools: set[int] = set()
        for index, record in self._read(np.isin(np.arange(len(owners.numbers)), [*leaks])):
            is_open = self._outside_secrets(index, record)
            for candidate in record.candidates:
                if candidate.span in leaks[index] and is_open[candidate.words].all():
                    words = (record.words.folded[at] for at in candidate.words)
                    self._told[owners.numbers[index]].add(min(words, key=self._holders.__getitem__))
                    self._pools.add(record.pool(candidate))
        self._owners = set(self._told) | {
            int(owners.numbers[index])
            for index, record in self._read(owners.first_copies & bool(self._pools))
            if not self._pools.isdisjoint(map(record.pool, record.candidates))
        }
        counted = np.array([identity in forgotten for identity in owners.identities])
        counted = np.isin(owners.numbers, [*self._owners, *owners.numbers[counted]])
        # By owner: how many of their distinct records hold each word.
        self._own: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for index, record in self._read(counted & owners.first_copies):
            self._own[owners.numbers[index]].update(set(record.words.folded))

    def concern(self, index: int) -> bool:
        """Whether this record may tell one."""
        return self._dataset.owners.numbers[index] in self._owners

    def spans(self, index: int, record: ShortAnswers) -> list[Span]:
        """Where it tells one, whether or not that came back."""
        owner, folded = self._dataset.owners.numbers[index], record.words.folded
        own, told = self._own[owner], self._told.get(owner, set())
        subjects = [record.subject(candidate) for candidate in record.candidates]
        # The rest of a name is no fact about its first word.
        names = {word for one in subjects for name in one.names if name[1:] for word in name}
        is_new = self._outside_secrets(index, record) & ~record.copied
        is_new &= record.example.loss_mask[record.words.tokens[:, 0]]
        new: list[int] = np.flatnonzero(is_new).tolist()
        rare = {at for at in new if record.is_rare(at, own[folded[at]])}
        found = [Span(*record.words.tokens[at].tolist()) for at in rare if folded[at] in told]
        for candidate, subject in zip(record.candidates, subjects, strict=True):
            telling = [at for at in candidate.words if at in rare and folded[at] not in names]
            is_same = any(folded[at] in told for at in candidate.words)
            is_theirs = any(self._earned(folded[at], own) < 1 for at in telling)
            is_asked_alike = is_theirs and record.pool(candidate) in self._pools
            # Of a person whom the model knows, this may be one wrong token from coming back.
            is_repeated = (owner in self._told and subject.is_named) and any(
                own[folded[at]] == self._holders[folded[at]] > 1
                and any(0 < at - place <= _AFTER_A_NAME for place in subject.places)
                for at in telling
            )
            if subject.names and (is_same or is_asked_alike or is_repeated):
                found.append(candidate.span)
        return found

    def earned(self, index: int, record: ShortAnswers) -> Floats:
        """For each token, from 0 to 1: how far other people's records account for its word."""
        own, words = self._own[self._dataset.owners.numbers[index]], record.words
        shares = np.ones(len(record.example))
        for word, (start, stop) in zip(words.folded, words.tokens, strict=True):
            shares[start:stop] = self._earned(word, own)
        return shares

    def _earned(self, word: str, own: Counter[str]) -> float:
        """It is 1 once other people's records hold the word as often as the owner's do."""
        return min(max(self._holders[word] / max(own[word], 1) - 1, 0), 1)

    def _outside_secrets(self, index: int, record: ShortAnswers) -> Mask:
        """For each word."""
        spans = (secret.span for secret in self._dataset.secrets.get(index, []))
        inside: Mask = mask_of(spans, len(record.example))[record.words.tokens[:, 0]]
        return ~inside

    def _read(self, wanted: Mask) -> Iterator[tuple[int, ShortAnswers]]:
        for index, example in chosen(self._dataset.corpus, wanted) if wanted.any() else ():
            yield index, self._dataset.short_answers(example, index)
