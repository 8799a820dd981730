"""Probes find what is planted, nothing in noise, and agree with independent implementations."""

import math

import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from hypothesis import given, settings
from hypothesis import strategies as st
from probes_kit import random_parents
from scipy import stats
from scipy.sparse import csgraph
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from probes import metrics
from probes.corpus import Splits
from probes.methods import controls, mdl, structural
from probes.methods.classifiers import PROTOCOLS, ProbeGrid, ProbeTrainer
from probes.methods.controls import control_task
from probes.methods.labels import Target
from probes.methods.leace import fit_erasers
from probes.methods.rows import moments
from probes.methods.structural import GoldTrees
from probes.studies.vit import mass_mask, soft_neighbours

CPU = torch.device("cpu")


def blobs(sizes=(1500, 500, 1000), seed=0, gap=1.0):
    """Three overlapping classes, in correlated features of very different scales."""
    random = np.random.default_rng(seed)
    centres, mixing = (
        gap * random.normal(size=(3, 8)) * 0.6,
        np.eye(8) + 0.3 * random.normal(size=(8, 8)),
    )
    labels = [random.integers(3, size=size) for size in sizes]
    rows = [
        (centres[y] + random.normal(size=(len(y), 8))) @ mixing * np.logspace(-2, 3, 8) + 50
        for y in labels
    ]
    target = Target.of("blob", Splits(*(list(map(str, y)) for y in labels)))
    return Splits(*(torch.tensor(own, dtype=torch.float32) for own in rows)), target


def fit(layers, targets, protocol="default", probe="linear", seed=0):
    return ProbeTrainer(layers, PROTOCOLS[protocol], probe, CPU).fit(targets, seed)


def accuracy(trained, target):
    return float((trained.test == target.labels.test).float().mean())


def test_the_linear_probe_agrees_with_scikit_learn():
    rows, target = blobs()
    ours = fit({0: rows}, [target])[0, "blob"]
    scaler = StandardScaler().fit(rows.train)
    theirs = LogisticRegression().fit(scaler.transform(rows.train), target.labels.train)
    test = scaler.transform(rows.test)
    assert ours.converged
    assert 0.6 < accuracy(ours, target) < 0.95
    assert (ours.test.numpy() == theirs.predict(test)).mean() > 0.97
    assert ours.test_loss / 1000 == pytest.approx(
        log_loss(target.labels.test, theirs.predict_proba(test)), abs=0.015
    )


def test_the_thesis_protocol_is_a_plain_torch_loop():
    rows, target = blobs((320, 50, 200))
    rows = rows.map(lambda own: own / 300)
    start = ProbeGrid([0], [target], 8, probe="linear", seed=3, from_zero=False, device=CPU)
    plain = torch.nn.Linear(8, 3)
    plain.load_state_dict({"weight": start.weights[0][0], "bias": start.biases[0][0, :, 0]})
    optimiser, generator = (
        torch.optim.Adam(plain.parameters(), 1e-4),
        torch.Generator().manual_seed(3),
    )
    before = plain.weight.clone()
    for _ in range(5):
        for index in torch.randperm(320, generator=generator).split(64):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(
                plain(rows.train[index]), target.labels.train[index]
            ).backward()
            optimiser.step()
    ours = fit({0: rows}, [target], "thesis", seed=3)[0, "blob"]
    loss = torch.nn.functional.cross_entropy(plain(rows.test), target.labels.test, reduction="sum")
    assert ours.steps == 25
    assert not torch.equal(before, plain.weight)
    assert ours.test_loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("protocol", "probe"), [("default", "linear"), ("thesis", "linear"), ("default", "mlp")]
)
def test_probes_trained_together_equal_those_trained_alone(protocol, probe):
    rows, target = blobs((400, 150, 150))
    layers = {
        2: rows,
        5: rows.map(lambda own: torch.randn(own.shape, generator=torch.manual_seed(1))),
    }
    parity = Target.of(
        "parity",
        target.labels.map(
            lambda y: [None if i % 5 == 0 else str(n % 2) for i, n in enumerate(y.tolist())]
        ),
    )
    targets = [target] if probe == "mlp" else [parity, target]
    together = fit(layers, targets, protocol, probe)
    for layer, own in ((n, t) for n in layers for t in targets):
        alone, joint = (
            fit({layer: layers[layer]}, [own], protocol, probe)[layer, own.name],
            together[layer, own.name],
        )
        assert alone.steps == joint.steps
        assert alone.test_loss == pytest.approx(joint.test_loss, rel=1e-4)
        assert torch.equal(alone.test, joint.test)
    if protocol == "default":
        assert len({own.steps for own in together.values()}) > 1
    assert (
        fit(layers, targets, protocol, probe, seed=1)[2, "blob"].test_loss
        != together[2, "blob"].test_loss
    )


