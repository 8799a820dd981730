"""A stock Trainer for a recipe."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import align_special_tokens

from memguard._common.devices import resolve_device
from memguard._common.errors import InputError, require
from memguard._common.progress import progress_bar
from memguard.attacks.language_model import evaluating
from memguard.data.tokens import IGNORED_LABEL
from memguard.defences.defence import Defences
from memguard.hf_compat import quiet
from memguard.integrations.trainer import add_defences
from memguard.model_loading import load_model
from memguard.tuning.recipe import Recipe
from memguard.tuning.splits import Split, TrainingRows


def build_trainer(
    name: str, split: Split, recipe: Recipe, folder: Path, label: str, **arguments: Any
) -> Trainer:
    on_cpu = resolve_device(recipe.device).type == "cpu"
    mixed = not on_cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    arguments.setdefault("save_strategy", "no")
    set_seed(recipe.seed)
    model = _trainable(load_model(name, dtype="float32", device="cpu"), recipe)
    with quiet():  # the Trainer would announce that it copies the tokenizer's special ids
        align_special_tokens(model, split.corpus.tokenizer)
    with evaluating(model) as reader:
        for example in (*split.train, *split.held_out):
            reader.check_id(int(example.ids.max()), example.source)
    trainer = Trainer(
        model,
        TrainingArguments(
            str(folder),
            num_train_epochs=recipe.epochs,
            learning_rate=recipe.rate,
            per_device_train_batch_size=recipe.batch_size,
            per_device_eval_batch_size=recipe.batch_size,
            gradient_accumulation_steps=recipe.accumulation,
            seed=recipe.seed,
            use_cpu=on_cpu,
            bf16=mixed,
            dataloader_pin_memory=not on_cpu,
            ddp_find_unused_parameters=False,
            label_names=["labels"],
            prediction_loss_only=True,
            disable_tqdm=True,
            report_to="none",
            logging_steps=10,
            **arguments,
        ),
        data_collator=collate,
        train_dataset=TrainingRows(split.train, split),
        eval_dataset=TrainingRows(split.held_out, split) if split.held_out else None,
        processing_class=split.corpus.tokenizer,
        callbacks=[_ProgressBar(label), _StopOnDivergence()],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def defend(trainer: Trainer, defences: Defences, split: Split) -> dict[str, int]:
    """Attach the defences. Returns how many secrets get a surrogate, by kind."""
    marks = split.marks(defences.surrogates.field if defences.surrogates else None)
    by_row = [marks.get(example.record, ()) for example in split.train]
    people = [split.people.get(example.record, "") for example in split.train]
    return add_defences(trainer, defences, split.public, "auto", by_row, people)


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """Pads on the right with id 0 under a mask, so the tokenizer needs no pad token."""
    ids, labels = ([torch.tensor(row[name]) for row in rows] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
    }


def _trainable(model: Any, recipe: Recipe) -> Any:
    if hasattr(model, "merge_and_unload"):
        if recipe.tune == "lora":
            raise InputError("MODEL is an adapter already. Give its base, or use --tune full.")
        model = model.merge_and_unload().requires_grad_(True)
    if recipe.tune == "lora":
        peft = require("peft", "LoRA")
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=recipe.lora_rank,
            lora_alpha=2 * recipe.lora_rank,
            target_modules="all-linear",
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        )
        return peft.get_peft_model(model, config)
    if recipe.tune == "top":
        depth = model.config.get_text_config().num_hidden_layers
        stacks = [
            m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth
        ]
        if not stacks or recipe.top_layers > depth:
            raise InputError(f"--top-layers must be from 1 to the model's {depth} layers.")
        model.requires_grad_(False)
        stacks[0][-recipe.top_layers :].requires_grad_(True)
    return model


class _StopOnDivergence(TrainerCallback):
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Clipping has spread any NaN to every gradient, so one tensor tells.
        gradients = [
            weight.grad for weight in kwargs["model"].parameters() if weight.grad is not None
        ]
        if gradients and not min(gradients, key=torch.numel).isfinite().all():
            raise InputError(
                f"Training diverged at step {state.global_step + 1}. Lower --learning-rate."
            )


class _ProgressBar(TrainerCallback):
    def __init__(self, label: str) -> None:
        self._label, self._stack = label, ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        bar = progress_bar(
            self._label, state.max_steps, done=state.global_step, shown=state.is_world_process_zero
        )
        self._advance = self._stack.enter_context(bar)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._advance(1)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stack.close()
