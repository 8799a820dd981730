"""Weights that failed, or were never checked, do not reach the disk."""

import copy
import gc
import io
import json
import weakref

import pytest
import torch
from memguard_hub import RECORDS, model_for
from memguard_kit import (
    Crash,
    Preempt,
    WeightLog,
    collate,
    fit,
    make_model,
    make_trainer,
    same_weights,
    weights_of,
)
from memguard_updates import slow
from transformers import AutoModelForCausalLM, TrainerCallback

import memguard
from memguard import MemGuardCallback, VerdictError
from memguard.integrations.callback import saved_checkpoints


def weights_in(folder):
    return weights_of(AutoModelForCausalLM.from_pretrained(folder))


def trainer_of(folder, callbacks, *, lora=False, **overrides):
    return make_trainer(model_for(lora), RECORDS, folder, callbacks, **overrides)


class SaveNow(TrainerCallback):
    """Asks for checkpoints after the monitor's turn, as Axolotl's own callbacks do."""

    def __init__(self):
        self.announced = []

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step % 5 == 0

    def on_save(self, args, state, control, **kwargs):
        self.announced.append(state.global_step)


@pytest.mark.parametrize("strategy", ["steps", *slow("epoch", "best", "no")])
def test_a_failing_checkpoint_never_displaces_the_good_one(tmp_path, strategy):
    guard, log, asker = MemGuardCallback(every=1000, held_out=[]), WeightLog(), SaveNow()
    trainer = trainer_of(
        tmp_path,
        [log, guard, *[asker] * (strategy == "no")],
        held_out=RECORDS,  # so that the best loss is that of the worst leak
        save_strategy=strategy,
        save_steps=5,
        save_total_limit=1,
        **{"eval_strategy": "steps", "eval_steps": 5, "metric_for_best_model": "loss"}
        if strategy == "best"
        else {},
    )
    trainer.train()
    *_, passed, failed = (check.step for check in guard.history)
    assert (guard.outcome.step, guard.outcome.stopped_at) == (passed, failed)
    assert guard.outcome.checkpoints == {str(tmp_path / f"checkpoint-{passed}"): "passed"}
    assert same_weights(weights_in(tmp_path / f"checkpoint-{passed}"), weights_of(trainer.model))
    assert failed not in asker.announced
    assert not trainer.optimizer.state
    assert len(list((tmp_path / "_memguard").glob("*.safetensors"))) == 1


@pytest.mark.slow
def test_callbacks_that_come_first_get_the_weights_that_passed(tmp_path):
    class Upload(TrainerCallback):
        def on_train_end(self, args, state, control, model, **kwargs):
            self.weights = weights_of(model)

    upload, log, guard = Upload(), WeightLog(), MemGuardCallback(every=5)
    trainer_of(tmp_path, [upload, log, guard]).train()
    assert same_weights(upload.weights, log.at[guard.outcome.stopped_at - 5])


