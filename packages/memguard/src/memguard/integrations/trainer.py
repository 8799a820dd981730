"""memguard in transformers' Trainer and its subclasses, trl's among them. Every patch is here.

Saving is patched because a callback comes too late: by `on_save` the Trainer has pushed the
checkpoint and rotated the old ones, and a checkpoint on pre-emption calls no callback at all.
"""

import inspect
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from memguard._common.errors import InputError
from memguard._common.files import write_text, writing
from memguard._common.stored import FORMAT_VERSION
from memguard.data.loaders import CollatedRows, private_randomness
from memguard.data.options import Entries, checked
from memguard.data.public import Public
from memguard.data.sources import Records
from memguard.defences.base import BaseSource
from memguard.defences.batches import count_targets
from memguard.defences.choice import Choice
from memguard.defences.defence import Defence
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.distributed import Ranks
from memguard.monitor import messages
from memguard.monitor.monitor import Monitor
from memguard.monitor.rollback import check_can_restore
from memguard.monitor.rules import Check, ExcessRule, Outcome, ThesisRule
from memguard.monitor.schedule import MonitorSettings, RunSize
from memguard.precision import autocast_of_trainer
from memguard.provenance import package_versions

STATE_KEY = "memguard"
# The Trainer pushes nothing that starts with an underscore to the hub.
FOLDER = "_memguard"


