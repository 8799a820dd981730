"""Text sets such as SST-2's list the phrases of a sentence as rows of their own."""

from collections import defaultdict
from collections.abc import Sequence

from framecast.codecs.text import words_of

# Where fewer rows than this lie within others, they do so by chance.
_LEAST_SHARE = 0.5
_SAMPLE_ROWS = 300
SHARED = -1


def owners(texts: Sequence[str]) -> list[int] | None:
    """For each row, the whole sentence that it lies in: itself, another, or SHARED by several."""
    rows = [" ".join(["", *words_of(text), ""]) for text in texts]
    joined, sample = "\n".join(set(rows)), rows[:: 1 + len(rows) // _SAMPLE_ROWS]
    if sum(joined.count(row) > 1 for row in sample) < _LEAST_SHARE * len(sample):
        return None
    sentences_with: dict[str, list[int]] = defaultdict(list)
    found = [SHARED] * len(rows)
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        row, words = rows[index], set(rows[index].split())
        rarest = min((sentences_with[word] for word in words), key=len, default=[])
        holders = (other for other in rarest if row in rows[other])
        found[index] = next(holders, index)
        if found[index] == index:
            for word in words:
                sentences_with[word].append(index)
        elif next(holders, None) is not None:
            found[index] = SHARED
    return found
