"""A plugin for Axolotl.

plugins:
  - memguard.integrations.axolotl.MemGuardPlugin
memguard:
  regulariser: true
"""

from collections.abc import Mapping
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from memguard.errors import InputError
from memguard.integrations.block import KEY, Block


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


def _block(cfg: Mapping[str, Any]) -> Block | None:
    # Axolotl 0.21 loads every installed plugin, whether or not the file asks for it.
    is_listed = any(name.startswith(__name__) for name in cfg.get("plugins") or ())
    if cfg.get(KEY) is None and not is_listed:
        return None
    block = Block.read(cfg.get(KEY))
    problems = {
        "it needs supervised fine-tuning or pretraining, not rl or a reward model": any(
            cfg.get(name) for name in ("rl", "reward_model", "process_reward_model")
        ),
        "context parallelism leaves each rank only part of a record": any(
            (cfg.get(name) or 1) > 1
            for name in ("context_parallel_size", "sequence_parallel_degree")
        ),
        "relora changes the frozen weights, which could then be neither restored nor compared": (
            bool(cfg.get("relora") or cfg.get("relora_steps"))
        ),
    }
    if block and (found := [problem for problem, applies in problems.items() if applies]):
        raise InputError(f"memguard cannot guard this run: {'; '.join(found)}.")
    return block
