"""An export says nothing of which examples trained it, and its scores say that it cannot."""

import json
import shutil
from pathlib import Path

import pytest
from framecast_kit import QUICK, command, of_every_task, sentences, write_jsonl

import framecast
import psvit
from framecast import InputError

STORED = Path(__file__).with_name("stored")
TEXT = "text-classification"
UNCHECKED = "Overlap with the training data could not be checked"


def strings(value):
    if isinstance(value, dict):
        return strings([*value, *value.values()])
    if isinstance(value, list):
        return set().union(*map(strings, value))
    return {value} if isinstance(value, str) else set()


def words_in(folder):
    """Every key and string of the JSON files, and the model card."""
    stored = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return strings(stored + [path.read_text() for path in folder.glob("*.md")])


def test_exports_of_two_data_sets_differ_only_in_their_numbers(tmp_path):
    runs, exports = [], []
    for name in ("patients", "clients"):
        rows = [
            row | {"question": f"{name} {row['question']}", "video": row["video"] + len(name)}
            for row in of_every_task()
        ]
        table = write_jsonl(
            tmp_path / f"{name}.jsonl", [x | {"text": name + x["text"]} for x in sentences()]
        )
        framecast.train([TEXT, "video-qa"], [table, rows], tmp_path / name, **QUICK, frames=2)
        runs.append(words_in(tmp_path / name))
        exported = framecast.export(tmp_path / name, tmp_path / f"export of {name}")
        assert name not in (exported / "README.md").read_text()
        exports.append({word for word in words_in(exported) if "\n" not in word})
    assert len(runs[0] ^ runs[1]) > 10
    assert exports[0] == exports[1]
    baseline = framecast.evaluate(exported, rows, task="video-qa")["baseline"]
    assert baseline["name"] == "a guess from the question alone (fitted to the scored examples)"
    again = framecast.export(exported, tmp_path / "again")
    assert words_in(again) == words_in(exported)
    assert "framecast" not in psvit.read_run(psvit.export(tmp_path / name, tmp_path / "plain"))


def test_scores_of_an_export_and_of_its_offspring_say_that_overlap_is_unknown(
    tmp_path, monkeypatch, capsys
):
    old = shutil.copytree(STORED / "model", tmp_path / "old")  # as the first release exported it
    exported, table = framecast.export(old, tmp_path / "new"), tmp_path / "a.jsonl"
    framecast.train(
        TEXT,
        write_jsonl(table, sentences(20)),
        tmp_path / "child",
        init=exported,
        steps=1,
        batch_size=2,
        words=2,
    )
    for name, count, is_known in (("old", 2, True), ("new", 20, False), ("child", 2, False)):
        out = tmp_path / f"report of {name}"
        _, text, _ = command(monkeypatch, capsys, "evaluate", tmp_path / name, table, "--out", out)
        metrics = json.loads((out / "metrics.json").read_text())
        assert (metrics["examples"], metrics["overlap"]["can_be_checked"]) == (count, is_known)
        assert metrics["baselines"][0]["name"] == "the commonest answer"
        for report in (text, (out / "index.html").read_text()):
            assert (UNCHECKED in report) != is_known
    with pytest.raises(InputError, match="no record of which examples validated"):
        framecast.evaluate(exported, table, split="val")
    with pytest.raises(InputError, match="holds hashes of training data"):
        framecast.export(exported, old, overwrite=True)


def test_an_export_answers_alone(joint, tmp_path, monkeypatch, capsys):
    root, data = joint
    shutil.move(framecast.export(root / "run", tmp_path / "a"), tmp_path / "moved")
    inputs = ["it is bad", root / "pictures/light/1.png", root / "sounds/low/0.wav", "is good"]
    code, out, _ = command(monkeypatch, capsys, "predict", tmp_path / "moved", *inputs)
    assert (code, out.split()) == (0, ["blame", "light", "low", "praise"])
    assert framecast.evaluate(tmp_path / "moved", data[TEXT], task=TEXT)["examples"] == 60
    assert "blame, praise" in (tmp_path / "moved/README.md").read_text()
    for job, name in ((framecast.predict, "answers.json"), (framecast.attention, "maps")):
        with pytest.raises(InputError, match="is an export"):
            job(tmp_path / "moved", ["it is bad"], out=tmp_path / "moved" / name)
    code, _, error = command(monkeypatch, capsys, "predict", tmp_path / "moved", "gone.png")
    assert (code, "gone.png is missing" in error) == (2, True)
