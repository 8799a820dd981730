"""The monitor as a callback for transformers' Trainer and its subclasses."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from memguard._common.files import write_text, writing
from memguard._common.stored import FORMAT_VERSION
from memguard.data.loaders import CollatedRows, private_randomness
from memguard.data.public import Public
from memguard.data.public_list import Entries, checked
from memguard.data.sources import Records
from memguard.monitor import messages, trainer_access
from memguard.monitor.checks import Check, Outcome
from memguard.monitor.monitor import Monitor
from memguard.monitor.rules import ExcessRule, ThesisRule
from memguard.monitor.settings import MonitorSettings, RunSize
from memguard.monitor.snapshots import check_can_restore
from memguard.monitor.trainer_access import STATE_KEY
from memguard.provenance import package_versions
from memguard.ranks import Ranks

# The Trainer pushes nothing that starts with an underscore to the hub.
_FOLDER = "_memguard"
_VERDICTS = {True: "passed", False: "failed", None: "never checked"}

logger = logging.getLogger("memguard")


class MemGuardCallback(TrainerCallback):
    """Stops a run that starts to memorise, and leaves the last weights that passed loaded.

        trainer = Trainer(..., callbacks=[MemGuardCallback()])

    `records` and `held_out` default to the trainer's training and evaluation sets. `public` is
    as in `DataOptions`, and the other arguments are those of `MonitorSettings`. After training,
    `outcome` says which weights are loaded and `history` lists the checks.
    """

    def __init__(
        self,
        *,
        every: int | None = None,
        sample: int | None = None,
        rule: ExcessRule | ThesisRule | None = None,
        stop: bool = True,
        seed: int = 0,
        records: Records | None = None,
        held_out: Records | None = None,
        public: Entries | Public = (),
    ) -> None:
        self.public = public if isinstance(public, Public) else checked(public)
        self.settings = MonitorSettings(
            every=every, sample=sample, rule=rule or ExcessRule(), stop=stop, seed=seed
        )
        self.outcome: Outcome | None = None
        self._records, self._held_out = records, held_out
        self._monitor: Monitor
        self._trainer: Trainer

    @property
    def history(self) -> list[Check]:
        return self._monitor.history if hasattr(self, "_monitor") else []

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._trainer = trainer = trainer_access.find_trainer(self)
        check_can_restore(trainer.model_wrapped)
        self.outcome = None
        if state.is_world_process_zero and trainer_access.pushes_checkpoints(args):
            logger.warning("memguard: %s", messages.PUSHED_CHECKPOINTS)
        saved = _callback_states(state).get(STATE_KEY) if state.global_step else None
        loader = kwargs["train_dataloader"]
        tokenizer = trainer_access.tokenizer_of(trainer)
        with private_randomness(self.settings.seed):
            records, held_out = self._records, self._held_out
            self._monitor = Monitor(
                trainer.model,
                tokenizer,
                CollatedRows([loader]) if records is None else records,
                held_out=trainer_access.evaluation_rows(trainer) if held_out is None else held_out,
                public=trainer_access.public_of(trainer, self.public),
                settings=self.settings,
                run=RunSize(
                    steps=state.max_steps, batch_size=trainer_access.step_rows(args, loader)
                ),
                folder=self._output_dir / _FOLDER,
                state=saved,
                already_tuned=saved is None and state.global_step > 0,
            )
        monitor = self._monitor
        if self.settings.stop and not (monitor.can_roll_back or monitor.should_stop):
            # Resumed with no kept weights: the checkpoint's own will do, if they pass.
            self._log(monitor.check(state.global_step), control)
        self._remember()
        control.should_training_stop |= monitor.should_stop

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        monitor, step = self._monitor, state.global_step
        if not monitor.should_stop and (monitor.due(step) or step >= state.max_steps):
            monitor.pin(trainer_access.saved_checkpoints(self._output_dir))
            self._log(monitor.check(step), control)
            self._remember()
        control.should_training_stop |= monitor.should_stop

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step = state.global_step
        if args.load_best_model_at_end and state.best_model_checkpoint:
            step = int(state.best_model_checkpoint.rpartition("-")[2])
        self._monitor.pin(trainer_access.saved_checkpoints(self._output_dir))
        outcome = self._monitor.finish(step)
        verdicts = Ranks.current().on_main(lambda: self._checkpoint_verdicts(step))
        self.outcome = replace(outcome, checkpoints=verdicts)
        if state.is_world_process_zero:
            for warning in messages.checkpoint_warnings(verdicts):
                logger.warning("memguard: %s", warning)
        self._remember()

    @property
    def _output_dir(self) -> Path:
        return Path(self._trainer.args.output_dir or ".")

    def _log(self, check: Check, control: TrainerControl) -> None:
        # Logging clears should_log, and SFTTrainer's own `log` empties its running averages:
        # either would change the training curves.
        should_log = control.should_log
        Trainer.log(self._trainer, check.logs())
        control.should_log = should_log

    def _remember(self) -> None:
        # Under a key of its own, the state is in every checkpoint and comes back on any resume,
        # and the Trainer never replaces this object with a rebuilt one.
        _callback_states(self._trainer.state)[STATE_KEY] = self._monitor.state_dict()
        Ranks.current().on_main(self._write_summary)

    def _write_summary(self) -> None:
        stored = self._monitor.state_dict()
        summary = {
            "format_version": FORMAT_VERSION,
            "outcome": self.outcome and asdict(self.outcome),
            **{name: stored[name] for name in ("settings", "schedule", "history")},
            "versions": package_versions(),
        }
        folder = self._output_dir / _FOLDER
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "monitor.json", json.dumps(summary, indent=1))

    def _checkpoint_verdicts(self, loaded_step: int) -> dict[str, str]:
        passed = {check.step: check.passed for check in self.history}
        key = self._monitor.state_dict()["key"]
        verdicts = {}
        for step, path in trainer_access.saved_checkpoints(self._output_dir).items():
            # Its own record comes first: an earlier run may have left it, at the same step.
            state = trainer_access.checkpoint_state(path)
            own = {check["step"]: not check["failures"] for check in state.get("history", ())}
            is_reloaded = step == loaded_step and state.get("key") == key
            verdict = own.get(step, passed.get(step) if is_reloaded else None)
            verdicts[str(path)] = _VERDICTS[verdict]
        return verdicts


def _callback_states(state: Any) -> dict[str, Any]:
    states: dict[str, Any] = state.stateful_callbacks
    return states