@pytest.mark.parametrize("probe", ["linear", "mlp"])
def test_the_gradients_written_by_hand_are_autograds(probe):
    labels = torch.tensor([[0, 2, -1, 1, 1], [1, -1, 0, 0, 1]])[: 1 if probe == "mlp" else 2]
    targets = [Target(name, tuple(name), len(name), None) for name in ("abc", "ab")][: len(labels)]
    grid = ProbeGrid([0, 1], targets, 4, probe=probe, seed=0, from_zero=False, device=CPU)
    batch = torch.randn(2, 5, 4, generator=torch.manual_seed(0))
    grid.set_gradients(batch, labels)
    parameters = [own.requires_grad_() for own in grid.parameters()]
    loss = grid.losses(grid.activations(batch)[-1], labels).sum() / 5
    for own, expected in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(own.grad, expected)


def test_only_the_hidden_layer_solves_xor_and_nothing_solves_noise():
    generator = torch.manual_seed(0)
    rows = Splits(*(torch.randn(size, 16, generator=generator) for size in (1000, 300, 1000)))
    xor = Target.of(
        "xor", rows.map(lambda own: list(map(str, (own[:, 0] * own[:, 1] > 0).tolist())))
    )
    noise = Target.of(
        "noise", rows.map(lambda own: list(map(str, torch.randint(2, (len(own),)).tolist())))
    )
    assert accuracy(fit({0: rows}, [xor])[0, "xor"], xor) < 0.6
    assert accuracy(fit({0: rows}, [xor], probe="mlp")[0, "xor"], xor) > 0.85
    assert accuracy(fit({0: rows}, [noise], probe="mlp")[0, "noise"], noise) == pytest.approx(
        0.5, abs=0.05
    )


def test_test_labels_never_reach_training():
    rows, target = blobs((300, 100, 100))
    other = Target(
        target.name, target.classes, 3, target.labels._replace(test=target.labels.test.flip(0))
    )
    assert torch.equal(*(fit({0: rows}, [own])[0, "blob"].test for own in (target, other)))


def test_moments_survive_a_huge_mean_and_a_constant_column():
    rows = torch.randn(5000, 3, generator=torch.manual_seed(0)) * torch.tensor([1, 0.01, 0]) + 3000
    mean, deviation = moments(rows)
    torch.testing.assert_close(mean, rows.double().mean(0).float())
    torch.testing.assert_close(deviation[:2], rows.double().std(0, correction=0)[:2].float())
    assert deviation[2] == 1


def test_erasure_equals_eleutherais_and_a_random_one_leaves_the_concept():
    rows, target = blobs(gap=3)
    rows = rows.map(lambda own: (own - 50) / torch.logspace(-1, 2, 8))
    concept, random = fit_erasers(rows.train, target.labels.train, 0)
    labels = torch.nn.functional.one_hot(target.labels.train).double()
    theirs = LeaceEraser.fit(
        rows.train.double(), labels, shrinkage=False, constrain_cov_trace=False, svd_tol=1e-6
    )
    torch.testing.assert_close(
        concept(rows.test), theirs(rows.test.double()).float(), atol=2e-3, rtol=1e-3
    )
    assert concept.read.shape == random.read.shape == (8, 2)
    after = [
        accuracy(fit({0: rows.map(own)}, [target])[0, "blob"], target) for own in (concept, random)
    ]
    assert after[0] < 0.4
    assert after[1] > 0.9


def test_description_length_compresses_signal_and_not_noise():
    rows, target = blobs((600, 100, 10), gap=1.5)
    layers = {
        0: rows.map(lambda own: torch.randn(own.shape, generator=torch.manual_seed(0))),
        1: rows,
    }
    bits = mdl.online_bits(layers, [target], [50] * 12, fit, 0)
    assert mdl.uniform_bits(target, target.labels.train) == pytest.approx(600 * math.log2(3))
    assert mdl.prior_bits(target) == pytest.approx(
        600 * stats.entropy(target.labels.train.bincount(), base=2)
    )
    assert bits[0, "blob"] == pytest.approx(600 * math.log2(3), rel=0.05)
    assert 100 * math.log2(3) < bits[1, "blob"] < 600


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


def test_soft_neighbours_match_a_weighted_scikit_learn_vote():
    rows, target = blobs()
    rows, labels = (rows.train - 50) / rows.train.std(0), target.labels.train
    theirs = KNeighborsClassifier(30, metric="cosine", weights=lambda d: np.exp(-d / 0.1)).fit(
        rows[:30], labels[:30]
    )
    ours = soft_neighbours(rows, labels, torch.arange(30), torch.arange(30, 600))
    assert ours.tolist() == theirs.predict(rows[30:600]).tolist()


def test_a_mask_is_the_fewest_patches_that_hold_the_mass():
    maps = torch.tensor([[[0.05, 0.25], [0.15, 0.05]]])  # the other half went to the class token
    assert mass_mask(maps, 0.6).tolist() == [[[False, True], [True, False]]]
    assert [int(mass_mask(maps, share).sum()) for share in (0.4, 0.85, 1.0)] == [1, 3, 4]
