"""Each kind of probe and each score, against scikit-learn or a planted answer."""

import numpy as np
import pytest
import scipy.stats
import torch
from probes_kit import CPU, SPLITS, blobs
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import StandardScaler

import probes
from probes import ranking
from probes.corpus import Splits
from probes.features.cache import CacheEntry, LayerFile
from probes.methods import linear
from probes.methods.attention import TokenRows
from probes.methods.fitting import fit_probe, outputs_of
from probes.methods.labels import Target


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("held", [True, False])
def test_regression_agrees_with_scikit_learn(classes, held, monkeypatch):
    monkeypatch.setattr(linear, "_HELD_BYTES", 1e9 * held)
    monkeypatch.setattr("probes.methods.rows.BLOCK", 128)
    rows, target = blobs((200, 10, 100))
    labels = target.labels.train % classes if classes else target.labels.train * 50.0 + 7
    scaler = StandardScaler().fit(rows.train.double())
    train, test = (scaler.transform(own.double()) for own in (rows.train, rows.test))
    ours = linear.Regression(rows.train, labels, classes, CPU)
    for c in (0.01, 1):
        found = outputs_of(ours.solve(c)[0], rows.test)
        if classes:
            theirs = LogisticRegression(C=c, tol=1e-8).fit(train, labels).predict_proba(test)
            assert ranking.probabilities(found) == pytest.approx(theirs, abs=5e-3)
        else:
            assert found[:, 0] == pytest.approx(
                Ridge(1 / c).fit(train, labels).predict(test), abs=0.3
            )


def test_the_difference_of_means_is_the_nearest_centroid():
    rows, labels = (
        torch.randn(90, 5, generator=torch.Generator().manual_seed(0)),
        torch.arange(90) % 3,
    )
    found = outputs_of(linear.mean_difference(rows, labels, 3), rows).argmax(1)
    assert found.tolist() == NearestCentroid().fit(rows, labels).predict(rows).tolist()
    expected = rows[labels == 1].mean(0) - rows[labels != 1].mean(0)
    torch.testing.assert_close(linear.directions(rows, labels, 3)[1][1], expected)


@pytest.mark.parametrize(
    "kind", ["linear", "mean-difference", pytest.param("mlp", marks=pytest.mark.slow)]
)
def test_probabilities_are_the_true_ones_on_unbalanced_classes(kind):
    random = np.random.default_rng(0)
    labels = [random.random(size) < 0.1 for size in (1500, 1500, 500)]
    rows = [random.normal(size=(len(y), 4)) + np.outer(y, [2, 0, 0, 0]) for y in labels]
    target = Target.of("y", Splits(*(list(map(str, y)) for y in labels)))
    trained = fit_probe(kind, Splits(*map(torch.tensor, rows)), target, range(1), CPU)
    truth = 1 / (1 + 9 * np.exp(2 - 2 * rows[2][:, 0]))
    assert abs(ranking.probabilities(trained.test)[:, 1] - truth).mean() < 0.025


