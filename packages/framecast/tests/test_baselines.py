import numpy as np
import pytest
from framecast_kit import IMAGE, QUICK, TEXT, read, scenes, sentences
from scipy.stats import binomtest, ttest_rel
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import framecast
from framecast import InputError, Judged
from framecast.baselines import lead_over
from framecast.dataset import ClipDataset
from framecast.linear import Linear
from framecast.metrics import Accuracy, MeanIoU
from framecast.splits import Hasher


def clips(task, rows):
    return ClipDataset(framecast.TASKS[task], read(task, rows), Hasher())


@pytest.mark.parametrize("classes", [2, 3])
def test_the_text_baseline_answers_as_scikit_learns_own_pipeline(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=300)
    texts = [" ".join(f"W{n}" for n in rng.integers(0, 20, 8) + 3 * label) for label in labels]
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    tfidf = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    oracle = make_pipeline(tfidf, LogisticRegression(C=10)).fit(texts[:200], labels[:200])
    found = Linear.fit(clips(TEXT, rows[:200])).answers(clips(TEXT, rows[200:]))
    expected = oracle.predict(texts[200:])
    assert np.mean(np.array(list(found), int) == expected) >= 0.99
    assert 0.6 < np.mean(expected == labels[200:]) < 0.95


def test_the_pixel_baseline_finds_a_faint_mark_and_nothing_in_shuffled_labels():
    rng = np.random.default_rng(0)
    images = rng.integers(100, 200, (160, 16, 16), np.uint8)
    images[::2, :4, :4] += 40

    def accuracy(labels):
        rows = [{"image": x, "label": y} for x, y in zip(images, labels, strict=True)]
        return Linear.fit(clips(IMAGE, rows[:100]), clips(IMAGE, rows[100:])).validation

    assert accuracy(np.arange(160) % 2) > 95 > 70 > accuracy(rng.integers(2, size=160))


def test_the_baseline_answers_with_several_labels_one_of_which_is_always_there():
    rows = [row | {"video": row["video"] // len(row["labels"]) ** 3} for row in scenes(20)]
    task = "video-classification"
    found = Linear.fit(clips(task, rows[:16]), clips(task, rows[:16]))
    assert list(found.answers(clips(task, rows[4:8]))) == [("a",), ("a", "b")] * 2


@pytest.mark.parametrize("field", ["terms", "idf", "weights"])
def test_a_damaged_baseline_is_refused(field):
    own = clips(TEXT, sentences(8))
    with pytest.raises(InputError, match="baseline is damaged"):
        list(Linear.fit(own).model_copy(update={field: "////fw=="}).answers(own))


def test_a_leads_interval_is_that_of_a_paired_t_test():
    ours, theirs = np.random.default_rng(0).random((2, 20))
    judged = ([Judged(x, 1) for x in merits] for merits in (ours, theirs))
    low, high = ttest_rel(ours, theirs).confidence_interval()
    assert lead_over(*judged, MeanIoU()) == pytest.approx(((low + high) / 2, (high - low) / 2))


@pytest.mark.parametrize("count", [1, 5, 6])
def test_winning_every_example_is_a_clear_lead_only_where_a_sign_test_says_so(count):
    judged = ([Accuracy().judge(answer, "a")] * count for answer in "ab")
    lead, margin = lead_over(*judged, Accuracy())
    assert (lead, lead > margin) == (100, binomtest(count, count).pvalue < 0.05)


def heading(folder):
    return (folder / "index.html").read_text().split('<header class="')[1].split('"')[0]


def test_a_model_that_beats_only_the_commonest_answer_is_not_green(joint, tmp_path):
    # The model sees a text's last two words, and the baseline sees all of it.
    rows = [
        row | {"text": f"{row['text']} 1 2" if n < 10 else f"x {row['text']}"}
        for n, row in enumerate(sentences(40))
    ]
    metrics = framecast.evaluate(joint[0] / "run", rows, tmp_path, task=TEXT)
    commonest, tfidf = metrics["baselines"]
    assert commonest["accuracy"] < metrics["accuracy"] < tfidf["accuracy"] == 100
    assert (metrics["baseline"], metrics["verdict"], heading(tmp_path)) == (tfidf, "worse", "bad")


def test_green_needs_a_clear_lead_over_a_baseline_that_could_be_fitted(joint, tmp_path):
    run = joint[0] / "run"
    misleading = {
        "praise": "is bad is bad is bad is good",
        "blame": "is good is good is good is bad",
    }
    rows = [
        row | {"text": f"{n} {misleading[row['label']]}"} for n, row in enumerate(sentences(20))
    ]
    exported = framecast.export(run, tmp_path / "export")
    for number, (model, data, colour) in enumerate(
        [
            (run, rows, "good"),
            (run, sentences(20), "unsure"),  # both are always right
            (exported, rows, "unsure"),
            (exported, {"train": sentences(4), "test": rows}, "unsure"),  # too few to refit
            (exported, {"train": sentences(60), "test": rows}, "good"),
        ]
    ):
        metrics = framecast.evaluate(model, data, tmp_path / str(number), task=TEXT)
        assert (metrics["accuracy"], heading(tmp_path / str(number))) == (100, colour)
        assert bool(metrics["missing_baseline"]) == (number in (2, 3))


def test_a_run_holds_no_word_of_its_texts(tmp_path):
    rows = [row | {"text": f"zebra {row['text']}"} for row in sentences()]
    framecast.train(TEXT, rows, tmp_path, **QUICK)
    assert "zebra" not in (tmp_path / "run.json").read_text()
    assert framecast.evaluate(tmp_path, rows)["baseline"]["accuracy"] == 100
