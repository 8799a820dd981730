import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from framecast_kit import AUDIO, IMAGE, TEXT, chirp, picture, read, sentences
from scipy.special import expit, logit
from sklearn.calibration import calibration_curve

import framecast
from framecast import InputError, Label, Labels, Task, Text
from framecast.confidence import platt, reliability
from framecast.dataset import ClipDataset
from framecast.novelty import fit_detectors, novelty
from framecast.settings import resolve_settings
from framecast.splits import Hasher

STORED = Path(__file__).with_name("stored")


def test_certainty_is_the_answers_share_of_a_blend():
    codec = Label("label", ("cat", "dog", "horse"))
    cat, dog = (codec.encode(word) / np.float32(255) for word in ("cat", "dog"))
    blends = np.array([share * cat + (1 - share) * dog for share in (1, 0.8, 0.3)])
    assert codec.certainties(blends) == pytest.approx([1, 0.8, 0.7], abs=0.01)
    several = Labels("labels", ("cat", "dog"), most_labels=2)
    frames = several.encode(("cat", "dog")) / np.float32(255)
    frames[0], unread = 0.9 * cat[0] + 0.1 * dog[0], (cat[0] + dog[0]) / 2
    ended = np.array([frames[0], frames[3], unread, unread])
    frames[2] = 0.4 * cat[0] + 0.6 * dog[0]
    assert several.certainties(np.array([frames, ended])) == pytest.approx([0.54, 0.9], abs=0.01)


def test_platt_scaling_undoes_overconfidence():
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.3, 0.9, 5000)
    is_right, certainties = rng.random(5000) < chances, expit(2 * logit(chances) + 0.5)
    slope, intercept = platt(certainties, is_right)
    assert (slope, intercept) == pytest.approx((0.5, -0.25), abs=0.1)
    scaled = expit(slope * logit(certainties) + intercept)
    assert (
        reliability(scaled, is_right)["ece"]
        < 0.02
        < 0.1
        < reliability(certainties, is_right)["ece"]
    )
    assert platt(certainties[:3], np.ones(3))[0] > 0.5  # all right: it still ranks


def test_the_error_equals_scikit_learns_and_the_curve_is_what_abstaining_gives():
    rng = np.random.default_rng(0)
    confidence = rng.random(400)
    is_right = rng.random(400) < confidence**2
    found = reliability(confidence, is_right)
    gaps = np.abs(np.subtract(*calibration_curve(is_right, confidence, n_bins=10)))
    assert found["ece"] == pytest.approx(gaps @ np.histogram(confidence, 10, (0, 1))[0] / 400)
    half = next(x for x in found["curve"] if x["answered"] < 0.51)
    surest = np.argsort(-confidence)[: round(400 * half["answered"])]
    assert half["accuracy"] == pytest.approx(100 * is_right[surest].mean())


def unfamiliar(task, usual, strange):
    def clips(values):
        column = framecast.TASKS[task].columns[0]
        rows = [{column: value, "label": "a"} for value in values]
        return ClipDataset(framecast.TASKS[task], read(task, rows), Hasher())

    detectors = fit_detectors(clips(usual[:-20]), clips(usual[-20:-10]))
    found = novelty(detectors, clips([*usual[-10:], *strange]), range(10 + len(strange)))
    return found[:10].max(), found[10:].min()


def test_novelty_tells_other_kinds_of_input_from_unseen_ones_of_the_same_kind():
    rng = np.random.default_rng(0)
    words = re.findall("[a-z]+", (Path(__file__).parents[1] / "LICENSE").read_text())
    texts = [" ".join(rng.choice(words, 12)) for _ in range(200)]
    foreign = ["Съешь же ещё этих мягких французских булок", "qzxv kjwp ffgq zzkx vvbn mqqp wkzj"]
    pictures = [picture(seed) for seed in range(80)]
    odd = [np.zeros((9, 9), np.uint8), rng.integers(0, 256, (64, 64, 3), np.uint8)]
    sounds = [(chirp(8000, low), 8000) for low in rng.uniform(200, 900, 40)]
    for case in (
        (TEXT, texts, foreign),
        (IMAGE, pictures, odd),
        (AUDIO, sounds, [(rng.normal(size=4000), 8000)]),
    ):
        usual, strange = unfamiliar(*case)
        assert usual < 1 < 1.2 < strange


def test_a_model_abstains_on_what_it_cannot_know_and_its_export_does_the_same(joint, tmp_path):
    root, data = joint
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    inputs = data[IMAGE] / "light/1.png", noise
    answers = framecast.predict(root / "run", *inputs, task=IMAGE, min_confidence=0.5)
    assert answers == ["light", None]
    assert answers.confidence[0] > 0.9 > 0.05 > answers.confidence[1]
    exported = framecast.export(root / "run", tmp_path / "export")
    assert framecast.predict(exported, *inputs, task=IMAGE).confidence == answers.confidence


def test_evaluate_scores_the_confidences_that_predict_gives(joint, tmp_path):
    rows = [
        {"text": f"<b>item {n} is good", "label": ("praise", "blame")[n % 4 == 0]}
        for n in range(100, 120)
    ]
    found = framecast.evaluate(joint[0] / "run", rows, tmp_path, task=TEXT)["confidence"]
    answers = framecast.predict(joint[0] / "run", data=rows, task=TEXT)
    assert found["mean"] == pytest.approx(np.mean(answers.confidence), abs=1e-3)
    assert found["ece"] >= abs(found["mean"] - 0.75) - 1e-6
    assert "Which answers to trust" in (tmp_path / "index.html").read_text()


def test_a_model_of_the_first_release_has_no_confidence_until_it_is_trained_again(tmp_path, caplog):
    old = shutil.copytree(STORED / "model", tmp_path / "old")
    before = framecast.predict(old, "good")
    assert before.confidence == [None]
    assert "has no confidences" in caplog.text
    with pytest.raises(InputError, match="has no confidences"):
        framecast.predict(old, "good", min_confidence=0.1)
    stored = json.loads((old / "run.json").read_text())
    framecast.train(TEXT, sentences(20), old, words=2, steps=20)
    assert json.loads((old / "run.json").read_text())["model"] == stored["model"]
    after = framecast.predict(old, "good")
    assert (after, type(after.confidence[0])) == (before, float)


def test_a_run_of_the_first_release_resumes_with_its_own_tasks_codec_settings():
    begun = json.loads((STORED / "model/run.json").read_text())
    own = Task("own", [Text("text")], Label("label"), tiny={"words": 3})
    assert resolve_settings("tiny", [own], {}, begun=begun).codecs == {"words": 3}


def test_a_stored_calibration_and_baseline_give_what_they_gave():
    stored = json.loads((STORED / "calibrated/expected.json").read_text())
    answers = framecast.predict(STORED / "calibrated", *stored["inputs"])
    assert answers == stored["answers"]
    assert answers.confidence == pytest.approx(stored["confidence"], abs=2e-3)
    new = [row | {"text": f"{row['text']} too"} for row in sentences(10)]
    assert framecast.evaluate(STORED / "calibrated", new)["baseline"] == stored["baseline"]
