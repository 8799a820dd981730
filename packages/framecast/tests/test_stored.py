"""Files as format 1 wrote them. A later version must open the model, and give the same reports."""

import json
import shutil
from pathlib import Path

import pytest
from framecast_kit import command, sentences

import framecast
from framecast import InputError

STORED = Path(__file__).with_name("stored")
MODEL = STORED / "model"


def assert_holds(found, stored):
    """Fields may be added, and numbers may differ by rounding."""
    if isinstance(stored, dict):
        for name in stored.keys() - {"versions"}:
            assert_holds(found[name], stored[name])
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == (pytest.approx(stored, rel=1e-3) if isinstance(stored, float) else stored)


@pytest.mark.parametrize("name", ["metrics", "preview", "attention", "answers"])
def test_a_report_is_written_as_it_was(tmp_path, monkeypatch, capsys, name):
    path = tmp_path / f"{name}.json"
    {
        "metrics": lambda: framecast.evaluate(MODEL, sentences(20), tmp_path),
        "preview": lambda: framecast.preview("text-classification", sentences(20), tmp_path),
        "attention": lambda: framecast.attention(MODEL, "good", out=tmp_path),
        "answers": lambda: command(monkeypatch, capsys, "predict", MODEL, "good", "--out", path),
    }[name]()
    assert_holds(*(json.loads(file.read_text()) for file in (path, STORED / path.name)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1, "tasks"', '"format_version": 2, "tasks"', "Upgrade framecast"),
        ('"baseline"', '"other"', "is damaged"),
        ('"words"', '"other"', "other codecs"),
    ],
)
def test_a_newer_or_damaged_model_is_refused(tmp_path, old, new, message):
    run = shutil.copytree(MODEL, tmp_path / "model") / "run.json"
    run.write_text(json.dumps(json.loads(run.read_text())).replace(old, new))
    with pytest.raises(InputError, match=message):
        framecast.predict(run.parent, "good")
