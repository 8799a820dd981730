import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from framecast_kit import (
    EXAMPLES,
    QUICK,
    SMALL,
    chirp,
    class_folders,
    command,
    flags,
    moving_square,
    read,
    sentences,
    write_jsonl,
    write_video,
    write_wav,
)
from PIL import Image

import framecast
import psvit
from framecast import InputError, answering, runs
from framecast.clips import Clips
from framecast.identity import Identities

TEXT, IMAGE, AUDIO = (f"{kind}-classification" for kind in ("text", "image", "audio"))


def scenes(count=12):
    rows = []
    for n in range(count):
        video, boxes = moving_square(4, row=n)
        answers = {"labels": ["a", "b"][: 1 + n % 2], "question": "how high?", "answer": n % 2}
        rows.append({"video": video, "boxes": boxes, **answers})
    return rows


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    """One model that has learnt three easy tasks."""
    root = tmp_path_factory.mktemp("joint")
    rows = [row | {"text": f"<b>{row['text']}"} for row in sentences(60)]
    for n in range(40):
        write_wav(
            root / "sounds" / ("low", "high")[n % 2] / f"{n}.wav",
            chirp(8000, 200 + n + 1500 * (n % 2)),
            8000,
        )
        (root / "pictures" / ("dark", "light")[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), n + 200 * (n % 2)).save(
            root / "pictures" / ("dark", "light")[n % 2] / f"{n}.png"
        )
    data = {
        TEXT: write_jsonl(root / "texts.jsonl", rows),
        IMAGE: root / "pictures",
        AUDIO: root / "sounds",
    }
    settings = QUICK | {"width": 32, "ffn_dim": 64, "steps": 300, "words": 2, "learning_rate": 0.02}
    framecast.train(list(data), list(data.values()), root / "run", **settings)
    return root, data


def test_one_model_learns_three_modalities(joint, tmp_path):
    root, data = joint
    for task, path in data.items():
        metrics = framecast.evaluate(root / "run", path, tmp_path / task)
        assert (metrics["task"], metrics["accuracy"], metrics["unreadable"]) == (task, 100, 0)
        assert json.loads((tmp_path / task / "metrics.json").read_text())["accuracy"] == 100
    page = (tmp_path / TEXT / "index.html").read_text()
    assert "&lt;b&gt;item" in page
    assert "<b>" not in page


def test_an_export_answers_alone(joint, tmp_path, monkeypatch, capsys):
    root, data = joint
    shutil.move(framecast.export(root / "run", tmp_path / "a"), tmp_path / "moved")
    inputs = ["it is bad", root / "pictures/light/1.png", root / "sounds/low/0.wav", "is good"]
    code, out, _ = command(monkeypatch, capsys, "predict", tmp_path / "moved", *inputs)
    assert (code, out.split()) == (0, ["blame", "light", "low", "praise"])
    assert framecast.evaluate(tmp_path / "moved", data[TEXT], task=TEXT)["examples"] == 60
    assert "blame, praise" in (tmp_path / "moved/README.md").read_text()
    code, _, error = command(monkeypatch, capsys, "predict", tmp_path / "moved", "gone.png")
    assert (code, "gone.png is missing" in error) == (2, True)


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


@pytest.mark.parametrize("task", ["video-classification", "video-qa", "tracking", "colorization"])
def test_video_tasks_run_whole_and_never_see_their_answers(tmp_path, task, monkeypatch):
    framecast.train(task, scenes(), tmp_path / "run", **QUICK, frames=4)
    metrics = framecast.evaluate(tmp_path / "run", scenes(), tmp_path / "report")
    assert metrics["ceiling"][metrics["main"]] > 0.9 * framecast.TASKS[task].metrics.scale
    trained, model = runs.Trained.read(tmp_path / "run").task(None), psvit.load(tmp_path / "run")
    clips, frames = Clips(trained, read(task, scenes(1)), Identities()), []
    monkeypatch.setattr(
        answering, "judged", lambda _clips, _indices, drawn: frames.append(drawn) or []
    )
    list(answering.outcomes(model, clips, [0]))
    whole = Clips._frames
    for changed in (-1, 0):
        monkeypatch.setattr(
            Clips,
            "_frames",
            lambda s, i, n, c=changed: ~whole(s, i, n) if n == c else whole(s, i, n),
        )
        list(answering.outcomes(model, clips, [0]))
    assert np.array_equal(frames[0], frames[1])
    assert not np.array_equal(frames[0], frames[2])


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


