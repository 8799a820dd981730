"""A Hugging Face model of text, by name or in memory, with its architecture's quirks hidden."""

import copy
import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from probes._common.devices import resolve_device, seeded
from probes._common.errors import InputError
from probes._common.files import PathLike
from probes.features import loading
from probes.features.layers import Layers, backbone, evaluating
from probes.features.loading import quiet_transformers

# Positions in these start after the padding index.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "luke"}
_OFFSET_POSITIONS |= {"xlm-roberta-xl", "roberta-prelayernorm", "data2vec-text", "xmod", "ibert"}
_OFFSET_POSITIONS |= {"esm", "lilt", "markuplm"}
SAMPLE_TEXT = "The Café's  naïve owner paid $3,141.59 (twice)! Ελλάδα, 東京."
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}


class TextModel:
    """The config and tokenizer load at once, and the weights on first use.

    A model that is `given` in memory is run as it is, where it is: with its hooks, edits, adapter
    and precision. `dtype` is then only what its features are stored in.
    """

    def __init__(
        self, model: PathLike | tuple[Any, Any], dtype: str, device: str, *, with_head: bool = False
    ) -> None:
        self.random_seed: int | None = None
        self.with_head = with_head  # to generate with
        self.given: Any = None
        self.base: str | None = None  # of an adapter that is loaded by name
        if isinstance(model, tuple):
            self.given, self.tokenizer = _unwrapped(model[0]), model[1]
            inner = backbone(self.given)
            self.name: str = inner.name_or_path or type(self.given).__name__
            self.config = copy.deepcopy(inner.config)
            self.device = inner.device if inner.device.type != "meta" else torch.device("cpu")
            self.dtype = inner.dtype if dtype == "auto" else resolve_dtype(dtype, self.device)
        else:
            self.name = os.fspath(model)
            self.device = resolve_device(device)
            self.dtype = resolve_dtype(dtype, self.device)
            self.base = loading.adapter_base(self.name)
            self.config = loading.load(transformers.AutoConfig, self.base or self.name, "config")
            self.tokenizer = loading.load_tokenizer(self.name, self.base)
        if not getattr(self.tokenizer, "is_fast", False):
            raise InputError(
                f"{self.name}: its tokenizer gives no character offsets, so tokens cannot be "
                "matched to words. Save one with a tokenizer.json beside the model."
            )
        if self.config.model_type == "reformer" and self.given is None:
            # Otherwise it hashes at random, into as many buckets as suit its first input.
            self.config.hash_seed = self.config.hash_seed or 0
            self.config.num_buckets = self.config.num_buckets or 2
        config = self.config
        self._text = config if config.is_encoder_decoder else config.get_text_config()
        sizes = ("hidden_size", "num_hidden_layers", "vocab_size")
        if not all(hasattr(self._text, size) for size in sizes):
            raise InputError(f"{self.name} is not a transformer of text.")
        self.width: int = self._text.hidden_size
        self.depth: int = self._text.num_hidden_layers
        # These two mix float32 tensors of their own into every layer. Only storage is narrower.
        is_fixed = self.config.model_type in ("xlnet", "reformer")
        self.compute_dtype = torch.float32 if is_fixed else self.dtype
        self.vocabulary: int = self._text.vocab_size
        if self.base:  # whose training may have added tokens
            self.vocabulary = max(self.vocabulary, len(self.tokenizer))

    def randomised(self, seed: int) -> "TextModel":
        """The same architecture and tokenizer, untrained."""
        twin = copy.copy(self)
        twin.release()
        twin.__dict__.pop("weights_digest", None)
        twin.given = None
        twin.random_seed, twin.name = seed, f"{self.name} (random weights)"
        return twin

    def release(self) -> None:
        for name in ("module", "layers"):
            self.__dict__.pop(name, None)

    @property
    def source(self) -> str:
        """What loads this model again, from any folder. Nothing does, if it was made in memory."""
        if self.given is not None and not self.config.name_or_path:
            return ""
        return os.path.abspath(self.name) if os.path.isdir(self.name) else self.name

    @property
    def is_causal(self) -> bool:
        config, kind = self._text, self.config.model_type
        if self.config.is_encoder_decoder or kind == "xlnet":
            return False
        if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return bool(getattr(config, "is_decoder", False))
        sees_ahead = getattr(config, "use_bidirectional_attention", False) is True
        return kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not sees_ahead

    @property
    def max_tokens(self) -> int | None:
        limit: int = getattr(self._text, "max_position_embeddings", None) or 0
        if self.config.model_type in _OFFSET_POSITIONS:
            limit -= (self.config.pad_token_id or 0) + 1
        return limit if limit > 0 else None

    @cached_property
    def module(self) -> Any:
        """What is called. Of an encoder-decoder, that is the encoder."""
        model = self.given if self.given is not None else self._loaded()
        if self.config.is_encoder_decoder:
            inner = backbone(model)
            model = inner.get_encoder() if inner.config.is_encoder_decoder else inner
        if (reads := backbone(model).main_input_name) != "input_ids":
            raise InputError(f"{self.name} reads {reads}, not text.")
        return model

    def _loaded(self) -> Any:
        kind: Any = transformers.AutoModelForCausalLM if self.with_head else transformers.AutoModel
        if self.config.model_type in ("t5", "mt5", "umt5"):
            kind = transformers.AutoModelForTextEncoding
        config, dtype = copy.deepcopy(self.config), self.compute_dtype
        with seeded(self.random_seed or 0), quiet_transformers():
            if self.random_seed is not None:
                model = kind.from_config(config, dtype=dtype)
            elif self.base:
                model = loading.load_adapter(self.name, self.base, dtype)
                if (rows := len(model.get_input_embeddings().weight)) < len(self.tokenizer):
                    raise InputError(
                        f"{self.name}: its tokenizer has {len(self.tokenizer):,} tokens, and its "
                        f"embeddings {rows:,}. Save the adapter with save_embedding_layers=True."
                    )
            else:
                model = loading.load_weights(kind, self.name, config=config, dtype=dtype)
        return model.to(self.device).eval().requires_grad_(False)

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.module, self.depth, self.name)

    @property
    def arguments(self) -> set[str]:
        return set(inspect.signature(backbone(self.module).forward).parameters)

    @property
    def cache_argument(self) -> str:
        """Its name for the keys and values of earlier tokens, which transformers has changed."""
        return min(self.arguments & {"cache", "past_key_values"}, default="")

    @property
    def digest(self) -> str:
        """Of the weights and the config: a name can come to mean other weights."""
        scaling = repr(sorted(self._adapter_scales())) if self.base else ""
        return digest_with_config(self.config, self.weights_digest + scaling)

    def _adapter_scales(self) -> Iterator[tuple[str, str]]:
        for path, part in self.module.named_modules():
            if isinstance(scales := vars(part).get("scaling"), dict):
                yield path, repr(scales)

    @property
    def setup_digest(self) -> str:
        """Of the config and the tokenizer: all but the weights, which need not load."""
        return digest_with_config(self.config, self.tokenizer.backend_tokenizer.to_str())

    @property
    def tokenizer_digest(self) -> str:
        """Of what it does, since the way it is saved changes with releases of transformers."""
        ids = self.tokenizer(SAMPLE_TEXT, verbose=False)["input_ids"]
        content = json.dumps([self.tokenizer.get_vocab(), ids], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    @cached_property
    def weights_digest(self) -> str:
        return weights_digest(backbone(self.module))

    def hidden_states(
        self, ids: Tensor, layers: Sequence[int], cache: Any = None, **inputs: Any
    ) -> list[Tensor]:
        """[sentences, tokens, width] for each layer. `inputs` go to the model with the ids."""
        if self.is_causal:
            inputs["use_cache"] = cache is not None
        if cache is not None:
            inputs[self.cache_argument] = cache
        with self._running(ids, inputs) as inputs:
            states = self.layers.read(layers, inputs, self.width)
        for layer, state in zip(layers, states, strict=True):
            if state.shape != (*ids.shape, self.width):
                raise InputError(
                    f"Layer {layer} of {self.name} has shape {tuple(state.shape)}, not "
                    f"{(*ids.shape, self.width)}. Leave it out of --layers."
                )
        return [state.to(self.device) for state in states]  # a large model lies on several GPUs

    def attentions(self, ids: Tensor) -> Tensor:
        """[sentences, layers, heads, from, to]."""
        with self._running(ids, {}) as inputs, _eager_attention(backbone(self.module)):
            out = self.module(**inputs, output_attentions=True)
        maps = getattr(out, "attentions", ())
        square = (ids.shape[1],) * 2
        is_whole = bool(maps) and all(layer.shape[2:] == square for layer in maps)
        if self.config.model_type == "reformer" or not is_whole:
            raise InputError(f"{self.name} gives no attention map over a whole sentence.")
        stacked = torch.stack([layer.to(self.device) for layer in maps], dim=1)
        check_finite(stacked, self.name, "in its attention")
        return stacked.float()

    @contextmanager
    def _running(self, ids: Tensor, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the arguments of a forward pass that trains nothing."""
        inputs = {"input_ids": ids, **inputs}
        inputs = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        with torch.no_grad(), evaluating(self.module), quiet_transformers():
            yield inputs


def _unwrapped(model: Any) -> Any:
    """Hooks do not fire in compiled code, and the parallel wrappers expect training."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Give (model, tokenizer). The first is a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


@contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    """The other kinds return no weights."""
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def check_finite(values: torch.Tensor, name: str, place: str) -> None:
    if not values.sum(dtype=torch.float32).isfinite():
        raise InputError(
            f"{name} gives nan or inf {place} in {dtype_name(values.dtype)}. "
            "Try --dtype float32. If that fails too, the weights are damaged."
        )


def layer_weights(model: nn.Module) -> list[Tensor]:
    """In order of name. Many checkpoints lack the pooler, and no layer depends on it."""
    named = sorted(model.named_parameters())
    return [weight.detach() for name, weight in named if "pooler." not in name]


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in layer_weights(model):
        if not weight.is_meta:  # as those of a given model that are offloaded are
            digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def digest_with_config(config: Any, text: str) -> str:
    """The same weights give other vectors under another config."""
    settings = {k: v for k, v in config.to_dict().items() if k not in _INCIDENTAL}
    content = json.dumps(settings, sort_keys=True, default=str) + text
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """By default, bfloat16 where the hardware has instructions for it."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
