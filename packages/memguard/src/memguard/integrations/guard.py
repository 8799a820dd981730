"""The defences and the monitor in a loop of your own."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from memguard._common.errors import InputError
from memguard.data.loaders import CollatedRows, private_randomness
from memguard.data.options import Entries
from memguard.data.public import Public
from memguard.defences.base import BaseSource
from memguard.defences.batches import count_targets
from memguard.defences.choice import Choice
from memguard.defences.defence import Defence
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.distributed import Ranks
from memguard.monitor.monitor import Monitor
from memguard.monitor.rules import Outcome
from memguard.monitor.schedule import MonitorSettings, RunSize
from memguard.precision import autocast_of_loop, autocasting


class Guard:
    """Three lines in a plain or accelerate loop.

        guard = Guard(model, loader, monitor=True, steps=total_steps)
        for batch in loader:
            loss = guard.loss(model, batch)
            ...
            if guard.step(): break

    Make it while the model has its starting weights, before any checkpoint is loaded. If the
    loop has its own `torch.autocast`, make it under that too.

    Args:
        loader: The training DataLoader, whose batches hold input_ids and labels.
        steps: The run's optimiser steps. The monitor needs it, to check the last one.
        held_out: A DataLoader of held-out records, for the monitor.
        tokenizer: Tells Goldfish of special tokens beyond those in the model's config.
        public: What the model is meant to learn, as in `DataOptions`. It needs `tokenizer`.
        base: As in `protect`.
    """

    def __init__(
        self,
        model: Any,
        loader: Any,
        *,
        regulariser: Regulariser | bool = True,
        goldfish: Goldfish | bool = False,
        monitor: MonitorSettings | bool = False,
        steps: int | None = None,
        held_out: Any = None,
        tokenizer: Any = None,
        public: Entries = (),
        base: BaseSource = "auto",
    ) -> None:
        choice = Choice.of(regulariser, goldfish)
        if not choice and not monitor:
            raise InputError("Nothing is switched on. Choose regulariser, goldfish or monitor.")
        if not isinstance(monitor, MonitorSettings | bool):
            raise InputError("monitor must be True, False or a memguard.MonitorSettings.")
        if monitor and not steps:
            raise InputError("The monitor needs steps=, the number of optimiser steps in the run.")
        rows = CollatedRows([loader])
        datasets = (getattr(one, "dataset", None) for one in (loader, held_out))
        wanted = Public.of(public, tokenizer, *datasets)
        self._model, self._autocast = model, autocast_of_loop(model, loader)
        self._defence: Defence | None = None
        if choice:
            self._defence = Defence(
                model, tokenizer, rows, choice, public=wanted, base=base, autocast=self._autocast
            )
        self._steps, self._step, self._was_used = steps, 0, False
        self.outcome: Outcome | None = None
        self.monitor: Monitor | None = None
        if monitor and steps:
            self._monitor_arguments = {
                "model": model,
                "tokenizer": tokenizer,
                "records": rows,
                "held_out": None if held_out is None else CollatedRows([held_out]),
                "public": wanted,
                "settings": None if monitor is True else monitor,
                "run": RunSize(steps=steps, batch_size=_batch_size(loader)),
            }
            with private_randomness(0), self._autocasting():
                self._start_monitor(None)

    def loss(self, model: Any, batch: Mapping[str, Any], *, tokens: float | None = None) -> Tensor:
        """In place of `model(**batch).loss`. In eval mode, under no_grad, it is just that.

        By default it is a mean over this batch, like the model's own. Pass `tokens` from
        `mean_tokens` to weigh all tokens of an accumulated or distributed step alike.
        """
        defence = self._defence
        if not model.training and not torch.is_grad_enabled():
            plain: Tensor = model(**batch).loss
            return plain
        if defence and not model.training:
            raise InputError(
                "The model is in eval mode, as from_pretrained leaves it, and there the "
                "defence does nothing. Call model.train(), or evaluate under torch.no_grad()."
            )
        self._was_used = True
        self._autocast = autocast_of_loop(model) or self._autocast
        batch = self._masked(batch)
        output, penalty = (
            defence.run(batch, lambda inputs: model(**inputs))
            if defence
            else (model(**batch), None)
        )
        own = count_targets(batch)
        loss: Tensor = output.loss if penalty is None else output.loss + penalty / own.clamp(min=1)
        return loss if tokens is None else loss * own / tokens

    def mean_tokens(self, batches: Iterable[Mapping[str, Any]]) -> float:
        """The targets of a batch, on average over one step's batches and over all ranks."""
        counts = [int(count_targets(self._masked(batch))) for batch in batches]
        everyones = [count for rank in Ranks.current().each(lambda: counts) for count in rank]
        return sum(everyones) / len(everyones)

    def step(self) -> bool:
        """Call after each optimiser step. True once the monitor has ended the run.

        By then `outcome` is set, and the last weights that passed are loaded.
        """
        if self._defence and not self._was_used:
            raise InputError(
                "A step was taken without guard.loss, so the defence did nothing. Compute the "
                "loss with guard.loss(model, batch), after model.train()."
            )
        self._was_used = False
        monitor = self.monitor
        if monitor is None:
            return False
        self._step += 1
        self.outcome = None
        if not monitor.should_stop and (monitor.due(self._step) or self._step == self._steps):
            with self._autocasting():
                monitor.check(self._step)
        if monitor.should_stop or self._step == self._steps:
            self.finish()
        return monitor.should_stop

    def may_save(self) -> bool:
        """Ask before saving a checkpoint, on every rank. It checks the weights if they need it.

        If they fail, the run has ended as in `step`, and the answer is about the weights that
        were loaded in their place.
        """
        monitor = self.monitor
        if monitor is None or not monitor.settings.stop:
            return True
        if self._step and not (monitor.should_stop or monitor.is_checked()):
            self.outcome = None
            with self._autocasting():
                monitor.check(self._step)
        outcome = (self.outcome or self.finish()) if monitor.should_stop else None
        return outcome is None or outcome.passed

    def finish(self) -> Outcome | None:
        """Checks the weights that the loop left. Needed only if it does not end at `steps`."""
        if self.monitor is not None:
            with self._autocasting():
                self.outcome = self.monitor.finish(self._step)
        return self.outcome

    def take_metrics(self) -> dict[str, float]:
        """The penalty and the shares touched since the last call, to log. Every rank must call."""
        return self._defence.take_metrics() if self._defence else {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "defence": self._defence and self._defence.state(),
            "monitor": self.monitor and self.monitor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call once the checkpoint's weights are loaded: they become the ones to go back to."""
        if self._defence:
            self._defence.check_resume(state["defence"])
        elif state["defence"]:
            raise InputError("Cannot resume: the run had a defence. Switch it on again.")
        self._step = state["step"]
        if self.monitor is not None and state["monitor"]:
            with private_randomness(0), self._autocasting():
                monitor = self._start_monitor(state["monitor"])
                if self._step and not monitor.should_stop:
                    monitor.check(self._step)

    def _start_monitor(self, state: dict[str, Any] | None) -> Monitor:
        self.monitor = Monitor(**self._monitor_arguments, state=state)
        self.monitor.on_demand = weakref.WeakMethod(self.may_save)
        return self.monitor

    def _autocasting(self) -> AbstractContextManager[object]:
        return autocasting(self._model, self._autocast)

    def _masked(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._defence.mask(batch) if self._defence else batch


def _batch_size(loader: Any) -> int:
    size = getattr(loader, "total_batch_size", None)  # accelerate's, over all ranks
    return int(size or (loader.batch_size or 1) * Ranks.current().count)
