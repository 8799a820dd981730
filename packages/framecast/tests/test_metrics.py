import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from framecast import metrics

rng = np.random.default_rng(0)


def scores(kind, answers, truths):
    return kind.summary([kind.judge(*pair) for pair in zip(answers, truths, strict=True)])


def test_accuracy_and_f1_match_scikit_learn_with_unreadable_as_wrong():
    truths, answers = rng.choice(list("abc"), 200).tolist(), rng.choice(list("abcd?"), 200).tolist()
    found = scores(metrics.Accuracy(), [None if x == "?" else x for x in answers], truths)
    assert found["accuracy"] == pytest.approx(100 * accuracy_score(truths, answers))
    f1 = f1_score(truths, answers, labels=list("abcd"), average="macro")
    assert found["macro_f1"] == pytest.approx(100 * f1)


def test_multi_label_f1_matches_scikit_learn():
    sets = [[tuple(x for x in "abcd" if rng.random() < 0.4) for _ in range(200)] for _ in range(2)]
    truths, answers = map(MultiLabelBinarizer().fit(["abcd"]).transform, sets)
    found = scores(metrics.MultiLabel(), sets[1], sets[0])
    assert found["macro_f1"] == pytest.approx(100 * f1_score(truths, answers, average="macro"))
    assert found["accuracy"] == pytest.approx(100 * accuracy_score(truths, answers))


def test_iou_leaves_out_the_given_frame_and_absent_objects():
    truth = np.array([[0, 0, 4, 4], [0, 0, 4, 4], [np.nan] * 4, [0, 0, 4, 4]])
    answer = np.array([[0, 0, 4, 4], [2, 2, 4, 4], [0, 0, 4, 4], [np.nan] * 4])
    assert scores(metrics.MeanIoU(), [answer], [truth]) == {"iou": pytest.approx(4 / 28 / 2)}
    assert scores(metrics.MeanIoU(), [None, truth], [truth, truth]) == {"iou": 0.5}


def test_colour_scores():
    truth = rng.integers(0, 200, (5, 3, 64, 64), np.uint8)
    answer = (
        truth
        + rng.integers(0, 11, truth.shape, np.uint8)
        * np.arange(5, dtype=np.uint8)[:, None, None, None]
    )
    found = scores(metrics.ColourScores(), [answer], [truth])
    assert found["psnr"] == pytest.approx(peak_signal_noise_ratio(truth, answer), abs=1e-3)
    options = {"channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    ssims = [structural_similarity(*pair, **options) for pair in zip(truth, answer, strict=True)]
    assert found["ssim"] == pytest.approx(np.mean(ssims), abs=1e-4)
    counts = [[np.histogram(plane, 256, (0, 256))[0] for plane in frame] for frame in answer]
    by_gap = [
        np.mean(
            [
                jensenshannon(counts[t][c], counts[t + gap][c]) ** 2
                for t in range(5 - gap)
                for c in range(3)
            ]
        )
        for gap in (1, 2, 4)
    ]
    assert found["cdc"] == pytest.approx(np.mean(by_gap))


def test_colourfulness_of_half_red_and_half_black():
    frame = np.zeros((1, 3, 2, 2), np.uint8)
    assert metrics.colourfulness(frame + 99) == 0
    frame[0, 0, 0] = 200
    # Red minus green has mean and deviation 100; yellow minus blue, 50.
    assert metrics.colourfulness(frame) == pytest.approx(1.3 * np.hypot(100, 50))
