"""What a callback needs from its Trainer and is not handed."""

import inspect
import json
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from memguard._common.errors import InputError
from memguard.data.loaders import CollatedRows
from memguard.data.public import Public
from memguard.data.public_list import Entries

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
