"""Putting a model together from its weights: whole, with its adapter, and in its form."""

import re
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from memguard._common.errors import InputError, require
from memguard._common.files import writing
from memguard.adapters import VOCABULARY, SavedAdapter
from memguard.attacks.language_model import check_causal
from memguard.form import Form
from memguard.hf_compat import explained, model_classes, quiet, refuse_unloaded
from memguard.provenance import MERGED


def assembled(
    name: str, base: str | None, form: Form, dtype: torch.dtype | str, device: torch.device
) -> Any:
    """`name` is an adapter if it has a `base`."""
    placing = _placing(form, device)
    # For offloaded weights, so it lasts as long as the model.
    scratch = tempfile.TemporaryDirectory(prefix="memguard-") if placing else None
    if scratch:
        placing["offload_folder"] = str(Path(scratch.name, "offloaded"))
    adapter = SavedAdapter(name, base) if base else None
    kind = adapter and adapter.base_class
    if base and adapter and form.merge:
        model = adapter.attached_to(_load_whole(base, kind, dtype))
        with explained(name, "merged adapter"):
            model = model.merge_and_unload(safe_merge=True)
        if scratch:  # transformers quantises and spreads a model only as it loads it
            folder = Path(scratch.name, "merged")
            with writing(folder), quiet():
                model.save_pretrained(folder)
            del model
            model = _load_whole(str(folder), kind, dtype, **placing)
            model.config.name_or_path = base
        setattr(model, MERGED, True)
        setattr(model, VOCABULARY, adapter.vocabulary)
    else:
        model = _load_whole(base or name, kind, dtype, **placing)
        model = adapter.attached_to(model) if adapter else model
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


def _load_whole(
    name: str, kind: Any, dtype: torch.dtype | str, quantize: str | None = None, **placing: Any
) -> Any:
    with explained(name, "model"):
        config = AutoConfig.from_pretrained(name)
        check_causal(config, name)
        if quantize:
            placing["quantization_config"] = _quantization(quantize, config, dtype, name)
        loaded: Any = (kind or model_classes(config)[0]).from_pretrained(
            name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **placing
        )
    model, outcome = loaded
    unexpected = list(outcome["unexpected_keys"])
    refuse_unloaded(
        name,
        [*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])],
        unexpected,
    )
    # Old checkpoints hold spare buffers, and some hold extra heads. Adapters and layers matter.
    if dropped := [key for key in unexpected if _belongs_in_the_stack(key, model)]:
        refuse_unloaded(name, [], dropped, strict=True)
    return model


def _belongs_in_the_stack(key: str, model: Any) -> bool:
    first_layer = re.sub(r"\.\d+\.", ".0.", key, count=1)
    is_spare_layer = first_layer in model.state_dict() and not getattr(
        model.config, "num_nextn_predict_layers", 0
    )
    return "lora_" in key or is_spare_layer
