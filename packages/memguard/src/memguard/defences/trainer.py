"""The defences in transformers' Trainer and its subclasses, trl's SFTTrainer among them."""

from collections.abc import Iterator
from typing import Any, TypeVar

from transformers import Trainer, TrainerCallback

from memguard._common.errors import InputError
from memguard.data.loaders import CollatedRows
from memguard.data.public import Public
from memguard.data.public_list import Entries
from memguard.defences.base import BaseSource
from memguard.defences.batches import count_targets
from memguard.defences.choice import Choice
from memguard.defences.defence import Defence
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.monitor.callback import MemGuardCallback
from memguard.monitor.trainer_access import public_of, tokenizer_of
from memguard.precision import autocast_of_trainer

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
