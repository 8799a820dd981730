import json

import numpy as np
import pytest
import torch
from framecast_kit import (
    IMAGE,
    QUICK,
    SMALL,
    TEXT,
    class_folders,
    scenes,
    sentences,
)

import framecast
import psvit
from framecast import InputError
from framecast.dataset import ClipDataset


def test_one_model_learns_three_modalities(joint, tmp_path):
    root, data = joint
    for task, path in data.items():
        metrics = framecast.evaluate(root / "run", path, tmp_path / task)
        assert (metrics["task"], metrics["accuracy"], metrics["unreadable"]) == (task, 100, 0)
        assert json.loads((tmp_path / task / "metrics.json").read_text())["accuracy"] == 100
    page = (tmp_path / TEXT / "index.html").read_text()
    assert "&lt;b&gt;item" in page
    assert "<b>" not in page


def test_a_tracker_that_is_trained_further_keeps_its_short_window(tmp_path):
    framecast.train("tracking", scenes(), tmp_path / "a", **QUICK, frames=4)
    framecast.train("tracking", scenes(), tmp_path / "b", init=tmp_path / "a", steps=1, frames=4)
    assert psvit.load(tmp_path / "b").config == psvit.load(tmp_path / "a").config
    framecast.train(TEXT, sentences(), tmp_path / "c", init=tmp_path / "a", steps=1, batch_size=2)
    assert psvit.load(tmp_path / "c").config.context == 65
    with pytest.raises(InputError, match="outside the frame"):
        framecast.attention(tmp_path / "a", scenes(1)[0]["video"], "900,900,5,5")


def test_a_start_from_unlabelled_clips_keeps_their_weights(tmp_path):
    clips = np.random.default_rng(0).integers(0, 255, (8, 6, 1, 32, 32), np.uint8)
    options = SMALL | {"patch_size": 16, "context": 3, "steps": 1, "batch_size": 2}
    psvit.train(clips, tmp_path / "moving", **options)
    with pytest.raises(framecast.InputError, match="--preset tiny"):
        framecast.train(TEXT, sentences(), tmp_path / "run", init=tmp_path / "moving", steps=1)
    psvit.train(clips, tmp_path / "pre", preset="tiny", **options)
    framecast.train(
        TEXT,
        sentences(),
        tmp_path / "run",
        init=tmp_path / "pre",
        steps=1,
        learning_rate=1e-7,
        batch_size=2,
    )
    before, after = (psvit.load(tmp_path / name).middle.state_dict() for name in ("pre", "run"))
    torch.testing.assert_close(before, after)
    with pytest.raises(InputError, match="has no tasks"):
        framecast.predict(tmp_path / "pre", "a")


def test_a_stopped_run_resumes_exactly_and_only_on_the_same_data(tmp_path, monkeypatch):
    data, settings = class_folders(tmp_path / "data"), QUICK | {"steps": 6, "validations": 2}
    framecast.train(IMAGE, data, tmp_path / "whole", **settings)
    whole, calls = ClipDataset.training_clip, iter(range(64 + 4 * 4))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return whole(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ClipDataset, "training_clip", interrupted)
        with pytest.raises(KeyboardInterrupt):
            framecast.train(IMAGE, data, tmp_path / "run", **settings)
    assert (tmp_path / "run/resume.safetensors").exists()
    framecast.train(IMAGE, data, tmp_path / "run", **settings)
    torch.testing.assert_close(
        *(psvit.load(tmp_path / n).state_dict() for n in ("whole", "run")), rtol=0, atol=0
    )
    for path in data.glob("cat/[0-3].png"):
        path.rename(data / "dog" / f"x{path.name}")
    with pytest.raises(InputError, match="image-classification data changed"):
        framecast.train(IMAGE, data, tmp_path / "run", **settings)


def test_the_thesis_preset_has_its_layout_and_loss(tmp_path):
    results = framecast.preview(TEXT, sentences(), tmp_path / "page", preset="thesis")
    assert results["frames"] == {"input": 21, "answer": 1}
    framecast.train(TEXT, sentences(), tmp_path / "run", preset="thesis", **QUICK, loss_on="all")
    run = psvit.read_run(tmp_path / "run")
    assert (run["recipe"]["loss"], run["model"]["dropout"]) == ("ms-ssim", 0.1)