def test_a_prediction_encodes_its_input_once(joint, monkeypatch):
    encode, calls = framecast.Text.encode, []
    monkeypatch.setattr(framecast.Text, "encode", lambda *a: calls.append(a) or encode(*a))
    assert (framecast.predict(joint[0] / "run", "is good"), len(calls)) == (["praise"], 1)


def test_a_tracker_that_is_trained_further_keeps_its_short_window(tmp_path):
    framecast.train("tracking", scenes(), tmp_path / "a", **QUICK, frames=4)
    framecast.train("tracking", scenes(), tmp_path / "b", init=tmp_path / "a", steps=1, frames=4)
    assert psvit.load(tmp_path / "b").config == psvit.load(tmp_path / "a").config
    framecast.train(TEXT, sentences(), tmp_path / "c", init=tmp_path / "a", steps=1, batch_size=2)
    assert psvit.load(tmp_path / "c").config.context == 21
    with pytest.raises(InputError, match="outside the frame"):
        framecast.attention(tmp_path / "a", scenes(1)[0]["video"], "900,900,5,5")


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


def test_the_demo_resumes_its_own_folder_and_no_other(tmp_path, monkeypatch, capsys):
    def stop(*_, **__):
        raise InputError("stopped in training")

    monkeypatch.setattr("framecast.demo_data._EACH", 1)
    monkeypatch.setattr("framecast.demo.train", stop)
    for _ in range(2):
        assert "stopped" in command(monkeypatch, capsys, "demo", "--out", tmp_path / "own")[2]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/sentences.csv").write_text("mine")
    assert "is not empty" in command(monkeypatch, capsys, "demo", "--out", tmp_path)[2]
    assert (tmp_path / "data/sentences.csv").read_text() == "mine"


def test_a_task_from_outside_the_package(tmp_path, monkeypatch, capsys):
    data, task, run = tmp_path / "tallies.txt", EXAMPLES / "counting.py", tmp_path / "run"
    data.write_text("\n".join(f"{n:06b}" for n in range(64)))
    assert command(monkeypatch, capsys, "train", task, data, "--out", run, *flags(QUICK))[0] == 0
    with pytest.raises(InputError, match="Give the file that defines it"):
        framecast.evaluate(run, data)
    assert framecast.evaluate(run, data, task=task)["ceiling"]["accuracy"] == 100


def test_a_start_from_unlabelled_clips_keeps_their_weights(tmp_path):
    clips = np.random.default_rng(0).integers(0, 255, (8, 6, 1, 32, 32), np.uint8)
    psvit.train(clips, tmp_path / "pre", **SMALL, patch_size=16, context=3, steps=3, batch_size=2)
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
    whole, calls = Clips.whole, iter(range(64 + 4 * 4))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return whole(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Clips, "whole", interrupted)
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "word=3"], "Did you mean words"),
        (["--set", "is_open=true"], "no setting"),
        (["--set", "words=0"], "words must be a whole number"),
        (["--set", "patch_size=7"], "do not divide"),
        (["--column", "txt=a"], "Did you mean text"),
        (["--group-by", "writer"], "no column"),
        (["--task", f"{TEXT}=other.csv"], "given twice"),
    ],
)
def test_bad_options_exit_2(tmp_path, monkeypatch, capsys, arguments, message):
    data = write_jsonl(tmp_path / "a.jsonl", sentences())
    code, _, error = command(
        monkeypatch, capsys, "train", TEXT, data, "--out", tmp_path / "run", *arguments
    )
    assert (code, message in error) == (2, True), error


def test_help_does_not_import_torch():
    sources = os.pathsep.join(str(Path(p.__file__).parents[1]) for p in (framecast, psvit))
    script = "import sys, framecast.cli; sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": sources}
        ).returncode
        == 0
    )


