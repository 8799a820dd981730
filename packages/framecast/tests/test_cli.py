import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from framecast_kit import (
    TEXT,
    command,
    sentences,
    write_jsonl,
)

import framecast
import psvit
from framecast import InputError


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


def test_the_demo_resumes_its_own_folder_and_no_other(tmp_path, monkeypatch, capsys):
    def stop(*_, **__):
        raise InputError("stopped in training")

    monkeypatch.setattr("framecast.demo._EACH", 1)
    monkeypatch.setattr("framecast.demo.train", stop)
    for _ in range(2):
        assert "stopped" in command(monkeypatch, capsys, "demo", "--out", tmp_path / "own")[2]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/sentences.csv").write_text("mine")
    assert "is not empty" in command(monkeypatch, capsys, "demo", "--out", tmp_path)[2]
    assert (tmp_path / "data/sentences.csv").read_text() == "mine"


@pytest.mark.very_slow
def test_the_demo_learns(tmp_path, monkeypatch, capsys):
    assert command(monkeypatch, capsys, "demo", "--out", tmp_path)[0] == 0
    assert (
        min(task["accuracy"] for task in json.loads((tmp_path / "demo.json").read_text())["tasks"])
        > 80
    )
