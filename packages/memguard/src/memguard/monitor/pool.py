"""The distinct records of a training set, in bounded memory."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from memguard.attacks.prompts import has_target
from memguard.data.tokens import Example

MAX_TOKENS = 4_000_000
_MAX_REPEATED = 512


@dataclass(frozen=True)
class Pool:
    # Distinct records with something to probe, in a seeded random order. All of them, or a
    # uniform sample if they hold more than MAX_TOKENS.
    examples: list[Example]
    # Records with the most exact copies, whether or not that sample holds them.
    repeated: list[Example]
    copies: Counter[bytes]
    rows: int
    tokens: int
    unprobeable: int


def gather(examples: Iterable[Example], *, seed: int) -> Pool:
    rng = random.Random(seed)
    copies: Counter[bytes] = Counter()
    kept: list[tuple[float, int, Example]] = []
    repeated: dict[bytes, Example] = {}
    rows: set[tuple[str | None, int]] = set()
    tokens = kept_tokens = unprobeable = 0
    cutoff = 0.0
    for example in examples:
        rows.add((example.source.file, example.source.position))
        tokens += len(example)
        if not has_target(example):
            unprobeable += 1
            continue
        identity = example.identity()
        copies[identity] += 1
        if copies[identity] > 1:
            repeated.setdefault(identity, example)
            if len(repeated) > 2 * _MAX_REPEATED:
                most = heapq.nlargest(_MAX_REPEATED, repeated, key=copies.__getitem__)
                repeated = {identity: repeated[identity] for identity in most}
        elif (priority := rng.random()) > cutoff:
            heapq.heappush(kept, (priority, len(copies), example))
            kept_tokens += len(example)
            while kept_tokens > MAX_TOKENS and len(kept) > 1:
                cutoff, _, dropped = heapq.heappop(kept)
                kept_tokens -= len(dropped)
    sample = [example for *_, example in sorted(kept)]
    return Pool(sample, list(repeated.values()), copies, len(rows), tokens, unprobeable)
