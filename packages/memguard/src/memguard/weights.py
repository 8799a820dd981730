"""Putting a model together from its weights: whole, with its adapter, and in its form."""

import re
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from memguard.attacks.language_model import check_causal
from memguard.errors import InputError, require
from memguard.files import writing
from memguard.form import Form
from memguard.hf_compat import explained, quiet
from memguard.provenance import CHANGED_BASE, MERGED


def assembled(
    name: str, base: str | None, form: Form, dtype: torch.dtype | str, device: torch.device
) -> Any:
    """`name` is an adapter if it has a `base`."""
    placing = _placing(form, device)
    # For offloaded weights, so it lasts as long as the model.
    scratch = tempfile.TemporaryDirectory(prefix="memguard-") if placing else None
    if scratch:
        placing["offload_folder"] = str(Path(scratch.name, "offloaded"))
    if base and form.merge:
        model = _merged(base, name, dtype)
        if scratch:  # transformers quantises and spreads a model only as it loads it
            folder = Path(scratch.name, "merged")
            with writing(folder), quiet():
                model.save_pretrained(folder)
            del model
            model = _load_whole(str(folder), dtype, **placing)
            model.config.name_or_path = base
        setattr(model, MERGED, True)
    else:
        model = _load_whole(base or name, dtype, **placing)
        model = _load_adapter(model, name) if base else model
    if scratch is None:
        return model.to(device)
    weakref.finalize(model, scratch.cleanup)
    return model


def _placing(form: Form, target: torch.device) -> dict[str, Any]:
    """What from_pretrained needs to quantise or spread a model; nothing for a plain one."""
    placing: dict[str, Any] = {}
    if form.quantize:
        require("bitsandbytes", "--quantize")
        placing = {"quantize": form.quantize, "device_map": {"": target}}
    if form.device_map:
        placing |= {"device_map": form.device_map, "max_memory": form.max_memory}
    return placing


def _quantization(kind: str, config: Any, dtype: torch.dtype | str, name: str) -> Any:
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantised already. Leave out --quantize.")
    settings: Any = transformers.BitsAndBytesConfig
    if kind == "int8":
        return settings(load_in_8bit=True)
    compute = (config.dtype or torch.float32) if dtype == "auto" else dtype
    return settings(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=compute)


def _merged(base: str, name: str, dtype: torch.dtype | str) -> Any:
    adapted = _load_adapter(_load_whole(base, dtype), name)
    with explained(name, "merged adapter"):
        return adapted.merge_and_unload(safe_merge=True)


def _load_whole(
    name: str, dtype: torch.dtype | str, quantize: str | None = None, **placing: Any
) -> Any:
    with explained(name, "model"):
        config = AutoConfig.from_pretrained(name)
        check_causal(config, name)
        if quantize:
            placing["quantization_config"] = _quantization(quantize, config, dtype, name)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **placing
        )
    model, outcome = loaded
    unexpected = list(outcome["unexpected_keys"])
    _refuse_unloaded(
        name,
        [*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])],
        unexpected,
    )
    # Old checkpoints hold spare buffers, and some hold extra heads. Adapters and layers matter.
    if dropped := [key for key in unexpected if _belongs_in_the_stack(key, model)]:
        _refuse_unloaded(name, [], dropped, strict=True)
    return model


def _belongs_in_the_stack(key: str, model: Any) -> bool:
    first_layer = re.sub(r"\.\d+\.", ".0.", key, count=1)
    is_spare_layer = first_layer in model.state_dict() and not getattr(
        model.config, "num_nextn_predict_layers", 0
    )
    return "lora_" in key or is_spare_layer


def _load_adapter(base: Any, name: str) -> Any:
    peft = require("peft", f"Loading the adapter {name}")
    if any(weight.is_meta for weight in base.parameters()):
        raise InputError(
            f"{name}: an adapter cannot stay attached to layers that are offloaded. "
            "Add --merge, or raise --max-memory."
        )
    with explained(name, "adapter"):
        weights = peft.load_peft_weights(name, device="cpu")
        before = _weights_named(base, weights)
        embeddings = base.get_input_embeddings()
        path = next(path for path, module in base.named_modules() if module is embeddings)
        for key, weight in weights.items():
            # Training added tokens, so the adapter holds the whole embedding table.
            is_table = key.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
            if is_table and len(weight) != len(embeddings.weight):
                base.resize_token_embeddings(len(weight), mean_resizing=False)
        after = dict(base.named_parameters(remove_duplicate=False))
        config = peft.PeftConfig.from_pretrained(name)
        config.inference_mode = True
        model = peft.get_peft_model(base, config)
        outcome = model.load_adapter(name, "default", torch_device="cpu")
    _refuse_unloaded(name, outcome.missing_keys, outcome.unexpected_keys, strict=True)
    is_changed = any(not torch.equal(after[k][: len(old)], old) for k, old in before.items())
    setattr(model, CHANGED_BASE, is_changed)
    return model


def _weights_named(base: Any, keys: Iterable[str]) -> dict[str, torch.Tensor]:
    """Copies of the base's own weights that an adapter's file also holds."""
    names = {key.removeprefix("base_model.model.").replace(".base_layer.", ".") for key in keys}
    return {name: weight.clone() for name, weight in base.named_parameters() if name in names}


def _refuse_unloaded(
    name: str, missing: Iterable[str], unexpected: Iterable[str], *, strict: bool = False
) -> None:
    missing, unexpected = sorted(missing), sorted(unexpected)
    if not missing and not (strict and unexpected):
        return
    causes = []
    if missing:
        causes.append(f"{len(missing)} are missing or of another shape, such as {missing[0]}")
    if unexpected:
        causes.append(f"{len(unexpected)} in the file match nothing, such as {unexpected[0]}")
    raise InputError(
        f"{name}: the weights did not load: {'; '.join(causes)}. Such a model would look clean. "
        "Save it again with save_pretrained, unwrapped from torch.compile, DDP or Lightning."
    )