def test_attention_finds_one_token_that_the_mean_drowns(monkeypatch):
    monkeypatch.setattr("probes.methods.attention.MAX_ROUNDS", 8)
    generator, parts = torch.Generator().manual_seed(0), []
    labels = [torch.arange(size) % 2 for size in (300, 100, 200)]
    for own in labels:
        sizes = torch.randint(40, 80, (len(own),), generator=generator)
        tokens = torch.randn(int(sizes.sum()), 8, generator=generator)
        tokens[sizes.cumsum(0) - 9, :2] += torch.stack([own * 0 + 5, own * 5 - 2.5], 1)
        parts.append(TokenRows(tokens, sizes))
    target = Target("y", ("0", "1"), 2, Splits(*labels))
    means = Splits(*(own[torch.arange(own.shape[0])] for own in parts))
    accuracies = [
        (fit_probe(kind, rows, target, range(1), CPU).test.argmax(1) == labels[2].numpy()).mean()
        for kind, rows in (("linear", means), ("attention", Splits(*parts)))
    ]
    assert accuracies[0] < 0.7 < 0.9 < accuracies[1]


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_agree_with_scikit_learn_under_ties_and_weights(classes):
    random = np.random.default_rng(0)
    labels, weights = random.integers(classes, size=400), random.integers(3, size=(1, 400)) * 1.0
    logits = (random.normal(size=(40, classes)))[random.integers(10, size=400) + 10 * labels]
    chances = ranking.probabilities(logits)
    areas = [
        metrics.roc_auc_score(labels == own, chances[:, own], sample_weight=weights[0])
        for own in range(classes)
    ]
    assert ranking.auroc(logits, labels, weights)[0] == pytest.approx(np.mean(areas))
    logits, ones = logits + random.normal(size=logits.shape), np.ones((1, 400))
    false, true, _ = metrics.roc_curve(
        labels == 1, ranking.probabilities(logits)[:, 1], drop_intermediate=False
    )
    recall = ranking.flagged_share(ranking.thresholds(logits, labels), [1], of_own=True)
    assert recall(logits, labels, ones)[0] == pytest.approx(true[false <= 0.01].max())
    expected = metrics.r2_score(labels, logits[:, 0], sample_weight=weights[0])
    assert ranking.r_squared(logits, labels, weights)[0] == pytest.approx(expected)
    expected = scipy.stats.spearmanr(labels, logits[:, 0]).statistic
    assert ranking.spearman(logits, labels, ones)[0] == pytest.approx(expected)
    assert np.diff(ranking.log_odds(np.array([[0, 800.0], [0, 900]]))[:, 1]) == 100


def study(signal, text, label=lambda y: y, **options):
    """Rows whose label shows in the vectors as strongly as `signal`, and in their `text`."""
    random, arrays, splits = np.random.default_rng(0), {}, []
    for split in SPLITS:
        labels = np.arange(60) % 2
        splits.append([(f"{split}{n:02} {text(y)}", label(y)) for n, y in enumerate(labels)])
        arrays[split] = random.normal(size=(60, 3)) + signal * labels[:, None]
    return probes.classify(arrays, *splits, **options)


@pytest.mark.parametrize(
    ("signal", "text", "outcome"),
    [
        (2, lambda _: "a", "beat TF-IDF and length"),
        (0.8, lambda y: "很好坏"[y:][:2] + "看", "did not beat TF-IDF"),
        (0.8, lambda y: " " * 20 * y + "a", "did not beat length"),
        (0.15, lambda _: "a", "did not clearly beat TF-IDF"),
    ],
)
def test_the_verdict_says_whether_the_baselines_were_beaten(signal, text, outcome):
    verdict = study(signal, text).details["test"]["verdict"]
    assert verdict["outcome"] == f"The probe {outcome}."
    assert (verdict["tone"] == "good") == (signal == 2)


def test_numbers_get_ridge_and_runs_compare_by_their_own_scores():
    def noisy():
        random = np.random.default_rng(1)
        return lambda y: y + 0.1 * random.normal()

    weak, strong = (study(signal, lambda _: "a", noisy()) for signal in (1, 5))
    assert strong.settings["probe"] == "ridge"
    assert strong.best("label").value > 0.85 > 0.1 > strong.best("label", "R²", "TF-IDF").value
    change = probes.compare([weak, strong]).best("label", "R²", "run 2")
    assert 0 < change.low < change.value < change.high
    with pytest.raises(probes.InputError, match="labels are numbers, and mlp needs classes"):
        study(1, str, noisy(), probe="mlp")
    with pytest.raises(probes.InputError, match="line 1: the label 'a' is not a number"):
        study(1, str, "ab".__getitem__, probe="ridge")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tokens_are_read_from_their_file_in_any_order(dtype, tmp_path):
    entry = CacheEntry(tmp_path, {"dtype": dtype, "rows": 9, "width": 4}, {})
    values = torch.arange(36).view(9, 4).to(entry.dtype)
    entry.fill([2], [9], lambda *_: entry.write(2, [0], [values]), "Filling")
    file, index = LayerFile(entry, 2), torch.tensor([8, 3, 4])
    assert (file.shape, file[index].equal(values[index])) == ((9, 4), True)
    entry.path(2).write_bytes(b"short")
    with pytest.raises(probes.InputError, match="cut short"):
        file[index]
