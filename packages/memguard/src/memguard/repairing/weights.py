"""Which weights a repair may change, and saving them in the form that they came in."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from memguard._common.errors import InputError
from memguard._common.files import writing
from memguard.auditing.origin import Origin, save_origin
from memguard.data.corpus import Corpus
from memguard.data.options import save_options
from memguard.hf_compat import explained, forbid_repacking, quiet
from memguard.model_loading import save_base


def whole_name(name: str | os.PathLike[str]) -> str:
    """What a saved model says of its base must hold in any working directory."""
    name = os.path.expanduser(name)
    return os.path.abspath(name) if os.path.isdir(name) else name


def stored_dtype(name: str) -> torch.dtype:
    """Of a model that is no adapter."""
    with explained(name, "model"):
        config = AutoConfig.from_pretrained(name)
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{name} is quantised, so its weights cannot take a small step. "
            "Repair the model that it was made from, and quantise that again."
        )
    dtype: torch.dtype = config.dtype or torch.float32
    return dtype


def own_weights(model: Any) -> list[Tensor]:
    """An adapter's alone, so that it stays an adapter. They are put in float32."""
    forbid_repacking(model)
    weights = dict(model.named_parameters())
    if hasattr(model, "peft_config"):
        weights = {name: one for name, one in weights.items() if "default" in name.split(".")}
        if not all(weight.dtype == torch.float32 for weight in weights.values()):
            model.float()  # it has trained whole layers, which must match those around them
    model.requires_grad_(False)
    return list(weights.values())


def save_model(
    model: Any, dtype: torch.dtype | None, base: str, corpus: Corpus, folder: Path
) -> None:
    """With all that a later audit needs. `dtype` is None for an adapter."""
    if dtype is None:
        config = model.peft_config["default"]
        config.base_model_name_or_path = whole_name(config.base_model_name_or_path)
    else:
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            weight.data = rounded(weight.data.cpu(), dtype, generator)
    temporary = folder.with_suffix(".tmp")
    with writing(folder.parent), quiet():
        shutil.rmtree(temporary, ignore_errors=True)
        model.save_pretrained(temporary)
        corpus.tokenizer.save_pretrained(temporary)
        save_options(corpus.options, temporary)
        if dtype:  # an adapter names its base itself
            save_base(base, temporary)
        save_origin(Origin(made_by="repair"), temporary)
        temporary.rename(folder)


def rounded(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastic rounding. To the nearest bfloat16, a repair's small changes would be lost."""
    nearest = values.to(dtype)
    if torch.finfo(dtype).bits >= 32:
        return nearest
    left = values - nearest
    other = nearest.nextafter(torch.where(left > 0, torch.inf, -torch.inf).to(dtype))
    chance = left / (other.float() - nearest)
    return other.where(torch.rand(values.shape, generator=generator) < chance, nearest)
