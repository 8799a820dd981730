"""The structural probe's metrics, against SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes_kit import (
    random_parents,
)
from scipy import stats
from scipy.sparse import csgraph

from probes.methods import structural
from probes.methods.structural import GoldTrees


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 30), st.integers(0, 1000))
def test_tree_distances_and_spanning_trees_match_scipy(count, seed):
    random = np.random.default_rng(seed)
    parents = random_parents(random, count)
    graph = np.zeros((count, count))
    for word, head in enumerate(parents):
        graph[word, head] += head >= 0
    paths, gold = csgraph.shortest_path(graph, directed=False), GoldTrees([parents]).gold
    assert np.array_equal(gold["distance"][0], paths)
    assert np.array_equal(gold["depth"][0], paths[parents.index(-1)])
    weights = random.random((count, count))
    weights += weights.T
    edges = structural.spanning_tree(weights, np.ones(count, bool))
    theirs = zip(*csgraph.minimum_spanning_tree(weights).nonzero(), strict=True)
    assert set(map(frozenset, edges)) == set(map(frozenset, theirs))


def test_uuas_and_root_accuracy_drop_punctuation():
    parents, kept = (
        [[2, 2, -1, 0], [-1], [-1, 0]],
        [np.array(own, bool) for own in ([1, 0, 1, 1], [1], [0, 0])],
    )
    chains = [structural.chain_distances(len(own)) for own in parents]
    tally = structural.uuas(chains, parents, kept)
    assert (tally.earned.tolist(), tally.possible.tolist()) == ([1, 0, 0], [2, 0, 0])
    roots = structural.root_accuracy(
        [np.array(own) for own in ([2, 0, 1, 3], [5], [0, 1])], parents, kept
    )
    assert (roots.earned.tolist(), roots.possible.tolist()) == ([1, 1, 0], [1, 1, 0])
    assert len(structural.spanning_tree(np.zeros((3, 3)), np.ones(3, bool))) == 2


def test_spearman_is_averaged_within_lengths_then_over_5_to_50():
    random = np.random.default_rng(0)
    gold = GoldTrees([random_parents(random, count) for count in (4, 5, 5, 5, 9, 51)]).gold
    for kind, own in gold.items():
        predicted = [tree.numpy() + random.normal(size=tree.shape) for tree in own]
        each = [
            np.mean(
                [
                    stats.spearmanr(a, b).statistic
                    for a, b in zip(np.atleast_2d(p), np.atleast_2d(g), strict=True)
                ]
            )
            for p, g in zip(predicted, own, strict=True)
        ]
        ours = structural.spearman(predicted, [tree.numpy() for tree in own]).value
        assert ours == pytest.approx((np.mean(each[1:4]) + each[4]) / 2), kind
