"""The monitor as a callback for transformers' Trainer and its subclasses."""

import json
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
from memguard.monitor.trainer_access import FOLDER, STATE_KEY
from memguard.monitor.trainer_gate import TrainerGate
from memguard.provenance import package_versions
from memguard.ranks import Ranks

_VERDICTS = {True: "passed", False: "failed", None: "never checked"}


class MemGuardCallback(TrainerCallback):
    """Stops a run that starts to memorise, and leaves the last weights that passed loaded.

        trainer = Trainer(..., callbacks=[MemGuardCallback()])

    `records` and `held_out` default to the trainer's training and evaluation sets. `public` is
    as in `DataOptions`, and the other arguments are those of `MonitorSettings`. After training,
    `outcome` says which weights are loaded and `history` lists the checks.

    Weights are checked before each checkpoint, nothing is pushed until the run ends, and saving
    weights that did not pass raises `VerdictError`. With `stop=False` it only watches.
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
        self._gate: TrainerGate | None = None

    @property
    def history(self) -> list[Check]:
        return self._monitor.history if hasattr(self, "_monitor") else []

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._trainer = trainer = trainer_access.find_trainer(self)
        check_can_restore(trainer.model_wrapped)
        self.outcome = None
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
                folder=self._output_dir / FOLDER,
                state=saved,
                already_tuned=saved is None and state.global_step > 0,
            )
        if self.settings.stop:
            if self._gate is None or self._gate.trainer is not trainer:
                self._gate = TrainerGate(trainer, self, self._check)
            self._gate.begin(self._monitor)
            if trainer_access.pushes_checkpoints(args):
                messages.warn(messages.PUSH_POSTPONED)
            if state.global_step and not self._monitor.should_stop:
                self._check()  # the checkpoint's own weights become the ones to go back to
        self._remember()
        control.should_training_stop |= self._monitor.should_stop

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        monitor, step = self._monitor, state.global_step
        if not monitor.should_stop and (monitor.due(step) or step >= state.max_steps):
            self._check()
        control.should_training_stop |= monitor.should_stop

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step = state.global_step
        if args.load_best_model_at_end and state.best_model_checkpoint:
            step = int(state.best_model_checkpoint.rpartition("-")[2])
        outcome = self._monitor.finish(step)
        verdicts = Ranks.current().on_main(lambda: self._checkpoint_verdicts(step))
        self.outcome = replace(outcome, checkpoints=verdicts)
        for warning in messages.checkpoint_warnings(verdicts):
            messages.warn(warning)
        self._remember()
        # save_state() would put it beside the model, from where it is pushed.
        del _callback_states(state)[STATE_KEY]

    @property
    def _output_dir(self) -> Path:
        return Path(self._trainer.args.output_dir or ".")

    def _check(self) -> None:
        step, control = self._trainer.state.global_step, self._trainer.control
        is_new = all(check.step != step for check in self.history[-1:])
        check = self._monitor.check(step)
        if is_new or not check.passed:
            # Logging clears should_log, and SFTTrainer's own `log` empties its running averages:
            # either would change the training curves.
            should_log = control.should_log
            Trainer.log(self._trainer, check.logs())
            control.should_log = should_log
        self._remember()
        control.should_training_stop |= self._monitor.should_stop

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
        folder = self._output_dir / FOLDER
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
