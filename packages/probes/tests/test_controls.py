"""Baselines and control tasks, against their definitions."""

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB

from probes.corpus import Splits
from probes.methods import controls
from probes.methods.controls import control_task
from probes.methods.labels import Target


def test_a_control_task_labels_by_word_type_at_the_real_frequencies():
    words = Splits(*[[f"w{i % 2000}" for i in range(4000)]] * 3)
    target = Target.of(
        "t", words.map(lambda own: ["a" if i < 3200 else "b" for i in range(len(own))])
    )
    task = control_task(target, words, 0)
    assert torch.equal(task.labels.train[:2000], task.labels.test[2000:])
    assert task.labels.train.float().mean() == pytest.approx(0.2, abs=0.03)
    assert abs(np.corrcoef(task.labels.train, target.labels.train)[0, 1]) < 0.06


def test_word_lookup_and_unseen_labels():
    target = Target.of("t", Splits(["n", "v", "v", "n", "n", None], ["n"], ["v", "n", "new"]))
    assert (target.classes, target.known) == (("n", "v", "new"), 2)
    train = ["run", "run", "run", "cat", "dog", "odd"]
    assert controls.word_lookup(target, train, ["run", "cat", "odd"]).tolist() == [1, 0, 0]


def test_bag_of_words_is_naive_bayes():
    random = np.random.default_rng(0)
    labels = random.choice(3, 300, p=[0.5, 0.3, 0.2])
    texts = [
        [f"w{n}" for n in random.integers(5 * y, 40 + 5 * y, random.integers(1, 9))] for y in labels
    ]
    target = Target.of("t", Splits(*[list(map(str, labels[:200]))] * 3))
    counts = CountVectorizer(analyzer=list).fit(texts[:200])
    theirs = MultinomialNB().fit(counts.transform(texts[:200]), target.labels.train)
    ours = controls.naive_bayes(target, texts[:200], texts[200:])
    assert ours.tolist() == theirs.predict(counts.transform(texts[200:])).tolist()
