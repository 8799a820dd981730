"""Files as format 1 wrote them. A later version must open the model, and give the same reports."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from framecast_kit import command, of_every_task, sentences
from hypothesis import given, settings
from hypothesis import strategies as st

import framecast
from framecast import InputError

STORED = Path(__file__).with_name("stored")
MODEL = STORED / "model"


def assert_holds(found, stored):
    """Fields may be added, and numbers may differ by rounding."""
    if isinstance(stored, dict):
        if "baselines" in found:  # `baseline` is now the strongest of these
            found = found | {"baseline": found["baselines"][0]}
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


def model_with(folder, facts):
    """The stored model, with other facts under framecast's key."""
    run = shutil.copytree(MODEL, folder, dirs_exist_ok=True) / "run.json"
    run.write_text(json.dumps(json.loads(run.read_text()) | {"framecast": facts}))
    return folder


@pytest.mark.parametrize("task", framecast.TASKS)
def test_each_tasks_codecs_baseline_and_record_of_training_still_serve(tmp_path, task):
    stored = json.loads((STORED / "tasks.json").read_text())
    found = framecast.evaluate(model_with(tmp_path, stored["run"]), of_every_task(), task=task)
    assert_holds(found, stored["metrics"][task])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from([..., None, "x", "", -1, 2.5, [], [1], {}, {"x": 1}]))
def test_facts_with_any_value_changed_or_gone_are_used_or_refused(tmp_path_factory, data, value):
    facts = json.loads((STORED / "tasks.json").read_text())["run"]
    task = data.draw(st.sampled_from(list(facts["tasks"])))
    holder = facts["tasks"][task]
    # What a baseline learnt has no form that a run could check.
    key = data.draw(st.sampled_from([key for key in holder if key != "baseline"]))
    while isinstance(inner := holder[key], dict | list) and inner and data.draw(st.booleans()):
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        holder, key = inner, data.draw(st.sampled_from(keys))
    if value is ...:
        del holder[key]
    else:
        holder[key] = value
    model = model_with(tmp_path_factory.getbasetemp() / "damaged", facts)
    with contextlib.suppress(InputError):
        assert framecast.evaluate(model, of_every_task(), task=task, examples=1)["examples"] == 1
