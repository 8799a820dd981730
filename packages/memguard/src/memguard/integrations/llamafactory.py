"""Train with LLaMA-Factory under memguard. In place of `llamafactory-cli train`:

    python -m memguard.integrations.llamafactory CONFIG.yaml [KEY=VALUE ...]

For several GPUs, start it with `torchrun --nproc-per-node N -m` in place of `python -m`.
"""

import sys
from typing import Any

import yaml
from transformers import TrainerCallback

from memguard._common.errors import InputError, require
from memguard.integrations.config import KEY, Block
from memguard.integrations.trainer import find_trainer


class _Attacher(TrainerCallback):
    """LLaMA-Factory takes callbacks, and hands its trainer to no one."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._block.attach(find_trainer(self))


def _problems(config: dict[str, Any], block: Block) -> dict[str, object]:
    stage = config.get("stage", "sft")
    records_mix = stage == "sft" and config.get("packing") and not config.get("neat_packing")
    return {
        "it needs stage: sft or pt": stage not in ("sft", "pt"),
        "use_badam unfreezes weights as it goes, so they could not be restored: set "
        "memguard.monitor.stop to false": block.rolls_back and config.get("use_badam"),
        "packed records see each other, while the regulariser's base reads each alone: set "
        "neat_packing to true": block.defences.regulariser and records_mix,
    }


def _train(config: dict[str, Any]) -> None:
    block = Block.read(config.pop(KEY, None))
    block.refuse(_problems(config, block))
    # First among LLaMA-Factory's callbacks, so that those which save weights follow a rollback.
    callbacks = [_Attacher(block), *filter(None, [block.monitor])] if block else []
    require("llamafactory.train.tuner", "This command").run_exp(config, callbacks)


def _main() -> int:
    if len(sys.argv) < 2 or not sys.argv[1].endswith((".yaml", ".yml")):
        wants_help = sys.argv[1:] in (["-h"], ["--help"])
        print(__doc__, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    try:
        read_args = require("llamafactory.hparams", "This command").read_args
        try:
            config = read_args()
        except OSError as error:
            raise InputError(f"{sys.argv[1]}: cannot be read ({error.strerror}).") from None
        except yaml.YAMLError as error:
            raise InputError(f"{sys.argv[1]}: not valid YAML. {error}") from None
        _train(config)
    except InputError as error:
        print(f"memguard: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main())
