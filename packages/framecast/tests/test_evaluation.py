import errno
import itertools
import os
import shutil

import pytest
from framecast_kit import (
    IMAGE,
    QUICK,
    TEXT,
    scenes,
    sentences,
)

import framecast
from framecast import InputError


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk_is_named_and_leaves_a_report_as_it_was(joint, tmp_path, monkeypatch, failing):
    writes, (root, data) = itertools.cycle(range(failing + 1)), joint

    def filling(_):
        if next(writes) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    framecast.evaluate(root / "run", data[IMAGE], tmp_path / "old", examples=1)
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    monkeypatch.setattr(os, "fsync", filling)
    for name in ("old", "new"):
        with pytest.raises(InputError, match="No space left"):
            framecast.evaluate(root / "run", data[IMAGE], tmp_path / name, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before != {}


def test_a_model_remembers_what_trained_its_parent_and_its_columns(tmp_path):
    rows = [{"text": row["text"], "gold": row["label"]} for row in sentences(60)]
    framecast.train(TEXT, rows, tmp_path / "a", columns={"label": "gold"}, **QUICK)
    framecast.train(TEXT, sentences(10), tmp_path / "b", init=tmp_path / "a", steps=1, batch_size=2)
    assert framecast.evaluate(tmp_path / "a", rows)["examples"] == 6
    assert framecast.evaluate(tmp_path / "b", sentences(60))["examples"] <= 6
    with pytest.raises(InputError, match="there is no gld"):
        framecast.evaluate(tmp_path / "a", sentences(60), columns={"label": "gld"})


def test_a_video_that_trained_one_task_is_not_scored_in_another(tmp_path):
    rows = scenes(14)
    coloured = {"train": rows[:6], "val": rows[6:8], "test": rows[8:]}
    labelled = {"train": rows[:4] + rows[8:12], "val": rows[4:6], "test": rows[12:]}
    tasks = ["colorization", "video-classification"]
    framecast.train(tasks, [coloured, labelled], tmp_path, **QUICK, frames=4)
    own = framecast.evaluate(tmp_path, coloured, task=tasks[0])
    carved = framecast.evaluate(tmp_path, rows, task=tasks[0])
    assert (own["overlap"]["left_out"], own["examples"], carved["examples"]) == (4, 2, 2)


def test_a_previews_ceiling_counts_test_answers_that_training_lacks():
    rows = scenes()
    parts = {"train": rows[:8], "test": [*rows[8:11], rows[11] | {"answer": "new"}]}
    assert framecast.preview("video-qa", parts)["ceiling"]["accuracy"] == 75


@pytest.mark.skipif(not shutil.which("tesseract"), reason="needs tesseract-ocr")
def test_a_preview_names_a_rare_label_that_cannot_be_read(caplog):
    framecast.preview(TEXT, [*sentences(), {"text": "odd", "label": "Жизнь"}], reader="tesseract")
    assert "Misread even from the true frames: Жизнь." in caplog.text
