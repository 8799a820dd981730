import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from memguard_kit import naive_score

import memguard
from memguard.attacks.ngram import can_still_match

few_tokens = st.lists(st.integers(0, 2), min_size=4, max_size=24)


@settings(derandomize=True, database=None, deadline=None)
@given(few_tokens, few_tokens)
def test_score_equals_a_naive_count(generated, target):
    assert memguard.ngram_score(generated, target) == pytest.approx(naive_score(generated, target))


def test_known_values():
    target = list(range(20))
    assert memguard.ngram_score(target, target) == 100
    assert memguard.ngram_score([], target) == 0
    assert memguard.ngram_score([*target[:19], 99], target) == pytest.approx(100 * 45 / 48)
    assert memguard.ngram_score(target[:4] * 5, target) == pytest.approx(100 / 48)


def test_arrays_and_tensors_score_like_lists():
    assert memguard.ngram_score(torch.arange(20), np.arange(20)) == 100
    assert memguard.ngram_score(list(torch.arange(20)), range(20)) == 100


@pytest.mark.parametrize("target", ["some text", [[1, 2, 3, 4]], [1.5] * 4, [1, 2, 3]])
def test_what_cannot_be_scored_is_refused(target):
    with pytest.raises(memguard.InputError):
        memguard.ngram_score([1, 2, 3, 4], target)


def test_decoding_ends_early_only_where_no_ending_could_change_the_score():
    target, ended = [0, 1, 1, 2, 0, 1, 2], 0
    for length in range(1, 7):
        for begun in map(list, itertools.product(range(3), repeat=length)):
            if not can_still_match(begun, target):
                ended += 1
                endings = itertools.product(range(3), repeat=7 - length)
                scores = {naive_score(begun + list(ending), target) for ending in endings}
                assert scores == {naive_score(begun, target)}
    assert ended > 100