def find_trainer(callback: TrainerCallback) -> Trainer:
    """Callbacks get neither the evaluation set nor the logger, but their caller has both."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
        frame = frame.f_back
    raise InputError("MemGuardCallback needs a transformers Trainer. Use memguard.Monitor instead.")


def tokenizer_of(trainer: Trainer) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def public_of(trainer: Trainer, public: Entries | Public) -> Public:
    sets = trainer.eval_dataset
    held_out = sets.values() if isinstance(sets, dict) else [sets]
    return Public.of(public, tokenizer_of(trainer), trainer.train_dataset, *held_out)


def evaluation_rows(trainer: Trainer) -> CollatedRows | None:
    sets = trainer.eval_dataset
    if sets is None:
        return None
    names = list(sets) if isinstance(sets, dict) else [None]
    return CollatedRows([trainer.get_eval_dataloader(name) for name in names])


def step_rows(args: Any, loader: Any) -> int:
    """How many of the data set's rows one optimiser step takes, over all ranks."""
    rows = args.train_batch_size * args.world_size
    # Axolotl packs as it samples, so its batch size counts packs and not rows.
    if getattr(args, "sample_packing", False) and CollatedRows([loader]).is_whole:
        rows = max(rows, len(loader.dataset) // len(loader))
    return int(rows * args.gradient_accumulation_steps)


def pushes_checkpoints(args: Any) -> bool:
    return bool(args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no")


def saved_checkpoints(output_dir: Path) -> dict[int, Path]:
    found = {
        path.name.removeprefix("checkpoint-"): path for path in output_dir.glob("checkpoint-*")
    }
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def checkpoint_state(checkpoint: Path) -> dict[str, Any]:
    """The monitor's state as this checkpoint saved it; empty if it saved none."""
    try:
        stored = json.loads((checkpoint / "trainer_state.json").read_text(encoding="utf-8"))
        return dict(stored["stateful_callbacks"][STATE_KEY])
    except (OSError, ValueError, KeyError):
        return {}


_NEVER_UPLOADED = ("_", "checkpoint-")
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx"}


class Uploads:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._earlier = self._weights()

    def push(self, args: Any, push: Callable[[], Any]) -> Any:
        """If any such weights are still there, `push` is given a copy of the folder without."""
        earlier = {name for name, _ in self._earlier & self._weights()}
        if not earlier or args.process_index:
            return push()
        messages.warn(messages.not_pushed(sorted(map(str, earlier))))
        output_dir = args.output_dir
        with tempfile.TemporaryDirectory(dir=self._folder / FOLDER) as scratch:
            copy = Path(scratch, self._folder.name)  # the repository may be named after it
            for name in set(self._files()) - earlier:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, copy / name)
            args.output_dir = str(copy)
            try:
                result = push()
            finally:
                args.output_dir = output_dir
            if isinstance(result, Future):
                wait([result])
        return result

    def _files(self) -> Iterator[Path]:
        for parent, folders, files in os.walk(self._folder):
            if Path(parent) == self._folder:
                for names in (folders, files):
                    names[:] = [name for name in names if not name.startswith(_NEVER_UPLOADED)]
            paths = (Path(parent, name) for name in files)
            yield from (path.relative_to(self._folder) for path in paths if path.is_file())

    def _weights(self) -> set[tuple[Path, int]]:
        names = (name for name in self._files() if name.suffix in _WEIGHTS)
        return {(name, (self._folder / name).stat().st_mtime_ns) for name in names}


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
        self._trainer = trainer = find_trainer(self)
        check_can_restore(trainer.model_wrapped)
        self.outcome = None
        saved = _callback_states(state).get(STATE_KEY) if state.global_step else None
        loader = kwargs["train_dataloader"]
        tokenizer = tokenizer_of(trainer)
        with private_randomness(self.settings.seed):
            records, held_out = self._records, self._held_out
            self._monitor = Monitor(
                trainer.model,
                tokenizer,
                CollatedRows([loader]) if records is None else records,
                held_out=evaluation_rows(trainer) if held_out is None else held_out,
                public=public_of(trainer, self.public),
                settings=self.settings,
                run=RunSize(steps=state.max_steps, batch_size=step_rows(args, loader)),
                folder=self._output_dir / FOLDER,
                state=saved,
                already_tuned=saved is None and state.global_step > 0,
            )
        if self.settings.stop:
            if self._gate is None or self._gate.trainer is not trainer:
                self._gate = TrainerGate(trainer, self, self._check)
            self._gate.begin(self._monitor)
            if pushes_checkpoints(args):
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
        for step, path in saved_checkpoints(self._output_dir).items():
            # Its own record comes first: an earlier run may have left it, at the same step.
            state = checkpoint_state(path)
            own = {check["step"]: not check["failures"] for check in state.get("history", ())}
            is_reloaded = step == loaded_step and state.get("key") == key
            verdict = own.get(step, passed.get(step) if is_reloaded else None)
            verdicts[str(path)] = _VERDICTS[verdict]
        return verdicts


def _callback_states(state: Any) -> dict[str, Any]:
    states: dict[str, Any] = state.stateful_callbacks
    return states


AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_STATE_KEY = "memguard_defence"


def protect(
    trainer: AnyTrainer,
    *,
    regulariser: Regulariser | bool = True,
    goldfish: Goldfish | bool = False,
    monitor: MemGuardCallback | bool = False,
    public: Entries | Public = (),
    base: BaseSource = "auto",
) -> AnyTrainer:
    """Add the regulariser, Goldfish loss or the monitor to a trainer, and return it.

    Call it before `train()`, while the model has its starting weights. That holds for a resume
    too: build the trainer from the starting model, and let `train()` load the checkpoint.

    Args:
        public: What the model is meant to learn, as in `DataOptions`. The defences leave it
            alone, and so does a monitor that has no list of its own.
        base: Where the regulariser gets the starting model's probabilities: a "cache" filled now,
            the switched-off "adapter", or a frozen "copy". "auto" takes the cheapest that is right.
    """
    choice = Choice.of(regulariser, goldfish)
    if not choice and not monitor:
        raise InputError("Nothing is switched on. Choose regulariser, goldfish or monitor.")
    if not isinstance(monitor, MemGuardCallback | bool):
        raise InputError("monitor must be True, False or a memguard.MemGuardCallback.")
    if not isinstance(trainer, Trainer):
        raise InputError("protect takes a transformers Trainer. For other loops, use Guard.")
    public = public_of(trainer, public)
    if choice:
        _check(trainer, choice)
        args, loader = trainer.args, trainer.get_train_dataloader()
        rows = CollatedRows([loader])
        epochs = args.num_train_epochs
        if args.max_steps > 0 and rows.is_whole:
            epochs = args.max_steps * args.gradient_accumulation_steps / len(loader)
        tokenizer = tokenizer_of(trainer)
        defence = Defence(
            trainer.model,
            tokenizer,
            rows,
            choice,
            public=public,
            base=base,
            reused=epochs >= 1,
            autocast=autocast_of_trainer(trainer),
        )
        trainer.add_callback(_Hooks(trainer, defence))
    if monitor:
        callback = MemGuardCallback() if monitor is True else monitor
        callback.public = callback.public or public
        trainer.add_callback(callback)
    return trainer


def _check(trainer: Any, choice: Choice) -> None:
    choice.check_sharding("FSDP" if trainer.is_fsdp_enabled else None)  # it starts with train()
    args, callbacks = trainer.args, trainer.callback_handler.callbacks
    problems = {
        "it is protected already: make one call with every defence": any(
            isinstance(callback, _Hooks) for callback in callbacks
        ),
        "it has trained already: protect a new trainer": trainer.state.global_step > 0,
        "model_init would replace the model: pass model=": trainer.model_init is not None,
        "DataParallel is not supported: start it with accelerate launch": args.n_gpu > 1,
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        raise InputError(f"This trainer cannot be protected: {'; '.join(found)}.")


class _Hooks(TrainerCallback):
    """Wraps three of the trainer's methods. Evaluation passes through them untouched."""

    def __init__(self, trainer: Any, defence: Defence) -> None:
        self._trainer, self.defence = trainer, defence
        self._was_used = False
        self._compute_loss, trainer.compute_loss = trainer.compute_loss, self.compute_loss
        self._samples, trainer.get_batch_samples = trainer.get_batch_samples, self.get_batch_samples
        self._log, trainer.log = trainer.log, self.log

    def get_batch_samples(self, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        # Masked here, so that the trainer counts only the targets that stay.
        return self._samples(map(self.defence.mask, batches), *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        def stock(batch: Any) -> Any:
            return self._compute_loss(
                model, batch, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )

        if not model.training:
            return stock(inputs)
        self._was_used = True
        result, penalty = self.defence.run(inputs, stock)
        if penalty is None:
            return result
        if num_items_in_batch is None:
            penalty = penalty / count_targets(inputs).clamp(min=1)
        else:
            penalty = penalty / num_items_in_batch * self._replicas()
        return (result[0] + penalty, *result[1:]) if return_outputs else result + penalty

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self.defence.take_metrics())
        self._log(logs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step:
            self.defence.check_resume(state.stateful_callbacks.get(_STATE_KEY))
        state.stateful_callbacks[_STATE_KEY] = self.defence.state()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._was_used:
            raise InputError(
                "This trainer's training_step never calls compute_loss, so the defence would do "
                "nothing. Use memguard.Guard inside it."
            )

    def _replicas(self) -> int:
        """The count is of all ranks' tokens, and DDP then averages over the ranks once more."""
        trainer = self._trainer
        if not trainer.args.average_tokens_across_devices:
            return 1
        return int(trainer.accelerator.num_processes // trainer.get_tp_size())
