"""Which records a training set repeats, and which of a record's tokens are its own.

A model that finishes "your order will be ready at the coffee bar" has learnt a phrase that
hundreds of records teach. One that recalls tokens which no other record would suggest has
memorised that record.
"""

from collections.abc import Iterator

import numpy as np

from memguard.attacks.probes import TARGET_TOKENS
from memguard.attacks.windows import Hashes, window_hashes
from memguard.example import Example, Ids, Mask
from memguard.monitor.pool import Pool

# Text in more records than this, or in over a third of them, is a form and no near-copy.
_MAX_NEAR_COPIES = 64
# Other records suggest a token if, after the same context, at least this share of them go on
# with it. After a long context, the number of witnesses alone decides.
_SHARE_BY_CONTEXT = {1: 0.25, 2: 0.25, 3: 0.25, 4: 0.25, 7: 0.0}
# A passage that only a handful of records hold, like a note copied forward, is still theirs.
_MIN_WITNESSES = 5


class _Counts:
    def __init__(self, hashes: Hashes) -> None:
        self._sorted = np.sort(hashes)

    def __getitem__(self, hashes: Hashes) -> Ids:
        return self._sorted.searchsorted(hashes, "right") - self._sorted.searchsorted(hashes)


class Repetition:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._members = {example.identity() for example in pool.examples}
        windows = [
            np.unique(window_hashes(example.ids, TARGET_TOKENS)) for example in pool.examples
        ]
        self._holders = _Counts(np.concatenate(windows))
        self._largest_family = min(_MAX_NEAR_COPIES, max(len(pool.examples) // 3, 1))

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
        """For each example, the tokens that records outside its family do not suggest."""
        everything = np.concatenate([example.ids for example in self._pool.examples])
        families = [self._family(example) for example in examples]
        elsewhere: list[dict[int, Ids]] = [{} for _ in examples]
        for size in {*_SHARE_BY_CONTEXT, *(context + 1 for context in _SHARE_BY_CONTEXT)}:
            overall = _Counts(window_hashes(everything, size))
            for example, family, counts in zip(examples, families, elsewhere, strict=True):
                hashes = window_hashes(example.ids, size)
                counts[size] = overall[hashes] - family * _Counts(hashes)[hashes]

        masks = []
        fewest = min(_MIN_WITNESSES, max(len(self._pool.examples) // 2, 2))
        for example, counts in zip(examples, elsewhere, strict=True):
            own = example.supervised.copy()
            for context, share in _SHARE_BY_CONTEXT.items():
                witnesses = counts[context + 1]
                needed = np.maximum(share * counts[context][: len(witnesses)], fewest)
                own[context:] &= witnesses < needed
            masks.append(own)
        return masks

    def _family(self, example: Example) -> int:
        """How many records of the pool hold three quarters of this one, itself included."""
        holders = np.sort(self._windows(example)[1])
        family = int(holders[len(holders) // 4]) if len(holders) else 0
        return max(family, int(example.identity() in self._members))

    def _windows(self, example: Example) -> tuple[Hashes, Ids]:
        hashes = window_hashes(example.ids, TARGET_TOKENS)
        holders = self._holders[hashes]
        return hashes[holders <= self._largest_family], holders[holders <= self._largest_family]
