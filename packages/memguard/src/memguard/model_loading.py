"""Loading a model from a hub name, a folder, a Trainer checkpoint or a PEFT adapter."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.peft_utils import find_adapter_config_file

from memguard.attacks.language_model import check_causal, context_length
from memguard.errors import InputError, first_line
from memguard.form import Form
from memguard.hf_compat import explained
from memguard.weights import assembled

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_SHORT_NAMES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16"}


def load_tokenizer(model: str | Path, *, adapter_base: str | None = None) -> Any:
    """The tokenizer saved with the model, else with its run's folder, else with its base."""
    if (tokenizer := find_tokenizer(model, adapter_base)) is None:
        raise InputError(f"{model}: no tokenizer is saved there. Name one with --tokenizer.")
    return tokenizer


def find_tokenizer(model: str | Path, adapter_base: str | None = None) -> Any:
    name = _located(model)
    places = [name]
    if Path(name).resolve().name.startswith("checkpoint-"):
        places.append(str(Path(name).resolve().parent))
    if base := _adapter_base(name, adapter_base):
        places.append(base)
    for place in places:
        if Path(place).is_dir():
            # From a folder with no tokenizer files, transformers builds an empty tokenizer.
            if not any((Path(place) / file).exists() for file in _TOKENIZER_FILES):
                continue
        elif place == name and base and not _on_hub(place, "tokenizer_config.json"):
            continue
        with explained(place, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(place)
        if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1:
            return tokenizer
    return None


def load_model(
    model: str | Path, *, dtype: str = "auto", device: str = "auto", form: Form | None = None
) -> Any:
    """Load a causal language model, and refuse one whose weights did not all load.

    dtype "auto" is float32 on a CPU, and the checkpoint's own precision elsewhere.
    """
    name, form = _located(model), form or Form()
    target = resolve_device(device)
    precision = resolve_dtype(dtype, target)
    base = _adapter_base(name, form.adapter_base)
    if not base and (form.merge or form.adapter_base):
        raise InputError(f"{name} is no adapter. Leave out --merge and --adapter-base.")
    return assembled(name, base, form, precision, target).eval()


def check_base(base: str, tokenizer: Any) -> None:
    """Refuse now a base model that could not be compared with after the long first pass."""
    load_context_length(base)
    own = find_tokenizer(base)
    if own is not None and tokenizer is not None:
        ours = tokenizer.get_vocab()
        differing = sum(ours.get(token) != number for token, number in own.get_vocab().items())
        if differing > 0.01 * len(own):  # a few reserved tokens may have been renamed
            raise InputError(
                f"{base} has another tokenizer than the model, so it cannot be its base. "
                "Give the model that fine-tuning started from."
            )


def load_context_length(model: str | Path) -> int:
    name = _located(model)
    with explained(name, "model"):
        config = AutoConfig.from_pretrained(_adapter_base(name) or name)
    check_causal(config, name)
    return context_length(config)


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Device {name!r} cannot be used ({first_line(error)}). Try --device auto."
        ) from error


def resolve_dtype(name: str, device: torch.device) -> torch.dtype | str:
    if name == "auto":
        return torch.float32 if device.type == "cpu" else "auto"
    if (dtype := _DTYPES.get(_SHORT_NAMES.get(name, name))) is None:
        raise InputError(f"--dtype must be one of auto, {', '.join(_DTYPES)}.")
    return dtype


def _located(model: str | Path) -> str:
    path = Path(model).expanduser()
    if path.is_file():
        raise InputError(f"{path} is a file. Give the folder that holds the model.")
    if path.is_dir():
        if not any(path.glob("*config.json")) and not any(path.glob("tokenizer*")):
            saved = sorted(path.glob("checkpoint-*"), key=lambda at: (len(at.name), at.name))
            remedy = f"Give one checkpoint, such as {saved[-1]}" if saved else "Check the path"
            raise InputError(f"{path} holds no config.json or adapter_config.json. {remedy}.")
        return str(path)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(model))
    if not is_hub_name or path.name.startswith("checkpoint-"):
        raise InputError(f"{model}: no such folder. Check the path.")
    return str(model)


def _on_hub(name: str, file: str) -> bool:
    with explained(name, "tokenizer"):
        found = transformers.utils.hub.cached_file(
            name, file, _raise_exceptions_for_missing_entries=False
        )
    return found is not None


def _adapter_base(name: str, chosen: str | None = None) -> str | None:
    with explained(name, "model"):
        file = find_adapter_config_file(name)
        if file is None:
            return None
        if chosen:
            return _located(chosen)
        base = json.loads(Path(file).read_text(encoding="utf-8-sig")).get("base_model_name_or_path")
    if not base or (Path(base).is_absolute() and not Path(base).exists()):
        raise InputError(
            f"{name}: the adapter's base model ({base or 'not named'}) cannot be found. "
            "Say where it is with --adapter-base."
        )
    return str(base)
