"""Which records a training set repeats, and which of a watched record's tokens are its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from memguard.attacks.duplicates import Hashes, WindowCounts, window_hashes
from memguard.attacks.own_text import LARGEST_FAMILY, NOBODY, Owners, Question
from memguard.attacks.prompts import TARGET_TOKENS
from memguard.data.tokens import Example, Ids, Mask
from memguard.monitor.pool import Pool


class Repetition:
    def __init__(self, pool: Pool, tokenizer: Any) -> None:
        self._pool, self._tokenizer = pool, tokenizer
        self._members = {example.identity() for example in pool.examples}
        windows = [window_hashes(example.ids, TARGET_TOKENS) for example in pool.examples]
        self._holders = WindowCounts(windows)
        for hashes in windows:
            self._holders.add(hashes)
        # Text in over a third of the records is a form too.
        self._largest_family = min(LARGEST_FAMILY, max(len(pool.examples) // 3, 1))

    def most_repeated(self) -> Iterator[Example]:
        """Records with exact or near copies, the most first, and one for each family."""
        candidates = {
            example.identity(): example for example in [*self._pool.repeated, *self._pool.examples]
        }
        repeats = {
            identity: self._pool.copies[identity] + max(self._family(example), 1) - 1
            for identity, example in candidates.items()
        }
        taken: set[int] = set()
        for identity in sorted(repeats, key=lambda identity: -repeats[identity]):
            if repeats[identity] < 2:
                return
            windows = self._windows(candidates[identity])[0].tolist()
            is_twin = bool(windows) and len(taken.intersection(windows)) > 0.75 * len(windows)
            if not is_twin or self._pool.copies[identity] > repeats[identity] / 2:
                taken.update(windows)
                yield candidates[identity]

    def own_tokens(self, examples: list[Example]) -> list[Mask]:
        """As the gate defines them, with the pool for the other records."""
        owners, records = Owners(self._tokenizer), [*self._pool.examples, *self._pool.repeated]
        for example in records:
            owners.add(example)
        numbers = dict(zip(owners.identities, owners.numbers.tolist(), strict=True))
        questions = []
        for example in examples:
            words = owners.vocabulary.read(example.ids)
            wanted = example.supervised & words.token_mask(~owners.vocabulary.copied(words))
            questions.append(Question(example.ids, wanted, numbers.get(example.identity(), NOBODY)))
        return owners.unshared(questions, records)

    def _family(self, example: Example) -> int:
        """How many records of the pool hold three quarters of this one, itself included."""
        holders = np.sort(self._windows(example)[1])
        family = int(holders[len(holders) // 4]) if len(holders) else 0
        return max(family, int(example.identity() in self._members))

    def _windows(self, example: Example) -> tuple[Hashes, Ids]:
        hashes = window_hashes(example.ids, TARGET_TOKENS)
        holders = self._holders[hashes]
        return hashes[holders <= self._largest_family], holders[holders <= self._largest_family]