@pytest.mark.slow
@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_preempted_run_saves_only_what_passes_and_resumes(tmp_path, event):
    def run(resume, step):
        guard = MemGuardCallback(every=1000)
        trainer = trainer_of(tmp_path, [guard], enable_jit_checkpoint=True)
        Preempt(trainer, event, step)
        trainer.train(resume_from_checkpoint=resume)
        assert list(saved_checkpoints(tmp_path)) == [3]
        return guard.outcome, weights_of(trainer.model)

    assert run(None, 3)[0].passed
    outcome, weights = run(True, 50)
    assert (outcome.step, outcome.stopped_at) == (3, 50)
    assert same_weights(weights, weights_in(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize("lora", [False, *slow(True)])
def test_the_untuned_weights_cannot_be_saved_until_they_are_trained_again(tmp_path, lora):
    guard = MemGuardCallback(every=50)
    trainer = trainer_of(tmp_path, [guard], lora=lora, max_steps=50)
    trainer.train()
    model = trainer.model
    assert not guard.outcome.passed
    for save in (
        trainer.save_model,
        trainer.push_to_hub,
        lambda: model.save_pretrained(tmp_path),
        lambda: model.double().save_pretrained(tmp_path),
        lambda: (model.merge_and_unload() if lora else model).save_pretrained(tmp_path),
    ):
        with pytest.raises(VerdictError, match="No check passed"):
            save()
    assert [path.name for path in tmp_path.iterdir()] == ["_memguard"]
    if not lora:
        fit(model.float(), RECORDS, steps=1).save_pretrained(tmp_path)


@pytest.mark.slow
def test_failing_weights_with_nothing_to_go_back_to_cannot_be_saved(tmp_path):
    trainer_of(tmp_path, [], save_strategy="steps", max_steps=50).train()
    guard = MemGuardCallback()
    trainer = trainer_of(tmp_path, [guard], save_strategy="steps", save_steps=1)
    trainer.train(resume_from_checkpoint=True)
    with pytest.raises(VerdictError, match="may leak"):
        trainer.save_model()
    assert guard.outcome.checkpoints == {str(tmp_path / "checkpoint-50"): "never checked"}


@pytest.mark.slow
@pytest.mark.parametrize(("step", "saved"), [(5, 5), (50, 10)])
def test_saving_after_ctrl_c_checks_first(tmp_path, step, saved):
    log, guard = WeightLog(), MemGuardCallback(every=1000)
    trainer = trainer_of(tmp_path, [log, guard, Crash(step)])

    class CheckOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 10

    trainer.add_callback(CheckOnce())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.model.save_pretrained(tmp_path / "final")
    assert guard.history[-1].step == step
    assert same_weights(weights_in(tmp_path / "final"), log.at[saved])


@pytest.mark.slow
def test_a_trainer_that_trains_twice_is_checked_and_saved_twice(tmp_path):
    guard = MemGuardCallback(every=1000)
    trainer = trainer_of(tmp_path, [guard], save_strategy="steps", save_steps=2, max_steps=3)
    for _ in range(2):
        trainer.train()
        assert [check.step for check in guard.history] == [2, 3]
        assert same_weights(weights_in(tmp_path / "checkpoint-3"), weights_of(trainer.model))
    assert "save_pretrained" not in vars(trainer.model)


@pytest.mark.slow
def test_a_warm_ups_first_step_is_no_tuned_model_to_go_back_to(tmp_path):
    class SaveFirstStep(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 1

    guard, warm_up = MemGuardCallback(every=50), {"lr_scheduler_type": "constant_with_warmup"}
    trainer_of(tmp_path, [guard, SaveFirstStep()], warmup_steps=2, **warm_up).train()
    assert [check.passed for check in guard.history] == [True, False]
    assert (guard.outcome.passed, guard.outcome.step) == (False, 0)


@pytest.mark.slow
def test_a_monitor_that_was_removed_leaves_the_next_run_alone(tmp_path):
    guard, log = MemGuardCallback(every=50), WeightLog()
    trainer = trainer_of(tmp_path, [log, guard], max_steps=50)
    trainer.train()
    trainer.remove_callback(guard)
    trainer.args.max_steps = 5
    trainer.train()
    trainer.save_model()
    assert same_weights(weights_in(tmp_path), log.at[5])


def test_a_loop_of_ones_own_cannot_save_what_fails(tmp_path):
    model = make_model()
    monitor = memguard.Monitor(model, None, RECORDS)
    model.save_pretrained(tmp_path / "start")
    fit(model, RECORDS, steps=1).save_pretrained(tmp_path / "early")
    assert [check.passed for check in monitor.history] == [True]
    with pytest.raises(VerdictError, match="a check has failed"):
        fit(model, RECORDS).save_pretrained(tmp_path / "late")
    assert not (tmp_path / "late").exists()
    assert monitor.finish(2).passed
    model.save_pretrained(tmp_path / "final")
    assert same_weights(weights_in(tmp_path / "final"), weights_in(tmp_path / "early"))


@pytest.mark.slow
def test_a_model_stays_guarded_when_its_interrupted_trainer_is_gone(tmp_path):
    trainer = trainer_of(tmp_path, [MemGuardCallback(every=1000), Crash(50)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    model, optimiser = trainer.model, weakref.ref(trainer.optimizer)
    del trainer
    gc.collect()
    assert optimiser() is None
    with pytest.raises(VerdictError, match="a check has failed"):
        model.save_pretrained(tmp_path / "final")


@pytest.mark.slow
def test_a_monitor_that_only_watches_lifts_an_earlier_ones_refusal(tmp_path):
    model = make_model()
    monitor = memguard.Monitor(model, None, RECORDS)
    fit(model, RECORDS)
    assert not monitor.finish(1).passed
    memguard.Monitor(model, None, RECORDS, settings=memguard.MonitorSettings(stop=False))
    model.save_pretrained(tmp_path)
    assert same_weights(weights_in(tmp_path), weights_of(model))


def test_a_copy_of_a_monitored_model_saves_its_own_weights(tmp_path):
    model = make_model()
    monitor = memguard.Monitor(model, None, RECORDS)
    torch.save(model, io.BytesIO())
    other = fit(copy.deepcopy(model), RECORDS, steps=1)
    other.save_pretrained(tmp_path)
    assert same_weights(weights_in(tmp_path), weights_of(other))
    assert not monitor.history


@pytest.mark.parametrize("stop", [True, *slow(False)])
def test_a_guard_says_when_a_checkpoint_may_be_saved(stop):
    model, loader = make_model(), torch.utils.data.DataLoader(RECORDS, 8, collate_fn=collate)
    settings = memguard.MonitorSettings(every=1000, stop=stop)
    guard = memguard.Guard(model, loader, regulariser=False, monitor=settings, steps=9)
    fit(model, RECORDS)
    assert not guard.step()
    assert guard.may_save() != stop
    assert len(guard.monitor.history) == stop


@pytest.mark.slow
def test_with_stop_false_nothing_is_blocked(tmp_path):
    guard = MemGuardCallback(every=50, stop=False)
    trainer = trainer_of(tmp_path, [guard], save_strategy="steps", save_steps=25, max_steps=50)
    trainer.train()
    trainer.save_model()
    summary = json.loads((tmp_path / "_memguard" / "monitor.json").read_text())
    assert list(summary["outcome"]["checkpoints"].values()) == ["never checked", "failed"]
    assert same_weights(weights_in(tmp_path), weights_in(tmp_path / "checkpoint-50"))
