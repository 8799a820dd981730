"""A Hugging Face text model, with the differences between architectures smoothed over."""

import copy
import hashlib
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

from probes._common.devices import resolve_device
from probes._common.errors import InputError
from probes._common.files import PathLike
from probes.features import loading

# Positions in these start after the padding index.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "luke"}
_OFFSET_POSITIONS |= {"xlm-roberta-xl", "roberta-prelayernorm", "data2vec-text", "xmod", "ibert"}
_OFFSET_POSITIONS |= {"esm", "lilt", "markuplm"}
_SAMPLE_TEXT = "The Café's  naïve owner paid $3,141.59 (twice)! Ελλάδα, 東京."


class Network:
    """The config and tokenizer load at once, and the weights on first use."""

    def __init__(self, model: PathLike | tuple[Any, Any], dtype: str, device: str) -> None:
        self.device = resolve_device(device, float64=True)
        self.dtype = loading.resolve_dtype(dtype, self.device)
        self.random_seed: int | None = None
        if isinstance(model, tuple):
            self.given, self.tokenizer = model
            self.name: str = self.given.name_or_path or type(self.given).__name__
            self.config = copy.deepcopy(self.given.config)
        else:
            self.given, self.name = None, os.fspath(model)
            self.config = loading.load(transformers.AutoConfig, self.name, "config")
            self.tokenizer = loading.load_tokenizer(self.name)
        if not getattr(self.tokenizer, "is_fast", False):
            raise InputError(
                f"{self.name}: its tokenizer gives no character offsets, so pieces cannot be "
                "matched to words. Save one with a tokenizer.json beside the model."
            )
        if self.config.model_type == "reformer":
            # Otherwise it hashes at random, into as many buckets as suit its first input.
            self.config.hash_seed = self.config.hash_seed or 0
            self.config.num_buckets = self.config.num_buckets or 2
        self._text = (
            self.config if self.config.is_encoder_decoder else self.config.get_text_config()
        )
        sizes = ("hidden_size", "num_hidden_layers", "vocab_size")
        if not all(hasattr(self._text, size) for size in sizes):
            raise InputError(f"{self.name} is not a transformer of text.")
        self.width: int = self._text.hidden_size
        self.depth: int = self._text.num_hidden_layers
        # These two mix float32 tensors of their own into every layer. Only storage is narrower.
        is_fixed = self.config.model_type in ("xlnet", "reformer")
        self.compute_dtype = torch.float32 if is_fixed else self.dtype
        self.vocabulary: int = self._text.vocab_size

    def randomised(self, seed: int) -> "Network":
        """The same architecture and tokenizer, untrained."""
        twin = copy.copy(self)
        twin.release()
        twin.__dict__.pop("digest", None)
        twin.random_seed, twin.name = seed, f"{self.name} (random weights)"
        return twin

    def release(self) -> None:
        self.__dict__.pop("module", None)

    @property
    def source(self) -> str:
        """What loads this model again, from any folder."""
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
    def max_pieces(self) -> int | None:
        limit: int = getattr(self._text, "max_position_embeddings", None) or 0
        if self.config.model_type in _OFFSET_POSITIONS:
            limit -= (self.config.pad_token_id or 0) + 1
        return limit if limit > 0 else None

    @cached_property
    def module(self) -> Any:
        has_encoder_class = self.config.model_type in ("t5", "mt5", "umt5")
        kind: Any = (
            transformers.AutoModelForTextEncoding if has_encoder_class else transformers.AutoModel
        )
        config = copy.deepcopy(self.config)
        with torch.random.fork_rng([]), loading.quiet():
            torch.default_generator.manual_seed(self.random_seed or 0)
            if self.random_seed is not None:
                model = kind.from_config(config, dtype=self.compute_dtype)
            elif self.given is not None:
                # Rebuilt, so that the caller's model keeps its mode, dtype and settings.
                model = kind.from_config(config, dtype=self.compute_dtype)
                own = self.given.base_model.state_dict()
                if gaps := [k for k in model.state_dict() if k not in own and "pooler." not in k]:
                    raise InputError(f"{self.name} has no {gaps[0]}. Merge any adapter first.")
                model.load_state_dict(own, strict=False)
            else:
                model = loading.load_weights(
                    kind, self.name, config=config, dtype=self.compute_dtype
                )
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        if model.main_input_name != "input_ids":
            raise InputError(f"{self.name} reads {model.main_input_name}, not text.")
        model.config.use_cache = False
        return model.to(self.device).eval().requires_grad_(False)

    @cached_property
    def digest(self) -> str:
        """Of the weights and the config: a name can come to mean other weights."""
        return loading.digest_with_config(self.config, self.weights_digest())

    @property
    def setup_digest(self) -> str:
        """Of the config and the tokenizer: all but the weights, which need not load."""
        return loading.digest_with_config(self.config, self.tokenizer.backend_tokenizer.to_str())

    @property
    def tokenizer_digest(self) -> str:
        """Of what it does, since the way it is saved changes with releases of transformers."""
        ids = self.tokenizer(_SAMPLE_TEXT, verbose=False)["input_ids"]
        content = json.dumps([self.tokenizer.get_vocab(), ids], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def weights_digest(self) -> str:
        return loading.weights_digest(self.module)

    @torch.no_grad()
    def hidden_states(self, ids: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """[sentences, pieces, width] for each layer, from ids without padding."""
        # One block more than is needed, or the model's final norm would fall on the last wanted.
        with self._first_blocks(max(layers) + 1), loading.quiet():
            states = self.module(input_ids=ids.to(self.device), output_hidden_states=True)
        kept = [states.hidden_states[n][:, : ids.shape[1]] for n in layers]  # Reformer pads
        for layer, state in zip(layers, kept, strict=True):
            if state.shape != (*ids.shape, self.width):
                raise InputError(
                    f"Layer {layer} of {self.name} has shape {tuple(state.shape)}, not "
                    f"{(*ids.shape, self.width)}. Leave it out of --layers."
                )
        return kept

    @torch.no_grad()
    def attentions(self, ids: Tensor) -> Tensor:
        """[sentences, layers, heads, from, to]."""
        with loading.quiet():
            self.module.set_attn_implementation("eager")  # the others return no weights
            out = self.module(input_ids=ids.to(self.device), output_attentions=True)
        maps = getattr(out, "attentions", ())
        square = (ids.shape[1],) * 2
        if (
            self.config.model_type == "reformer"
            or not maps
            or any(m.shape[2:] != square for m in maps)
        ):
            raise InputError(f"{self.name} gives no attention map over a whole sentence.")
        stacked = torch.stack(maps, dim=1)
        loading.check_finite(stacked, self.name, "in its attention")
        return stacked.float()

    @contextmanager
    def _first_blocks(self, count: int) -> Iterator[None]:
        path = blocks_path(self.module, self.depth)
        # On its first run transformers hooks the blocks that it finds, so all must be there.
        if path is None or count >= self.depth or not hasattr(self.module, "probes_has_run"):
            self.module.probes_has_run = True
            yield
            return
        blocks = self.module.get_submodule(path)
        self.module.set_submodule(path, blocks[:count])
        try:
            yield
        finally:
            self.module.set_submodule(path, blocks)


def blocks_path(model: nn.Module, depth: int) -> str | None:
    """Where the model keeps its list of blocks, if that is plain to see."""
    paths = [
        path
        for path, part in model.named_modules()
        if isinstance(part, nn.ModuleList) and len(part) == depth and path.count(".") < 2
    ]
    return paths[0] if len(paths) == 1 else None
