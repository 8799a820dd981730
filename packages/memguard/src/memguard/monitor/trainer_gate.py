"""Every way by which weights leave a Trainer, put behind the monitor's verdict.

A callback comes too late for this: by `on_save` the Trainer has pushed the checkpoint and rotated
the old ones, and a checkpoint on pre-emption calls no callback at all.
"""

import weakref
from collections.abc import Callable
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from memguard.monitor import messages
from memguard.monitor.monitor import Monitor
from memguard.monitor.uploads import Uploads
from memguard.ranks import Ranks

Method = Callable[..., Any]


class TrainerGate:
    """A method named like the Trainer's is called in its place, and is handed the original.

    `check` has the monitor check the loaded weights, as those of the Trainer's current step.
    """

    def __init__(self, trainer: Any, callback: Any, check: Callable[[], None]) -> None:
        self.trainer, self._callback, self._check = trainer, callback, check
        self._wrap(trainer, "_maybe_log_save_evaluate", "_save_checkpoint", "save_model")
        self._wrap(trainer, "_push_from_checkpoint", "push_to_hub")
        self._wrap(trainer.callback_handler, "on_train_end")
        for other in trainer.callback_handler.callbacks:
            if manager := getattr(other, "jit_manager", None):
                self._wrap(manager, "execute_jit_checkpoint")

    def begin(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._uploads = Uploads(Path(self.trainer.args.output_dir))
        self._owes_checkpoint = self._owes_push = self._is_saved = self._is_preempted = False
        monitor.on_demand = weakref.WeakMethod(self._check_or_roll_back)

    def _maybe_log_save_evaluate(self, original: Method, *args: Any, **kwargs: Any) -> None:
        """Runs after each step and each epoch, once all callbacks have said what they want."""
        control = self.trainer.control
        control.should_save |= self._owes_checkpoint
        self._owes_checkpoint = False
        may_save = control.should_evaluate and self.trainer.args.save_strategy == "best"
        if (control.should_save or may_save or control.should_training_stop) and not self._passes():
            # With no score, this step cannot become the best model either.
            control.should_save = control.should_evaluate = False
            self._roll_back()
        original(*args, **kwargs)

    def _save_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> None:
        if self._passes():
            with self._monitor.lock.held_open():
                original(*args, **kwargs)

    def execute_jit_checkpoint(self, original: Any) -> None:
        """On SIGTERM. The original first makes the folder, and an empty one would stop a resume."""
        original.__self__.is_checkpoint_requested = False
        self._is_preempted = self.trainer.state.global_step < self.trainer.state.max_steps
        if Ranks.current().count > 1:
            # Ranks may get here at different points of a step, and must check together.
            self._owes_checkpoint = True
        elif self._passes():
            original()

    def save_model(self, original: Method, *args: Any, **kwargs: Any) -> None:
        if not self._is_saved:
            self._monitor.lock.ask()
            with self._monitor.lock.held_open():
                original(*args, **kwargs)

    def on_train_end(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # Other callbacks save or upload the model here, so the verdict comes first.
        self.trainer.callback_handler.callbacks.sort(key=lambda one: one is not self._callback)
        control = original(*args, **kwargs)
        if self._owes_push and self._callback.outcome.passed:
            self.trainer.push_to_hub()
        return control

    def _push_from_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> None:
        self._owes_push |= self.trainer.args.hub_strategy != "end"

    def push_to_hub(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # train() returns on pre-emption too, but that run is yet to be resumed.
        is_paused = self._is_preempted and not self._monitor.should_stop
        self._owes_push = self._callback.outcome is None or is_paused
        if self._owes_push:
            messages.warn(messages.PUSH_POSTPONED)
            return None
        # Saved first, to tell which of an earlier run's files have been replaced.
        self.trainer.save_model(_internal_call=True)
        self._is_saved = True
        try:
            return self._uploads.push(self.trainer.args, partial(original, *args, **kwargs))
        finally:
            self._is_saved = False

    def _passes(self) -> bool:
        """Whether the run goes on with trained weights that have passed. Every rank must ask."""
        monitor = self._monitor
        if self.trainer.state.global_step and not (monitor.should_stop or monitor.is_checked()):
            self._check()
        return self.trainer.state.global_step > 0 and not monitor.should_stop

    def _check_or_roll_back(self) -> None:
        if not self._passes():
            self._roll_back()

    def _roll_back(self) -> None:
        if self._monitor.should_stop and self._monitor.can_roll_back:
            self._monitor.roll_back()
            # It holds the gradients that led to failing, and a schedule-free one the weights too.
            getattr(self.trainer.optimizer, "state", {}).clear()

    def _wrap(self, owner: Any, *names: str) -> None:
        for name in names:
            original = getattr(owner, name)
            setattr(owner, name, update_wrapper(partial(self._call, name, original), original))

    def _call(self, name: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        # A monitor that was taken off the trainer has no say in its later runs.
        if self._callback not in self.trainer.callback_handler.callbacks:
            return original(*args, **kwargs)
        return getattr(self, name)(original, *args, **kwargs)
