"""The defences and the monitor in Lightning."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from memguard_kit import collate, make_model, same_weights, weights_of
from memguard_updates import (
    REGULARISER,
    ROWS,
    TOKENIZER,
    by_hand,
    distance,
    loader_of,
    nudge,
    slow,
    start,
)

import memguard

WATCHING = {"regulariser": False, "monitor": memguard.MonitorSettings(every=10)}


class Tuner(lightning.LightningModule):
    def __init__(self, model, guard, make_optimizer, before=lambda model: None):
        super().__init__()
        self.model, self.guard = model, guard
        self.make_optimizer, self.before, self.seen = make_optimizer, before, {}

    def on_train_start(self):
        self.before(self.model)

    def training_step(self, batch):
        self.seen[self.global_step] = weights_of(self.model)
        return self.guard.loss(self.model, batch)

    def validation_step(self, batch):
        self.log("loss", self.guard.loss(self.model, batch))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def fit(tuner, loader, resume=None, savers=(), held_out=None, **options):
    quiet = {"logger": False, "enable_checkpointing": bool(savers), "enable_progress_bar": False}
    callbacks = [tuner.guard, *savers]
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet | options)
    trainer.fit(tuner, loader, held_out, ckpt_path=resume)
    return trainer


def test_lightning_scales_for_accumulation_once():
    rows, model = [ids[:16] for ids in ROWS], start()
    guard = memguard.LightningGuard(
        model, loader_of(rows, 2), tokenizer=TOKENIZER, regulariser=REGULARISER
    )
    tuner = Tuner(model, guard, lambda weights: torch.optim.SGD(weights, 0.1), nudge)
    fit(tuner, loader_of(rows, 2), max_steps=1, accumulate_grad_batches=4)
    assert distance(weights_of(model), by_hand(rows)) < 2e-6


@pytest.mark.slow
def test_lightning_stops_despite_min_epochs_and_after_a_resume(tmp_path):
    def tuner():
        model = make_model()
        guard = memguard.LightningGuard(model, loader_of(ROWS), **WATCHING)
        return Tuner(model, guard, lambda weights: torch.optim.AdamW(weights, 4e-3))

    fit(tuner(), loader_of(ROWS), max_epochs=5).save_checkpoint(tmp_path / "a.ckpt")
    resumed = tuner()
    trainer = fit(resumed, loader_of(ROWS), tmp_path / "a.ckpt", min_epochs=190, max_epochs=200)
    outcome = resumed.guard.outcome
    assert 5 <= outcome.step < outcome.stopped_at == trainer.global_step < 190
    assert same_weights(weights_of(resumed.model), resumed.seen[outcome.step])


def unchecked_tuner():
    model, settings = make_model(), memguard.MonitorSettings(every=1000)
    guard = memguard.LightningGuard(model, loader_of(ROWS), regulariser=False, monitor=settings)
    return Tuner(model, guard, lambda weights: torch.optim.AdamW(weights, 4e-3))


@pytest.mark.parametrize("validates", [True, *slow(False)])
def test_lightnings_checkpoints_hold_only_weights_that_passed(tmp_path, validates):
    tuner, rule = unchecked_tuner(), {"monitor": "loss"} if validates else {}
    saver = ModelCheckpoint(tmp_path, every_n_epochs=10, save_last=True, **rule)
    held_out = loader_of(ROWS) if validates else None
    options = {"max_epochs": 200, "check_val_every_n_epoch": 10 if validates else 1}
    fit(tuner, loader_of(ROWS), savers=[saver], held_out=held_out, **options)

    outcome = tuner.guard.outcome
    assert 0 < outcome.step == outcome.stopped_at - 10
    paths = list(tmp_path.glob("*.ckpt"))
    assert paths
    for path in paths:
        stored = torch.load(path, weights_only=False)
        passed = tuner.seen[outcome.step].items()
        assert all(torch.equal(stored["state_dict"][f"model.{name}"], w) for name, w in passed)
        assert stored["global_step"] == outcome.step or not stored["optimizer_states"][0]["state"]
    if validates:
        loss = tuner.model.eval()(**collate(ROWS)).loss.item()
        assert saver.best_model_score == pytest.approx(loss)


@pytest.mark.slow
def test_lightning_saves_nothing_when_no_check_passed(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_epochs=60, save_last=True)
    trainer = fit(unchecked_tuner(), loader_of(ROWS), savers=[saver], max_epochs=200)
    with pytest.raises(memguard.VerdictError, match="No check passed"):
        trainer.save_checkpoint(tmp_path / "final.ckpt")
    assert (trainer.global_step, list(tmp_path.iterdir())) == (60, [])


def test_lightning_with_a_model_left_in_eval_mode_is_refused():
    model = start().eval()
    tuner = Tuner(
        model, memguard.LightningGuard(model, loader_of(ROWS), tokenizer=TOKENIZER), torch.optim.SGD
    )
    with pytest.raises(memguard.InputError, match=r"model\.train"):
        fit(tuner, loader_of(ROWS), max_steps=1)
