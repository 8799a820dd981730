"""A plugin for Axolotl.

plugins:
  - memguard.integrations.axolotl.MemGuardPlugin
memguard:
  regulariser: true
"""

import signal
from collections.abc import Mapping
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel
from transformers import TrainerCallback

from memguard.integrations.config import KEY, Block


class MemGuardArgs(BaseModel):
    """Keeps the block in Axolotl's configuration. `Block` checks it."""

    memguard: Any = None


class MemGuardPlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.{MemGuardArgs.__name__}"

    def register(self, cfg: Mapping[str, Any]) -> None:
        """Finds mistakes before any data or model is loaded."""
        _block(cfg)

    def post_trainer_create(self, cfg: Mapping[str, Any], trainer: Any) -> None:
        if block := _block(cfg):
            block.attach(trainer)
            if block.monitor:
                trainer.add_callback(block.monitor)
            if block.rolls_back and not cfg.get("use_ray"):
                trainer.add_callback(_CheckedInterrupt())


class _CheckedInterrupt(TrainerCallback):
    """On Ctrl-C, Axolotl would save the weights as they are in mid-step, unchecked."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        def end_after_this_step(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            control.should_training_stop = True

        # Several ranks might not get the signal within the same step.
        is_alone = args.world_size == 1
        signal.signal(
            signal.SIGINT, end_after_this_step if is_alone else signal.default_int_handler
        )


def _block(cfg: Mapping[str, Any]) -> Block | None:
    # Axolotl 0.21 loads every installed plugin, whether or not the file asks for it.
    if cfg.get(KEY) is None and not _lists(cfg, __name__):
        return None
    block = Block.read(cfg.get(KEY))
    block.refuse(_problems(cfg, block))
    return block


def _problems(cfg: Mapping[str, Any], block: Block) -> dict[str, object]:
    return {
        "it needs supervised fine-tuning or pretraining, not rl or a reward model": any(
            cfg.get(name) for name in ("rl", "reward_model", "process_reward_model")
        ),
        "a diffusion model does not write its text token by token": (
            cfg.get("diffusion_lm") or _lists(cfg, "axolotl.integrations.diffusion")
        ),
        "hatchery trains weights on a remote service, where they cannot be probed": _lists(
            cfg, "axolotl.integrations.hatchery"
        ),
        "context parallelism leaves each rank only part of a record": any(
            (cfg.get(name) or 1) > 1
            for name in ("context_parallel_size", "sequence_parallel_degree")
        ),
        "relora changes the frozen weights, which could then be neither restored nor compared": (
            cfg.get("relora") or cfg.get("relora_steps")
        ),
        "kd_trainer's loss still teaches the tokens that Goldfish drops": (
            block.defences.goldfish and cfg.get("kd_trainer")
        ),
        "kd_trainer's teacher still gives the secrets that surrogates replace: scrub the data "
        "before distilling, and set memguard.surrogates to false": (
            block.defences.surrogates and cfg.get("kd_trainer")
        ),
        "with SHARDED_STATE_DICT, Axolotl saves its last checkpoint as the model, and not the "
        "weights that last passed: set fsdp_config.final_state_dict_type to FULL_STATE_DICT": (
            block.rolls_back and _saves_last_checkpoint(cfg)
        ),
    }


def _lists(cfg: Mapping[str, Any], plugin: str) -> bool:
    return any(name.startswith(plugin) for name in cfg.get("plugins") or ())


def _saves_last_checkpoint(cfg: Mapping[str, Any]) -> bool:
    """A LoRA adapter is saved from memory, whatever the kind of state dict."""
    fsdp = {name.removeprefix("fsdp_"): one for name, one in (cfg.get("fsdp_config") or {}).items()}
    kind = fsdp.get("final_state_dict_type") or fsdp.get("state_dict_type")
    return kind == "SHARDED_STATE_DICT" and cfg.get("adapter") not in ("lora", "qlora")
