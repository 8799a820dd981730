"""The defences and the monitor in a loop of your own."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.state import AcceleratorState
from torch import Tensor

from memguard._common.errors import InputError
from memguard.data.loaders import CollatedRows, isolated_rng
from memguard.data.options import Entries
from memguard.data.public import Public
from memguard.defences.batches import count_targets
from memguard.defences.defence import Defences, DefendedLoss
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import BaseSource, Regulariser
from memguard.distributed import Ranks
from memguard.hf_compat import AUTOCAST_DTYPES, autocast_now, autocasting, device_type
from memguard.monitor.monitor import Monitor
from memguard.monitor.rules import Outcome
from memguard.monitor.schedule import MonitorSettings, RunSize
from memguard.surrogates import Surrogates


class Guard:
    """The defences and the monitor in a plain PyTorch or accelerate loop.

        guard = Guard(model, loader, monitor=True, steps=total_steps)
        for batch in loader:
            loss = guard.loss(model, batch)
            ...
            if guard.step(): break

    Make it while the model has its starting weights, before any checkpoint is loaded. If the
    loop has its own `torch.autocast`, make it under that too.

    Args:
        model: The causal language model to train.
        loader: The training DataLoader, whose batches hold input_ids and labels.
        regulariser: The n-gram regulariser's settings, or True for the defaults.
        goldfish: Goldfish loss's settings, or True for the defaults.
        surrogates: Settings for replacing secrets by made-up ones, True for the defaults, or False.
            They are on if another defence is.
        monitor: The monitor's settings, or True for the defaults.
        steps: The run's optimiser steps. The monitor needs it, to check the last one.
        held_out: A DataLoader of held-out records, for the monitor.
        tokenizer: The one that made the ids. Surrogates load the model's own if it is not given.
        public: What the model is meant to learn, as in `DataOptions`. It needs `tokenizer`.
        base: Where the starting model's probabilities come from, as in `protect`.

    Attributes:
        outcome: Once the monitored run has ended, an `Outcome` that says which weights are loaded.
        monitor: The `Monitor`, if it is on.
        replaced: How many secrets of the data get a surrogate, by kind.

    Raises:
        InputError: If nothing is switched on, or a part cannot work on this model or data.
    """

    def __init__(
        self,
        model: Any,
        loader: Any,
        *,
        regulariser: Regulariser | bool = True,
        goldfish: Goldfish | bool = False,
        surrogates: Surrogates | bool | None = None,
        monitor: MonitorSettings | bool = False,
        steps: int | None = None,
        held_out: Any = None,
        tokenizer: Any = None,
        public: Entries = (),
        base: BaseSource = "auto",
    ) -> None:
        defences = Defences.of(regulariser, goldfish, surrogates)
        if not defences and not monitor:
            raise InputError("Nothing is switched on. Choose a defence, or the monitor.")
        if not isinstance(monitor, MonitorSettings | bool):
            raise InputError("monitor must be True, False or a memguard.MonitorSettings.")
        if monitor and not steps:
            raise InputError("The monitor needs steps=, the number of optimiser steps in the run.")
        rows, tokenizer = CollatedRows([loader]), defences.tokenizer_for(model, tokenizer)
        datasets = (getattr(one, "dataset", None) for one in (loader, held_out))
        wanted = Public.of(public, tokenizer, *datasets)
        self._model, self._autocast = model, _autocast_of(model, loader)
        self._defence: DefendedLoss | None = None
        if defences:
            self._defence = DefendedLoss(
                model, tokenizer, rows, defences, public=wanted, base=base, autocast=self._autocast
            )
        replacing = self._defence and self._defence.surrogates
        self.replaced = dict(replacing.counts) if replacing else {}
        self._steps, self._step, self._was_used = steps, 0, False
        self.outcome: Outcome | None = None
        self.monitor: Monitor | None = None
        if monitor and steps:
            size = getattr(loader, "total_batch_size", None)  # accelerate's, over all ranks
            size = size or (loader.batch_size or 1) * Ranks.current().count
            self._make_monitor = partial(
                Monitor,
                model,
                tokenizer,
                rows,
                held_out=None if held_out is None else CollatedRows([held_out]),
                public=wanted,
                settings=None if monitor is True else monitor,
                run=RunSize(steps=steps, batch_size=int(size)),
            )
            self._start_monitor(None)

    def loss(self, model: Any, batch: Mapping[str, Any], *, tokens: float | None = None) -> Tensor:
        """Return the loss to train on. In eval mode, under no_grad, it is the model's own.

        Args:
            model: The model, with any wrapper such as DDP's.
            batch: What you would pass as `model(**batch)`.
            tokens: From `mean_tokens`, to weigh all tokens of an accumulated or distributed step
                alike. Without, the loss is a mean over this batch.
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
        self._autocast = _autocast_of(model) or self._autocast
        if defence:
            batch = defence.prepare(batch)
            output, penalty = defence.run(batch, lambda inputs: model(**inputs))
        else:
            output, penalty = model(**batch), None
        own = count_targets(batch)
        loss: Tensor = output.loss if penalty is None else output.loss + penalty / own.clamp(min=1)
        return loss if tokens is None else loss * own / tokens

    def mean_tokens(self, batches: Iterable[Mapping[str, Any]]) -> float:
        """Return the mean number of targets in a batch, over all ranks. Every rank must call.

        Args:
            batches: This rank's batches for one optimiser step.
        """
        if self._defence:
            counts = self._defence.count_targets(batches)
        else:
            counts = [int(count_targets(batch)) for batch in batches]
        everyones = [count for rank in Ranks.current().each(lambda: counts) for count in rank]
        return sum(everyones) / len(everyones)

    def step(self) -> bool:
        """Call after each optimiser step. Returns True once the monitor has ended the run.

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
            self._check(monitor)
        if monitor.should_stop or self._step == self._steps:
            self.finish()
        return monitor.should_stop

    def may_save(self) -> bool:
        """Return whether the weights may be saved, checking them if needed. Every rank must call.

        If they fail, the run has ended as in `step`, and the answer is about the weights that
        were loaded in their place.
        """
        monitor = self.monitor
        if monitor is None or not monitor.settings.stop:
            return True
        if self._step and not (monitor.should_stop or monitor.is_checked()):
            self.outcome = None
            self._check(monitor)
        outcome = (self.outcome or self.finish()) if monitor.should_stop else None
        return outcome is None or outcome.passed

    def finish(self) -> Outcome | None:
        """Check the final weights and return `outcome`, for a loop that does not end at `steps`."""
        if self.monitor is not None:
            with autocasting(self._model, self._autocast):
                self.outcome = self.monitor.finish(self._step)
        return self.outcome

    def take_metrics(self) -> dict[str, float]:
        """Return the defences' figures since the last call, to log. Every rank must call."""
        return self._defence.take_metrics() if self._defence else {}

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs, to save with the checkpoint."""
        return {
            "step": self._step,
            "defence": self._defence and self._defence.state(),
            "monitor": self.monitor and self.monitor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume. First load the checkpoint's weights, which become the ones to go back to.

        Args:
            state: What `state_dict` returned.

        Raises:
            InputError: If the starting model, the records or the settings have changed.
        """
        if self._defence:
            self._defence.resume(state["defence"])
        elif state["defence"]:
            raise InputError("Cannot resume: the run had a defence. Switch it on again.")
        self._step = state["step"]
        if self.monitor is not None and state["monitor"]:
            monitor = self._start_monitor(state["monitor"])
            if self._step and not monitor.should_stop:
                self._check(monitor)

    def _start_monitor(self, state: dict[str, Any] | None) -> Monitor:
        with isolated_rng(0), autocasting(self._model, self._autocast):
            self.monitor = self._make_monitor(state=state)
        self.monitor.on_demand = weakref.WeakMethod(self.may_save)
        return self.monitor

    def _check(self, monitor: Monitor) -> None:
        with autocasting(self._model, self._autocast):
            monitor.check(self._step)


def _autocast_of(model: Any, loader: Any = None) -> torch.dtype | None:
    """The one in force, or accelerate's if that prepared the model or the loader."""
    is_prepared = any(getattr(one, "_is_accelerate_prepared", False) for one in (model, loader))
    prepared = AUTOCAST_DTYPES.get(AcceleratorState().mixed_precision) if is_prepared else None
    return autocast_now(device_type(model)) or prepared
