"""Grouping near-duplicates by MinHash. Sketches are unkeyed: they must never leave memory."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from memguard.attacks.windows import window_hashes
from memguard.example import Example, Ids

Sketch = NDArray[np.uint32]

_SHINGLE, _BANDS, _BAND_SIZE = 4, 16, 4
# The share of their 4-grams that near-duplicates have in common.
_SIMILARITY = 0.7
_MIXERS = (
    np.random.default_rng(1).integers(2**63, size=_BANDS * _BAND_SIZE, dtype=np.uint64) * 2 + 1
)


def sketch(example: Example) -> Sketch:
    """Without what was not trained on, or the system prompt, which would make all records alike."""
    ids = example.ids[example.supervised & ~example.in_roles("system", "tools")]
    if len(ids) < 2 * _SHINGLE:  # a one-word answer makes none alike either
        shingles = np.frombuffer(example.identity(), np.uint64)
    else:
        shingles = window_hashes(ids, _SHINGLE)
    mixed = (shingles ^ (shingles >> 32))[:, None] * _MIXERS
    return np.asarray(mixed.min(0) >> 32, np.uint32)


def clusters(sketches: list[Sketch]) -> Ids:
    """For each record, the index of the first one in its group."""
    table = np.stack(sketches)
    records = np.arange(len(table))
    links = []
    for band in np.split(table, _BANDS, axis=1):
        _, firsts, buckets = np.unique(
            band.astype(np.uint64) @ _MIXERS[:_BAND_SIZE], return_index=True, return_inverse=True
        )
        leaders = firsts[buckets]
        later = records[leaders != records]
        alike = later[(table[later] == table[leaders[later]]).mean(1) >= _SIMILARITY]
        links.append(np.stack([alike, leaders[alike]]))
    ends = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(table),) * 2)
    _, labels = connected_components(graph, directed=False)
    first_records: Ids = np.unique(labels, return_index=True)[1][labels]
    return first_records
