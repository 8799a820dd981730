"""The defences and the monitor in Lightning."""

import math
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.data import DistributedSampler

from memguard._common.errors import InputError
from memguard.errors import VerdictError
from memguard.hf_compat import AUTOCAST_DTYPES, autocasting, lightning_callback
from memguard.integrations.guard import Guard
from memguard.monitor.rollback import not_saved
from memguard.monitor.rules import Outcome

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = lightning_callback()


class LightningGuard(Callback):
    """The defences and the monitor as a Lightning callback, which also gives the training loss.

        guard = LightningGuard(model, loader, monitor=True)
        loss = guard.loss(self.model, batch)  # in training_step
        Trainer(callbacks=[guard])

    Args:
        model: The transformers model inside the LightningModule, with its starting weights.
        loader: The training DataLoader.
        **options: Those of `Guard`, except `steps`, which comes from the trainer.
    """

    def __init__(self, model: Any, loader: Any, **options: Any) -> None:
        self._model, self._loader, self._options = model, loader, options
        self._guard: Guard | None = None
        self._saved: dict[str, Any] | None = None
        self._last_step = 0
        self._gated: Any = None

    @property
    def guard(self) -> Guard:
        """The `Guard` that does the work. It is made when `fit()` starts."""
        if self._guard is None:
            raise InputError("Add the LightningGuard to the Trainer's callbacks, then call fit().")
        return self._guard

    @property
    def outcome(self) -> Outcome | None:
        """Which weights are loaded, once a monitored run has ended."""
        return self.guard.outcome

    def loss(self, model: Any, batch: Mapping[str, Any]) -> Tensor:
        """Return the loss as a mean over the batch. Lightning itself scales it for accumulation.

        Args:
            model: The transformers model.
            batch: What you would pass as `model(**batch)`.
        """
        return self.guard.loss(model, batch)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning's last hook before a resume loads tuned weights: makes the guard."""
        if stage == "fit" and self._guard is None:
            self._model.to(trainer.strategy.root_device)
            steps = self._steps(trainer) if self._options.get("monitor") else None
            with autocasting(self._model, AUTOCAST_DTYPES.get(trainer.precision)):
                self._guard = Guard(self._model, self._loader, steps=steps, **self._options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Lightning's hook: resumes the guard, and makes every save ask it first."""
        self._last_step = trainer.global_step
        if self._saved is not None:
            self.guard.load_state_dict(self._saved)
        if self.guard.monitor and self._gated is not trainer:
            self._gate(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Lightning's hook: checks now, so that a checkpoint's score is of the weights in it."""
        if self._gated is trainer and trainer.state.fn == "fit" and trainer.checkpoint_callbacks:
            self._may_save(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        """Lightning's hook: steps the guard, and logs its figures."""
        if trainer.global_step == self._last_step:  # still accumulating
            return
        self._last_step = step = trainer.global_step
        self.guard.step()
        every = trainer.log_every_n_steps
        metrics = self.guard.take_metrics() if every and step % every == 0 else {}
        if (monitor := self.guard.monitor) and monitor.history and monitor.history[-1].step == step:
            metrics |= monitor.history[-1].logs()
        for logger in trainer.loggers if metrics else ():
            logger.log_metrics(metrics, step=step)
        self._stop_if_told(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning's hook: sets `outcome`."""
        if self.guard.outcome is None:
            self.guard.finish()

    def state_dict(self) -> dict[str, Any]:
        """Lightning's hook: returns the guard's state for a checkpoint."""
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning's hook: keeps the state until the checkpoint's weights are loaded."""
        self._saved = state_dict

    def _gate(self, trainer: Any) -> None:
        """No hook can cancel a checkpoint, so the methods that save one ask first."""

        def or_skip(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._may_save(trainer):
                save(*args, **kwargs)

        def or_raise(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if not self._may_save(trainer) and self.outcome:
                raise VerdictError(not_saved(self.outcome.message))
            save(*args, **kwargs)

        self._gated = trainer
        trainer.save_checkpoint = partial(or_raise, trainer.save_checkpoint)
        for callback in trainer.checkpoint_callbacks:
            for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
                if hasattr(callback, name):
                    setattr(callback, name, partial(or_skip, getattr(callback, name)))

    def _may_save(self, trainer: Any) -> bool:
        may_save = self.guard.may_save()
        self._stop_if_told(trainer)
        return may_save

    def _stop_if_told(self, trainer: Any) -> None:
        if self.guard.monitor and self.guard.monitor.should_stop:
            # Lightning ignores a stop until both minimums are met.
            trainer.fit_loop.min_epochs = 0
            trainer.fit_loop.epoch_loop.min_steps = None
            trainer.should_stop = True
            for optimizer in trainer.optimizers:
                optimizer.state.clear()  # it holds the gradients that led to failing

    def _steps(self, trainer: Any) -> int:
        limits = [trainer.max_steps]
        if trainer.max_epochs and isinstance(self._loader.dataset, Sized):
            is_shared_out = isinstance(self._loader.sampler, DistributedSampler)
            batches = len(self._loader) / (1 if is_shared_out else trainer.world_size)
            limits.append(trainer.max_epochs * math.ceil(batches / trainer.accumulate_grad_batches))
        if not (limits := [limit for limit in limits if limit > 0]):
            raise InputError("The monitor needs the run's length. Set max_steps or max_epochs.")
        return int(min(limits))
