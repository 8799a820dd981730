"""Every patch of transformers' Trainer and its subclasses, trl's among them."""

import inspect
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from memguard._common.errors import InputError
from memguard.data.loaders import CollatedRows
from memguard.data.public import Public
from memguard.defences.batches import Batch, count_targets
from memguard.defences.defence import Defences, DefendedLoss
from memguard.defences.regulariser import BaseSource
from memguard.distributed import Ranks, warn
from memguard.hf_compat import AUTOCAST_DTYPES
from memguard.monitor.monitor import Monitor, listed

# The Trainer pushes nothing that starts with an underscore to the hub.
FOLDER = "_memguard"
_NEVER_UPLOADED = ("_", "checkpoint-")
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx"}
_PUSH_POSTPONED = (
    "Nothing is pushed to the hub until the run ends, and then only the final weights, if they "
    "passed."
)
_DEFENCE_STATE = "memguard_defence"
_Method = Callable[..., Any]


def add_defences(
    trainer: Any,
    defences: Defences,
    public: Public,
    base: BaseSource,
    marks: Sequence[Sequence[str]] | None = None,
    people: Sequence[str] = (),
) -> dict[str, int]:
    """Returns how many secrets get a surrogate, by kind. The rest is as in `DefendedLoss`."""
    defences.check_sharding("FSDP" if trainer.is_fsdp_enabled else None)  # it starts with train()
    args, accelerator = trainer.args, trainer.accelerator
    problems = {
        "it is protected already: make one call with every defence": any(
            isinstance(callback, _DefenceHooks) for callback in trainer.callback_handler.callbacks
        ),
        "it has trained already: protect a new trainer": trainer.state.global_step > 0,
        "model_init would replace the model: pass model=": trainer.model_init is not None,
        "DataParallel is not supported: start it with accelerate launch": args.n_gpu > 1,
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        raise InputError(f"This trainer cannot be protected: {'; '.join(found)}.")
    loader = trainer.get_train_dataloader()
    rows, epochs = CollatedRows([loader]), args.num_train_epochs
    if args.max_steps > 0 and rows.is_whole:
        epochs = args.max_steps * args.gradient_accumulation_steps / len(loader)
    # accelerate puts this on the model only once train() has begun, and never on a copy.
    autocast = AUTOCAST_DTYPES.get(accelerator.mixed_precision) if accelerator.native_amp else None
    loss = DefendedLoss(
        trainer.model,
        defences.tokenizer_for(trainer.model, tokenizer_of(trainer)),
        rows,
        defences,
        public=public,
        base=base,
        reused=epochs >= 1,
        autocast=autocast,
        marks=marks,
        people=people,
    )
    if loss.surrogates and loss.surrogates.counts and _scatters_records(args, rows):
        raise InputError(
            "This packing cuts records and puts the pieces apart, so a secret at a cut would not "
            'be found. Use packing_strategy="bfd", or "wrapped" without shuffle_dataset; or run '
            "`memguard scrub` on the data, and pass surrogates=False."
        )
    trainer.add_callback(_DefenceHooks(trainer, loss))
    return dict(loss.surrogates.counts) if loss.surrogates else {}


def _scatters_records(args: Any, rows: CollatedRows) -> bool:
    """Of trl's packing. Only a record that fills a row is ever split by best fit."""
    strategy = getattr(args, "packing", False) and getattr(args, "packing_strategy", None)
    if strategy == "wrapped":
        return bool(getattr(args, "shuffle_dataset", False))
    is_splitting = strategy in ("bfd_split", "bfd-requeue")
    return is_splitting and any(Batch.of(row).depth.max() + 1 >= args.max_length for row in rows)


class _DefenceHooks(TrainerCallback):
    """Wraps three of the trainer's methods. Evaluation passes through them untouched."""

    def __init__(self, trainer: Any, loss: DefendedLoss) -> None:
        self._trainer, self.loss = trainer, loss
        self._was_used = False
        self._compute_loss, trainer.compute_loss = trainer.compute_loss, self.compute_loss
        self._samples, trainer.get_batch_samples = trainer.get_batch_samples, self.get_batch_samples
        self._log, trainer.log = trainer.log, self.log

    def get_batch_samples(self, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        # Here, so that the trainer counts the targets that the model will get.
        return self._samples(map(self.loss.prepare, batches), *args, **kwargs)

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
        result, penalty = self.loss.run(inputs, stock)
        if penalty is None:
            return result
        if num_items_in_batch is None:
            penalty = penalty / count_targets(inputs).clamp(min=1)
        else:
            penalty = penalty / num_items_in_batch * self._replicas()
        return (result[0] + penalty, *result[1:]) if return_outputs else result + penalty

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self.loss.take_metrics())
        self._log(logs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step:
            self.loss.resume(state.stateful_callbacks.get(_DEFENCE_STATE))
        state.stateful_callbacks[_DEFENCE_STATE] = self.loss.state()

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


class SaveGate:
    """Lets a Trainer save and push only weights that passed a check.

    A callback would come too late: by `on_save` the Trainer has pushed the checkpoint and rotated
    the old ones, and a checkpoint on pre-emption calls no callback at all. So a method named like
    the Trainer's is called in its place, and is handed the original.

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
        self._monitor, args = monitor, self.trainer.args
        self._uploads = _Uploads(Path(args.output_dir))
        self._owes_checkpoint = self._owes_push = self._is_saved = self._is_preempted = False
        monitor.on_demand = weakref.WeakMethod(self._check_or_roll_back)
        if args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no":
            warn(_PUSH_POSTPONED)

    def _maybe_log_save_evaluate(self, original: _Method, *args: Any, **kwargs: Any) -> None:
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

    def _save_checkpoint(self, original: _Method, *args: Any, **kwargs: Any) -> None:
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

    def save_model(self, original: _Method, *args: Any, **kwargs: Any) -> None:
        if not self._is_saved:
            self._monitor.lock.ask()
            with self._monitor.lock.held_open():
                original(*args, **kwargs)

    def on_train_end(self, original: _Method, *args: Any, **kwargs: Any) -> Any:
        # Other callbacks save or upload the model here, so the verdict comes first.
        self.trainer.callback_handler.callbacks.sort(key=lambda one: one is not self._callback)
        control = original(*args, **kwargs)
        if self._owes_push and self._callback.outcome.passed:
            self.trainer.push_to_hub()
        return control

    def _push_from_checkpoint(self, original: _Method, *args: Any, **kwargs: Any) -> None:
        self._owes_push |= self.trainer.args.hub_strategy != "end"

    def push_to_hub(self, original: _Method, *args: Any, **kwargs: Any) -> Any:
        # train() returns on pre-emption too, but that run is yet to be resumed.
        is_paused = self._is_preempted and not self._monitor.should_stop
        self._owes_push = self._callback.outcome is None or is_paused
        if self._owes_push:
            warn(_PUSH_POSTPONED)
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

    def _call(self, name: str, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
        # A monitor that was taken off the trainer has no say in its later runs.
        if self._callback not in self.trainer.callback_handler.callbacks:
            return original(*args, **kwargs)
        return getattr(self, name)(original, *args, **kwargs)


class _Uploads:
    """Keeps weights that were in the output folder before this run from being pushed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._earlier = self._weights()

    def push(self, args: Any, push: Callable[[], Any]) -> Any:
        """If any such weights are still there, `push` is given a copy of the folder without."""
        earlier = {name for name, _ in self._earlier & self._weights()}
        if not earlier or args.process_index:
            return push()
        names = listed(sorted(map(str, earlier)))
        warn(f"Not pushed, since they were there before this run and are unchecked: {names}.")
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


def wrap_train(trainer: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """The next `trainer.train(...)` calls `wrapper` instead, which is handed that call to make."""
    train = trainer.train

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        trainer.train = train
        return wrapper(partial(train, *args, **kwargs))

    trainer.train = wrapped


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


def free_memory(trainer: Any) -> None:
    """Drop a finished trainer's weights and optimiser state."""
    trainer.model.to("meta")
    trainer.optimizer = trainer.lr_scheduler = None
    trainer.callback_handler.optimizer = trainer.callback_handler.lr_scheduler = None
    trainer.accelerator.free_memory()
