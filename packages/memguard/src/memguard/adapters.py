"""A PEFT adapter: what it was trained on, putting it on its base, and switching it off."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from memguard._common.errors import InputError, require
from memguard.attacks.language_model import check_causal, unwrapped
from memguard.hf_compat import (
    adapter_layers,
    empty_model,
    explained,
    model_classes,
    older_weight_names,
    refuse_unloaded,
)
from memguard.provenance import CHANGED_BASE, MERGED

# Set on a model whose adapter resized the vocabulary or trained single tokens.
VOCABULARY = "memguard_vocabulary"
_WRAPPERS = re.compile(r"^base_model\.model\.|(base_layer|token_adapter|original_module)\.")
# Tables are often padded to a multiple of one of these, for speed.
_PADDINGS = [1 << power for power in range(11)]
# These ways to start an adapter move a part of the base's weights into it, or round them.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Vocabulary:
    """What an adapter's weights tell of the tokenizer that it was trained with."""

    # The rows of its embedding table, if they are not its base's.
    resized_to: int | None
    # Up to and including the last of its `trainable_token_indices`.
    trained: int

    def check(self, tokenizer: Any, name: str, *, may_be_padded: bool = True) -> None:
        size = len(tokenizer)
        padded = [-(-size // step) * step for step in _PADDINGS] if may_be_padded else []
        lacks_rows = self.resized_to and self.resized_to > size and self.resized_to not in padded
        if lacks_rows or self.trained > size:
            raise InputError(
                f"{name}: the adapter was trained with {self.resized_to or self.trained} tokens, "
                f"and the tokenizer has only {size}, so the records would not be read as in "
                "training. Save training's tokenizer beside the adapter, or name it with "
                "--tokenizer."
            )


def check_tokenizer(model: Any, tokenizer: Any, name: str) -> None:
    """Refuse a tokenizer that lacks tokens which the model's adapter was trained with."""
    indices = [
        index
        for layer in adapter_layers(model)
        if isinstance(own := vars(layer).get("token_indices"), Mapping)
        for some in own.values()
        for index in some
    ]
    vocabulary = getattr(model, VOCABULARY, Vocabulary(None, max(indices, default=-1) + 1))
    vocabulary.check(tokenizer, name)


class SavedAdapter:
    """Making one reads no weight, of the adapter or of its base."""

    def __init__(self, name: str, base: str) -> None:
        self.name = name
        with explained(name, "adapter"):
            settings = json.loads(Path(_file(name, "adapter_config.json")).read_bytes())
            file = _file(name, "adapter_model.safetensors", "adapter_model.bin")
            saved = load_state_dict(file, map_location="meta")
        self._shapes = {_WRAPPERS.sub("", key): weight.shape for key, weight in saved.items()}
        with explained(base, "model"):
            config = AutoConfig.from_pretrained(base)
            check_causal(config, base)
            empty = {kind: empty_model(kind, config) for kind in model_classes(config)}
        # A multimodal base is trained whole or as its text side, and the keys tell which.
        self.base_class = max(empty, key=lambda kind: self._keys_known_to(empty[kind]))
        self._base_rows = len(empty[self.base_class].get_input_embeddings().weight)
        self.vocabulary = self._vocabulary(empty[self.base_class], settings)

    def attached_to(self, base: Any) -> Any:
        name = self.name
        peft = require("peft", f"Loading the adapter {name}")
        if any(weight.is_meta for weight in base.parameters()):
            raise InputError(
                f"{name}: an adapter cannot stay attached to layers that are offloaded. "
                "Add --merge, or raise --max-memory."
            )
        with explained(name, "adapter"), torch.no_grad():
            rows = self.vocabulary.resized_to or max(self._base_rows, self.vocabulary.trained)
            if rows != self._base_rows:
                _resize(base, rows)
            # The base's own weights that the adapter's file holds too.
            kept = [
                (weight, weight[: self._base_rows].clone())
                for key, weight in base.named_parameters()
                if key in self._shapes
            ]
            config = peft.PeftConfig.from_pretrained(name)
            config.inference_mode = True
            model = peft.get_peft_model(base, config)
            renamed = older_weight_names(base)
            outcome = model.load_adapter(name, "default", torch_device="cpu", key_mapping=renamed)
        # With a resized table peft saves some weights twice, and reads only one of the two.
        weights = model.named_parameters(remove_duplicate=False)
        known = {key.replace(".default", "") for key, _ in weights}
        unexpected = set(outcome.unexpected_keys) - known
        refuse_unloaded(name, outcome.missing_keys, unexpected, strict=True)
        setattr(model, CHANGED_BASE, any(not now[: len(old)].equal(old) for now, old in kept))
        setattr(model, VOCABULARY, self.vocabulary)
        return model

    def _keys_known_to(self, model: Any) -> int:
        weights = model.named_parameters(remove_duplicate=False)
        modules = tuple({path.rpartition(".")[0] + "." for path, _ in weights})
        return sum(key.startswith(modules) for key in self._shapes)

    def _vocabulary(self, model: Any, settings: dict[str, Any]) -> Vocabulary:
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        # Training that resized them saved them whole.
        resized = [
            shape[0]
            for path, module in model.named_modules()
            if module in tables and (shape := self._shapes.get(f"{path}.weight"))
            if shape[0] != len(module.weight)
        ]
        indices = settings.get("trainable_token_indices") or settings.get("token_indices") or []
        if isinstance(indices, dict):
            indices = [index for some in indices.values() for index in some]
        return Vocabulary(max(resized, default=None), max(indices, default=-1) + 1)


def find_file(name: str, file: str, what: str = "adapter") -> str | None:
    """The path of a model's file, which is fetched if `name` is on the hub."""
    with explained(name, what):
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _file(name: str, *files: str) -> str:
    if path := next(filter(None, (find_file(name, file) for file in files)), None):
        return path
    raise InputError(f"{name} holds no {files[0]}. Save the adapter again with save_pretrained.")


def _resize(model: Any, rows: int) -> None:
    """A new row that the adapter does not hold is the mean of the old, as in transformers."""
    old = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in table.parameters():
            weight[old:] = weight[:old].mean(0)


def has_switchable_adapter(model: Any) -> bool:
    """Whether switching its adapter off gives the model that training started from."""
    model = unwrapped(model)
    layers = adapter_layers(model)
    if not layers or getattr(model, MERGED, False) or getattr(model, CHANGED_BASE, False):
        return False
    if any(getattr(layer, "merged", False) or layer.disable_adapters for layer in layers):
        return False
    for config in model.peft_config.values():
        if (
            getattr(config, "bias", "none") != "none"
            or getattr(config, "layer_replication", None)
            or str(getattr(config, "init_lora_weights", "")).lower().startswith(_CHANGE_THE_BASE)
        ):
            return False
    own = {
        id(weight)
        for layer in layers
        for name, weight in layer.named_parameters()
        if not {"base_layer", "original_module"} & set(name.split("."))
    }
    return all(id(weight) in own for weight in model.parameters() if weight.requires_grad)


@contextmanager
def without_adapter(model: Any) -> Iterator[None]:
    """For a model that `has_switchable_adapter`."""
    model = unwrapped(model)
    with ExitStack() as stack:
        # peft unfreezes the whole adapter as it switches it on again.
        for weight in model.parameters():
            stack.callback(setattr, weight, "requires_grad", weight.requires_grad)
        if hasattr(model, "disable_adapter"):
            stack.enter_context(model.disable_adapter())
        else:  # transformers attached it, with no PeftModel around
            for layer in adapter_layers(model):
                stack.callback(layer.enable_adapters, True)
                layer.enable_adapters(False)
        yield
