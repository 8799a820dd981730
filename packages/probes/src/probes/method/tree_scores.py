"""Scoring predicted distances and depths against gold dependency trees."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from probes.method.scoring import Floats, Tally

SPEARMAN_LENGTHS = range(5, 51)
Mask = NDArray[np.bool_]


def spanning_tree(distances: Floats, kept: Mask) -> list[tuple[int, int]]:
    """The minimum spanning tree over the kept words, by Prim's method.

    SciPy's would read a distance of 0, between words that share a vector, as no edge.
    """
    words = np.flatnonzero(kept)
    between = distances[np.ix_(words, words)].astype(float)
    nearest, source = np.full(len(words), np.inf), np.zeros(len(words), int)
    newest, edges = 0, []
    for _ in words[1:]:
        between[:, newest] = nearest[newest] = np.inf
        is_closer = between[newest] < nearest
        nearest[is_closer], source[is_closer] = between[newest, is_closer], newest
        newest = int(nearest.argmin())
        edges.append((int(words[source[newest]]), int(words[newest])))
    return edges


def uuas(
    distances: Sequence[Floats], parents: Sequence[Sequence[int]], kept: Sequence[Mask]
) -> Tally:
    """The share of gold edges between kept words that the spanning trees find, in any direction."""
    counts = []
    for own, heads, keep in zip(distances, parents, kept, strict=True):
        found = sum(
            heads[one] == other or heads[other] == one for one, other in spanning_tree(own, keep)
        )
        counts.append((found, sum(keep[w] and h >= 0 and keep[h] for w, h in enumerate(heads))))
    return Tally(*np.array(counts, dtype=float).T)


def root_accuracy(
    depths: Sequence[Floats], parents: Sequence[Sequence[int]], kept: Sequence[Mask]
) -> Tally:
    """Whether the shallowest kept word is the root."""
    counts = [
        (keep.any() and heads[int(np.where(keep, own, np.inf).argmin())] < 0, keep.any())
        for own, heads, keep in zip(depths, parents, kept, strict=True)
    ]
    return Tally(*np.array(counts, dtype=float).T)


def spearman(predicted: Sequence[Floats], gold: Sequence[Floats]) -> Tally:
    """By word for distances and by sentence for depths; averaged within each length, then over.

    A constant prediction has no correlation, and counts as 0.
    """
    lengths = np.array([len(own) for own in gold])
    earned, possible = np.zeros((2, len(gold)))
    for length in SPEARMAN_LENGTHS:
        if len(members := np.flatnonzero(lengths == length)):
            one, other = (
                rankdata(np.stack([side[i] for i in members.tolist()]), axis=-1) - (length + 1) / 2
                for side in (predicted, gold)
            )
            norms = np.sqrt((one**2).sum(-1) * (other**2).sum(-1)).clip(min=1e-12)
            correlations = ((one * other).sum(-1) / norms).reshape(len(members), -1).mean(1)
            earned[members], possible[members] = correlations / len(members), 1 / len(members)
    return Tally(earned, possible)


def chain_distances(count: int) -> Floats:
    """The baseline in which each word hangs from the one before."""
    places = np.arange(count, dtype=float)
    return np.abs(places[:, None] - places)


def word_depths(
    train: Sequence[str], depths: Floats, test: Sequence[Sequence[str]]
) -> list[Floats]:
    """The baseline in which a word has its mean depth in train, or all words' if it is new."""
    index = {word: place for place, word in enumerate(dict.fromkeys(train))}
    places = [index[word] for word in train]
    means = np.append(np.bincount(places, depths) / np.bincount(places), depths.mean())
    return [means[[index.get(word, -1) for word in words]] for words in test]
