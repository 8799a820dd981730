"""What users stored with a release still opens. The files in stored/ are never written again."""

import json
from pathlib import Path

import pytest
import torch
from memguard_kit import collate, make_model

import memguard
from memguard.data.saved_options import options_for

STORED = Path(__file__).parent / "stored" / "1"


def guard_of_the_stored_run():
    """Its weights are made by arithmetic, so that they are the same under any torch."""
    model = make_model()
    for number, weight in enumerate(model.parameters()):
        weight.data = (torch.arange(weight.numel()) * (number + 3) % 17 - 8).view_as(weight) / 64
    rows = [[(7 * row + at * at) % 500 + 1 for at in range(40)] for row in range(8)]
    loader = torch.utils.data.DataLoader(rows, 8, collate_fn=collate)
    return memguard.Guard(model, loader, monitor=memguard.MonitorSettings(every=2), steps=10)


def test_a_report_cleans_its_data(tmp_path):
    memguard.clean(STORED, STORED / "notes.csv", tmp_path / "records")
    memguard.clean(STORED, STORED / "notes.csv", tmp_path / "people", whole_groups=True)
    cleaned = (tmp_path / "records" / "data" / "notes.csv").read_text()
    assert [line[0] for line in cleaned.splitlines()[1:]] == ["b", "a", "c"]
    assert "[EMAIL]" in cleaned
    assert len((tmp_path / "people" / "data" / "notes.csv").read_text().splitlines()) == 2


def test_a_report_compares():
    found = memguard.diff(STORED, STORED / "report.json")
    assert found["records"]["still"] == ["notes.csv, line 2", "notes.csv, line 3"]
    assert found["figures"]["secrets"] == [1, 1]


def test_canaries_and_a_models_rendering():
    canaries = memguard.Canaries.from_file(STORED)
    assert sorted(canaries.repeats.values()) == [0, 2]
    assert canaries.filled(7)["text"].endswith(" 0 0 0 0 0 7.")
    assert options_for(STORED) == memguard.DataOptions(template="Q: {q}\nA: {a}", max_length=64)


def test_a_runs_monitor_and_defence_resume():
    guard = guard_of_the_stored_run()
    guard.load_state_dict(json.loads((STORED / "guard.json").read_text()))
    assert (guard.state_dict()["step"], guard.monitor.history[0].step) == (2, 2)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("report.json", lambda path: memguard.diff(path, path)),
        ("canaries.json", memguard.Canaries.from_file),
    ],
)
def test_a_newer_format_is_refused_by_name(tmp_path, name, read):
    newer = (STORED / name).read_text().replace('"format_version": 1', '"format_version": 2')
    (tmp_path / name).write_text(newer)
    with pytest.raises(memguard.InputError, match="format_version 2"):
        read(tmp_path / name)