@pytest.mark.very_slow
def test_the_demo_learns(tmp_path, monkeypatch, capsys):
    assert command(monkeypatch, capsys, "demo", "--out", tmp_path)[0] == 0
    assert (
        min(task["accuracy"] for task in json.loads((tmp_path / "demo.json").read_text())["tasks"])
        > 80
    )


def test_a_model_remembers_what_trained_its_parent_and_its_columns(tmp_path):
    rows = [{"text": row["text"], "gold": row["label"]} for row in sentences(60)]
    framecast.train(TEXT, rows, tmp_path / "a", columns={"label": "gold"}, **QUICK)
    framecast.train(TEXT, sentences(10), tmp_path / "b", init=tmp_path / "a", steps=1, batch_size=2)
    assert framecast.evaluate(tmp_path / "a", rows)["examples"] == 6
    assert framecast.evaluate(tmp_path / "b", sentences(60))["examples"] <= 6
    with pytest.raises(InputError, match="there is no gld"):
        framecast.evaluate(tmp_path / "a", sentences(60), columns={"label": "gld"})


def test_a_prompt_holds_no_later_box_and_no_colour():
    row = scenes(1)[0]
    moved = row | {"boxes": [row["boxes"][0], *[[30, 20, 5, 5]] * 3]}
    tracked = Clips(framecast.TASKS["tracking"], read("tracking", [row, moved]), Identities())
    assert np.array_equal(tracked.prompt(0), tracked.prompt(1))
    assert not np.array_equal(tracked.answer(0), tracked.answer(1))
    coloured = Clips(framecast.TASKS["colorization"], read("colorization", [row]), Identities())
    assert [np.ptp(x, axis=1).any() for x in (coloured.prompt(0), coloured.answer(0))] == [
        False,
        True,
    ]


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


def test_a_video_that_trained_one_task_is_not_scored_in_another(tmp_path):
    rows = scenes(14)
    coloured = {"train": rows[:6], "val": rows[6:8], "test": rows[8:]}
    labelled = {"train": rows[:4] + rows[8:12], "val": rows[4:6], "test": rows[12:]}
    tasks = ["colorization", "video-classification"]
    framecast.train(tasks, [coloured, labelled], tmp_path, **QUICK, frames=4)
    own = framecast.evaluate(tmp_path, coloured, task=tasks[0])
    carved = framecast.evaluate(tmp_path, rows, task=tasks[0])
    assert (own["overlap"]["left_out"], own["examples"], carved["examples"]) == (4, 2, 2)


def test_a_users_metrics_may_give_numpys_numbers(tmp_path):
    class Hits(framecast.Metrics):
        main = "hits"

        def judge(self, answer, truth):
            return framecast.Judged(float(answer == truth))

        def summary(self, judged):
            return super().summary(judged) | {"count": np.int64(len(judged))}

    task = replace(framecast.TASKS[TEXT], metrics=Hits())
    framecast.train(task, sentences(20), tmp_path / "run", **QUICK)
    framecast.evaluate(tmp_path / "run", sentences(20), tmp_path / "report", task=task)
    assert json.loads((tmp_path / "report/metrics.json").read_text())["count"] == 2
    assert (tmp_path / "report/index.html").read_text().count('class="strip"') == 2


def test_a_built_in_task_on_a_field_of_ones_own_loads_by_name(tmp_path):
    task = replace(framecast.TASKS[TEXT], inputs=[framecast.Text("body")])
    rows = [{"body": row["text"], "label": row["label"]} for row in sentences(20)]
    framecast.train(task, rows, tmp_path, **QUICK)
    assert framecast.evaluate(tmp_path, rows)["examples"] == 2


def test_a_previews_ceiling_counts_test_answers_that_training_lacks():
    rows = scenes()
    parts = {"train": rows[:8], "test": [*rows[8:11], rows[11] | {"answer": "new"}]}
    assert framecast.preview("video-qa", parts)["ceiling"]["accuracy"] == 75


@pytest.mark.skipif(not shutil.which("tesseract"), reason="needs tesseract-ocr")
def test_a_preview_names_a_rare_label_that_cannot_be_read(caplog):
    framecast.preview(TEXT, [*sentences(), {"text": "odd", "label": "Жизнь"}], reader="tesseract")
    assert "Misread even from the true frames: Жизнь." in caplog.text
