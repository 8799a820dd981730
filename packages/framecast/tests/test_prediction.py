from pathlib import Path

import numpy as np
import pytest
from framecast_kit import (
    QUICK,
    TEXT,
    command,
    moving_square,
    scenes,
    sentences,
    write_video,
)

import framecast
from framecast import InputError


@pytest.mark.parametrize(
    "shape",
    [{}, {"order": "joint"}, {"layout": "GS+LT"}, {"merges": 1, "patch_size": 16, "registers": 2}],
)
def test_attention_sums_to_one_over_frames(tmp_path, shape):
    framecast.train(TEXT, sentences(), tmp_path / "run", **QUICK | shape)
    (found,) = framecast.attention(tmp_path / "run", "a b c", out=tmp_path / "page")
    assert found["temporal"].keys() == found["spatial"].keys() != set()
    for layer, curve in found["temporal"].items():
        assert (len(curve), sum(curve)) == (4, pytest.approx(1, abs=1e-4))
        assert np.shape(found["spatial"][layer])[0] == 4
    assert "data:image/svg" in (tmp_path / "page/index.html").read_text()


def test_a_model_of_one_patch_has_a_chart_and_says_why_it_has_no_overlays(tmp_path):
    framecast.train("video-qa", scenes(), tmp_path / "run", **QUICK | {"patch_size": 64})
    framecast.attention(tmp_path / "run", scenes(1)[0]["video"], "how?", out=tmp_path / "page")
    page = (tmp_path / "page/index.html").read_text()
    assert [x in page for x in ("image/svg", "as one patch", "image/png")] == [True, True, False]


def test_predict_saves_a_whole_colourised_video(tmp_path, monkeypatch, capsys):
    framecast.train("colourisation", scenes(), tmp_path / "run", **QUICK, frames=4)
    video = write_video(tmp_path / "a b é.mp4", moving_square(9)[0])
    assert framecast.predict(tmp_path / "run", video)[0].shape == (9, 3, 64, 64)
    arguments = "predict", tmp_path / "run", video, "--out", tmp_path / "run" / "a.gif"
    assert [command(monkeypatch, capsys, *arguments)[0] for _ in range(2)] == [0, 2]
    assert command(monkeypatch, capsys, *arguments, "--overwrite")[0] == 0
    own = tmp_path / "run" / "config.json"
    refusal = command(monkeypatch, capsys, *arguments[:-1], own, "--overwrite")
    assert "is the input" in str(refusal)


def test_a_prediction_decodes_its_file_once(joint, monkeypatch):
    encode, calls = framecast.Image.encode, []
    monkeypatch.setattr(framecast.Image, "encode", lambda *a: calls.append(a) or encode(*a))
    found = framecast.predict(joint[0] / "run", joint[0] / "pictures/light/1.png")
    assert (found, len(calls)) == (["light"], 1)


def test_predict_reads_a_text_file_and_never_answers_for_a_files_name(
    joint, tmp_path, monkeypatch, caplog
):
    run = joint[0] / "run"
    monkeypatch.chdir(tmp_path)
    Path("good").mkdir()
    Path("a.heic").touch()
    Path("1.txt").write_text("it is bad", encoding="utf-16")
    Path("2.txt").write_text("is good")
    assert framecast.predict(run, "1.txt", Path("2.txt")) == ["blame", "praise"]
    assert len(framecast.predict(run, "good", "3.txt")) == 2
    assert "There is no file '3.txt'" in caplog.text
    for name in ("a.heic", "./good"):
        with pytest.raises(InputError, match="Give --task"):
            framecast.predict(run, name)
        with pytest.raises(InputError, match="is a file or folder"):
            framecast.predict(run, name, task=TEXT)
