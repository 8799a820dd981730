"""The defences and the monitor in plain loops, and the examples."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from memguard_kit import collate, make_model, same_weights, sentences, weights_of
from memguard_updates import (
    REGULARISER,
    ROWS,
    by_hand,
    distance,
    guard_of,
    in_a_loop,
    loader_of,
    nudge,
    slow,
    start,
)

import memguard

EXAMPLES = Path(__file__).parents[1] / "examples"
WATCHING = {"regulariser": False, "monitor": memguard.MonitorSettings(every=10)}


@pytest.mark.parametrize("batches", [[ROWS], [ROWS[:1], ROWS[1:6], ROWS[6:]]], ids=["one", "three"])
def test_a_plain_loop_makes_the_update(batches):
    assert distance(in_a_loop(batches), by_hand(ROWS, goldfish=True)) < 2e-6


def test_a_plain_loop_is_stopped_and_rolled_back():
    model, seen = make_model(), {}
    guard = guard_of(model, loader_of(ROWS), steps=200, **WATCHING)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    for step in range(1, 201):
        guard.loss(model, collate(ROWS)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen[step] = weights_of(model)
        if guard.step():
            break
    assert guard.outcome.step == step - 10 > 0
    assert same_weights(weights_of(model), seen[step - 10])


def test_a_loop_that_bypasses_the_defence_is_refused():
    model = start()
    guard = guard_of(model, loader_of(ROWS), regulariser=REGULARISER, goldfish=True)
    nudge(model)
    guard.loss(model, collate(ROWS))
    guard.step()
    with pytest.raises(memguard.InputError, match="eval mode"):
        guard.loss(model.eval(), collate(ROWS))
    with torch.no_grad():
        assert guard.loss(model, collate(ROWS)) == model(**collate(ROWS)).loss
    with pytest.raises(memguard.InputError, match="starting weights have changed"):
        guard_of(model, loader_of(ROWS), regulariser=REGULARISER, goldfish=True).load_state_dict(
            guard.state_dict()
        )
    with pytest.raises(memguard.InputError, match="did nothing"):
        guard.step()
    with pytest.raises(memguard.InputError, match="steps="):
        guard_of(model, loader_of(ROWS), monitor=True)


def test_a_guard_that_only_monitors_asks_nothing_of_the_loop():
    model = start().eval()
    guard = guard_of(model, loader_of(ROWS), steps=9, **WATCHING)
    assert guard.loss(model, collate(ROWS)) == model(**collate(ROWS)).loss
    assert guard.take_metrics() == {}
    guard.load_state_dict(guard.state_dict())
    with pytest.raises(memguard.InputError, match="had a defence"):
        guard.load_state_dict(guard_of(model, loader_of(ROWS)).state_dict())


def test_an_outcome_never_vouches_for_later_weights():
    guard = guard_of(make_model(), loader_of(ROWS), steps=1, **WATCHING)
    guard.step()
    assert guard.outcome.passed
    guard.step()
    assert guard.outcome is None


def test_left_padding_is_refused_only_where_it_shifts_positions():
    batch = {name: values.flip(1) for name, values in collate(ROWS).items()}
    rotary, learned = start(), make_model("gpt2")
    guard = guard_of(rotary, loader_of(ROWS), regulariser=REGULARISER, base="copy")
    guard.loss(rotary, batch)
    assert guard.take_metrics()["memguard/penalty"] < 1e-8
    with pytest.raises(memguard.InputError, match="padding_side"):
        guard_of(learned, loader_of(ROWS), base="copy").loss(learned, batch)


@pytest.mark.parametrize(
    ("example", "flags"),
    [
        ("with_trainer.py", ["--lora"]),
        *slow(*((p.name, []) for p in sorted(EXAMPLES.glob("*.py")))),
    ],
)
def test_an_example_runs(model_folder, tmp_path, monkeypatch, capsys, example, flags):
    (tmp_path / "texts.txt").write_text("\n".join(sentences([40] * 16, seed=8)))
    arguments = [model_folder, tmp_path / "texts.txt", tmp_path / "out", *flags]
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / example))

    assert re.search("memguard/penalty.*memguard/goldfish_dropped", capsys.readouterr().out)
    assert list((tmp_path / "out").glob("*.safetensors"))
    assert 1 <= (EXAMPLES / example).read_text().count("  # memguard") <= 3
