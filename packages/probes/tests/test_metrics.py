"""Scores and intervals, against scikit-learn and SciPy."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from probes import metrics


def test_macro_f1_and_the_interval_match_their_oracles():
    random = np.random.default_rng(0)
    labels, sentence = random.integers(4, size=3000), np.arange(300).repeat(10)
    predicted = np.where((random.random(300) < 0.6)[sentence], labels, 4)  # errors come by sentence
    assert metrics.macro_f1(predicted, labels) == pytest.approx(
        f1_score(labels, predicted, labels=range(4), average="macro")
    )
    tally = metrics.accuracy(predicted[None], labels, sentence)
    low, high = metrics.Bootstrap(300, 0).interval(tally)
    theirs = stats.bootstrap(
        [tally.earned / 10], np.mean, method="percentile", n_resamples=2000, random_state=0
    )
    assert (low, high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.01)
    assert high - low > 2.5 * 2 * 1.96 * math.sqrt(0.24 / 3000)  # far wider than over words


def test_resampled_macro_f1_is_scikit_learns_on_the_same_resample():
    random, sentence = np.random.default_rng(0), np.arange(12).repeat(3)
    labels, predicted = random.integers(-1, 9, 36), random.integers(10, size=(2, 36))
    predicted[:, ::2] = labels[::2].clip(min=0)
    resamples = metrics.Bootstrap(12, 0)
    found = resamples.macro_f1(predicted, labels, sentence)
    for value, counts in zip(found[:5], resamples._counts.astype(int), strict=False):
        rows = np.arange(36).repeat(counts[sentence] * (labels >= 0))
        options = {"labels": np.unique(labels[rows]), "average": "macro"}
        wanted = np.mean([f1_score(labels[rows], own[rows], **options) for own in predicted])
        assert value == pytest.approx(wanted)
