"""What a user of Trainer or SFTTrainer calls: `protect`, and the monitor's callback."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer, TrainerCallback

from memguard._common.errors import InputError
from memguard._common.files import write_text
from memguard._common.stored import FORMAT_VERSION
from memguard.data.loaders import CollatedRows, isolated_rng
from memguard.data.options import Entries, public_entries
from memguard.data.public import Public
from memguard.data.sources import Records
from memguard.defences.defence import Defences
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import BaseSource, Regulariser
from memguard.distributed import Ranks, warn
from memguard.integrations.trainer import FOLDER, SaveGate, add_defences, find_trainer, tokenizer_of
from memguard.monitor.monitor import Monitor
from memguard.monitor.rollback import check_can_restore
from memguard.monitor.rules import Check, ExcessRule, Outcome, ThesisRule
from memguard.monitor.schedule import MonitorSettings, RunSize
from memguard.provenance import package_versions
from memguard.surrogates import Surrogates

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_STATE_KEY = "memguard"
_VERDICTS = {True: "passed", False: "failed", None: "never checked"}


def protect(
    trainer: AnyTrainer,
    *,
    regulariser: Regulariser | bool = True,
    goldfish: Goldfish | bool = False,
    surrogates: Surrogates | bool | None = None,
    monitor: "MemGuardCallback | bool" = False,
    public: Entries | Public = (),
    base: BaseSource = "auto",
) -> AnyTrainer:
    """Add surrogates, the regulariser, Goldfish loss or the monitor to a trainer, and return it.

    Call it before `train()`, while the model has its starting weights. That holds for a resume
    too: build the trainer from the starting model, and let `train()` load the checkpoint.

    Args:
        trainer: A `transformers.Trainer`, or a subclass such as trl's `SFTTrainer`.
        regulariser: The n-gram regulariser's settings, or True for the defaults.
        goldfish: Goldfish loss's settings, or True for the defaults.
        surrogates: Settings for replacing secrets by made-up ones, True for the defaults, or False.
            They are on if another defence is. `trainer.train_dataset` keeps the originals.
        monitor: A callback of your own, so that you can read its outcome, or True for the default.
        public: What the model is meant to learn, as in `DataOptions`. The defences leave it
            alone, and so does a monitor that has no list of its own.
        base: Where the regulariser gets the starting model's probabilities: a "cache" filled now,
            the switched-off "adapter", or a frozen "copy". "auto" takes the cheapest that is right.

    Raises:
        InputError: If nothing is switched on, or a defence cannot work on this trainer or its data.
    """
    defences = Defences.of(regulariser, goldfish, surrogates)
    if not defences and not monitor:
        raise InputError("Nothing is switched on. Choose a defence, or the monitor.")
    if not isinstance(monitor, MemGuardCallback | bool):
        raise InputError("monitor must be True, False or a memguard.MemGuardCallback.")
    if not isinstance(trainer, Trainer):
        raise InputError("protect takes a transformers Trainer. For other loops, use Guard.")
    tokenizer = defences.tokenizer_for(trainer.model, tokenizer_of(trainer))
    public = _public(trainer, tokenizer, public)
    if defences:
        add_defences(trainer, defences, public, base)
    if monitor:
        callback = MemGuardCallback() if monitor is True else monitor
        callback.public = callback.public or public
        trainer.add_callback(callback)
    return trainer


class MemGuardCallback(TrainerCallback):
    """Stops a run that starts to memorise, and leaves the last weights that passed loaded.

        trainer = Trainer(..., callbacks=[MemGuardCallback()])

    Weights are checked before each checkpoint, nothing is pushed until the run ends, and saving
    weights that did not pass raises `VerdictError`.

    Args:
        every: Steps between checks. By default, as few as a tenth of the run's cost allows.
        sample: How many training records to watch, as in `MonitorSettings`.
        rule: When a check fails. By default, `ExcessRule()`.
        stop: False only watches and warns, and blocks no save or push.
        seed: Draws the sample and its prompts.
        records: The records to watch. By default, the trainer's training set.
        held_out: Records that are not trained on. By default, the trainer's evaluation set.
        public: What the model is meant to learn, as in `DataOptions`. It is not watched.

    Attributes:
        outcome: Once training has ended, an `Outcome` that says which weights are loaded.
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
        self.public = public if isinstance(public, Public) else public_entries(public)
        self.settings = MonitorSettings(
            every=every, sample=sample, rule=rule or ExcessRule(), stop=stop, seed=seed
        )
        self.outcome: Outcome | None = None
        self._records, self._held_out = records, held_out
        self._monitor: Monitor
        self._trainer: Any
        self._gate: SaveGate | None = None

    @property
    def history(self) -> list[Check]:
        """Every check so far."""
        return self._monitor.history if hasattr(self, "_monitor") else []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The Trainer's hook: starts the monitor, or resumes it from the checkpoint."""
        self._trainer = trainer = find_trainer(self)
        check_can_restore(trainer.model_wrapped)
        self.outcome, loader = None, kwargs["train_dataloader"]
        saved = state.stateful_callbacks.get(_STATE_KEY) if state.global_step else None
        with isolated_rng(self.settings.seed):
            self._monitor = Monitor(
                trainer.model,
                tokenizer_of(trainer),
                CollatedRows([loader]) if self._records is None else self._records,
                held_out=_evaluation_rows(trainer) if self._held_out is None else self._held_out,
                public=_public(trainer, tokenizer_of(trainer), self.public),
                settings=self.settings,
                run=RunSize(steps=state.max_steps, batch_size=_rows_per_step(args, loader)),
                folder=Path(args.output_dir, FOLDER),
                state=saved,
                already_tuned=saved is None and state.global_step > 0,
            )
        if self.settings.stop:
            if self._gate is None or self._gate.trainer is not trainer:
                self._gate = SaveGate(trainer, self, self._check)
            self._gate.begin(self._monitor)
            if state.global_step and not self._monitor.should_stop:
                self._check()  # the checkpoint's own weights become the ones to go back to
        self._save_state()
        control.should_training_stop |= self._monitor.should_stop

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The Trainer's hook: checks when that is due, and at the last step."""
        monitor, step = self._monitor, state.global_step
        if not monitor.should_stop and (monitor.due(step) or step >= state.max_steps):
            self._check()
        control.should_training_stop |= monitor.should_stop

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The Trainer's hook: rolls back if the weights fail, and sets `outcome`."""
        step = state.global_step
        if args.load_best_model_at_end and state.best_model_checkpoint:
            step = int(state.best_model_checkpoint.rpartition("-")[2])
        outcome = self._monitor.finish(step)
        verdicts = Ranks.current().on_main(lambda: self._checkpoint_verdicts(step))
        self.outcome = replace(outcome, checkpoints=verdicts)
        for verdict, words in (("failed", "failed"), ("never checked", "were never checked")):
            if paths := [path for path, its in verdicts.items() if its == verdict]:
                warn(f"Saved checkpoints that {words}: {', '.join(paths)}.")
        self._save_state()
        # save_state() would put it beside the model, from where it is pushed.
        del state.stateful_callbacks[_STATE_KEY]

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
        self._save_state()
        control.should_training_stop |= self._monitor.should_stop

    def _save_state(self) -> None:
        # Under a key of its own, the state is in every checkpoint and comes back on any resume,
        # and the Trainer never replaces this object with a rebuilt one.
        self._trainer.state.stateful_callbacks[_STATE_KEY] = stored = self._monitor.state_dict()
        summary = {
            "format_version": FORMAT_VERSION,
            "outcome": self.outcome and asdict(self.outcome),
            **{name: stored[name] for name in ("settings", "schedule", "history")},
            "versions": package_versions(),
        }
        path = Path(self._trainer.args.output_dir, FOLDER, "monitor.json")
        Ranks.current().on_main(lambda: write_text(path, json.dumps(summary, indent=1)))

    def _checkpoint_verdicts(self, loaded_step: int) -> dict[str, str]:
        passed = {check.step: check.passed for check in self.history}
        key = self._monitor.state_dict()["key"]
        verdicts = {}
        for step, path in saved_checkpoints(Path(self._trainer.args.output_dir)).items():
            # Its own record comes first: an earlier run may have left it, at the same step.
            state = checkpoint_state(path)
            own = {check["step"]: not check["failures"] for check in state.get("history", ())}
            is_reloaded = step == loaded_step and state.get("key") == key
            verdict = own.get(step, passed.get(step) if is_reloaded else None)
            verdicts[str(path)] = _VERDICTS[verdict]
        return verdicts


