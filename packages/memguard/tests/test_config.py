"""The `memguard:` block. tests/stacks runs the real frameworks."""

import json

import pytest
import yaml
from memguard_kit import Crash, make_model, make_trainer
from memguard_updates import ONE_STEP, ROWS, by_hand, counting_targets, distance, nudge, slow, start
from transformers import TrainerCallback

import memguard
from memguard.integrations.config import Block


def block(text):
    return Block.read(yaml.safe_load(text))


def test_a_block_gives_the_settings_that_python_would():
    assert (block("").monitor.settings, bool(block("").defences)) == (
        memguard.MonitorSettings(),
        False,
    )
    assert not block("false")
    read = block("""
        monitor: {every: 7, stop: false, rule: thesis, max_ngram: 30}
        regulariser: {scale: probability, threshold: 2e-2}
        goldfish: true
        base: copy
    """)
    rule = memguard.ThesisRule(max_ngram=30)
    assert read.monitor.settings == memguard.MonitorSettings(every=7, stop=False, rule=rule)
    assert read.defences.regulariser == memguard.Regulariser.thesis(threshold=0.02)
    assert (read.defences.goldfish, read.base) == (memguard.Goldfish(), "copy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[monitor]", "must be true, false, or a block"),
        ("regularizer: true", "no setting 'regularizer'. It has: monitor, regulariser"),
        ("goldfish:", "memguard.goldfish must be true, false"),
        ("goldfish: {h: 3}", "memguard.goldfish has no setting 'h'"),
        ("goldfish: {k: 1}", "k of 2 or more"),
        ("monitor: {every: true}", "every must be a whole number"),
        ("monitor: {stop: 'false'}", "stop must be true or false"),
        ("monitor: {rule: strict}", "excess or thesis"),
        ("monitor: {rule: thesis, max_share: 1}", "belongs to the excess rule"),
        ("regulariser: {strength: high}", "strength must be a number"),
        ("regulariser: {sizes: 8}", "sizes must be a list"),
        ("base: disk", "base must be one of"),
    ],
)
def test_a_mistake_in_the_block_is_named(text, message):
    with pytest.raises(memguard.InputError, match=message):
        block(text)


def test_the_base_is_the_model_as_it_is_when_training_starts(tmp_path):
    class Nudge(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            nudge(model)

    trainer = make_trainer(make_model("llama", seed=5), ROWS, tmp_path, [Nudge()], **ONE_STEP)
    block("""
        monitor: false
        surrogates: false
        regulariser: {sizes: [3, 5], threshold: 1e-4, strength: 30, two_sided: true}
    """).attach(counting_targets(trainer))
    trainer.model.load_state_dict(start().state_dict())
    trainer.train()
    assert distance(by_hand(ROWS), trainer.model.state_dict()) < 2e-6


@pytest.mark.slow
def test_an_interrupted_run_has_no_outcome(tmp_path):
    read = block("")
    trainer = make_trainer(make_model(), ROWS, tmp_path, [read.monitor, Crash(1)])
    read.attach(trainer)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert json.loads((tmp_path / "_memguard" / "monitor.json").read_text())["outcome"] is None


@pytest.mark.parametrize("saves", [*slow(False), True], ids=["plain", "a-callback-saves"])
def test_a_run_with_no_weights_that_passed_exits_with_a_status_of_its_own(tmp_path, saves):
    class Convert(TrainerCallback):
        def on_train_end(self, *args, model, **kwargs):
            model.save_pretrained(tmp_path)

    def run(text):
        read = block(text)
        callbacks = [read.monitor, *[Convert()] * saves]
        trainer = make_trainer(make_model(), ROWS, tmp_path, callbacks, max_steps=60)
        read.attach(trainer)
        trainer.train()
        return read.monitor.outcome

    with pytest.raises(SystemExit, match=r"^4$"):
        run("monitor: {every: 60}")
    assert not list(tmp_path.glob("*.safetensors"))
    assert not run("monitor: {every: 60, stop: false}").passed


def test_a_trainer_that_never_calls_the_monitor_does_not_end_quietly(tmp_path):
    trainer = make_trainer(make_model(), ROWS, tmp_path, [], max_steps=1)
    block("").attach(trainer)
    with pytest.raises(memguard.InputError, match="never called the monitor"):
        trainer.train()