def saved_checkpoints(output_dir: Path) -> dict[int, Path]:
    found = {
        path.name.removeprefix("checkpoint-"): path for path in output_dir.glob("checkpoint-*")
    }
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def checkpoint_state(checkpoint: Path) -> dict[str, Any]:
    """The monitor's state as this checkpoint saved it; empty if it saved none."""
    try:
        stored = json.loads((checkpoint / "trainer_state.json").read_text(encoding="utf-8"))
        return dict(stored["stateful_callbacks"][_STATE_KEY])
    except (OSError, ValueError, KeyError):
        return {}


def _public(trainer: Trainer, tokenizer: Any, public: Entries | Public) -> Public:
    sets = trainer.eval_dataset
    held_out = sets.values() if isinstance(sets, dict) else [sets]
    return Public.of(public, tokenizer, trainer.train_dataset, *held_out)


def _evaluation_rows(trainer: Trainer) -> CollatedRows | None:
    if (sets := trainer.eval_dataset) is None:
        return None
    names = list(sets) if isinstance(sets, dict) else [None]
    return CollatedRows([trainer.get_eval_dataloader(name) for name in names])


def _rows_per_step(args: Any, loader: Any) -> int:
    """How many of the data set's rows one optimiser step takes, over all ranks."""
    rows = args.train_batch_size * args.world_size
    # Axolotl packs as it samples, so its batch size counts packs and not rows.
    if getattr(args, "sample_packing", False) and CollatedRows([loader]).is_whole:
        rows = max(rows, len(loader.dataset) // len(loader))
    return int(rows * args.gradient_accumulation_steps)
