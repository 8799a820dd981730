"""Loading and running Hugging Face models, with their architectures' differences hidden."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from probes._common.devices import resolve_device, seeded
from probes._common.errors import InputError, first_line
from probes._common.files import PathLike

# Positions in these start after the padding index.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "luke"}
_OFFSET_POSITIONS |= {"xlm-roberta-xl", "roberta-prelayernorm", "data2vec-text", "xmod", "ibert"}
_OFFSET_POSITIONS |= {"esm", "lilt", "markuplm"}
_SAMPLE_TEXT = "The Café's  naïve owner paid $3,141.59 (twice)! Ελλάδα, 東京."
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}


class TextModel:
    """The config and tokenizer load at once, and the weights on first use."""

    def __init__(self, model: PathLike | tuple[Any, Any], dtype: str, device: str) -> None:
        self.device = resolve_device(device, float64=True)
        self.dtype = resolve_dtype(dtype, self.device)
        self.random_seed: int | None = None
        if isinstance(model, tuple):
            self.given, self.tokenizer = model
            self.name: str = self.given.name_or_path or type(self.given).__name__
            self.config = copy.deepcopy(self.given.config)
        else:
            self.given, self.name = None, os.fspath(model)
            self.config = load(transformers.AutoConfig, self.name, "config")
            self.tokenizer = _load_tokenizer(self.name)
        if not getattr(self.tokenizer, "is_fast", False):
            raise InputError(
                f"{self.name}: its tokenizer gives no character offsets, so tokens cannot be "
                "matched to words. Save one with a tokenizer.json beside the model."
            )
        if self.config.model_type == "reformer":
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

    def randomised(self, seed: int) -> "TextModel":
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
    def max_tokens(self) -> int | None:
        limit: int = getattr(self._text, "max_position_embeddings", None) or 0
        if self.config.model_type in _OFFSET_POSITIONS:
            limit -= (self.config.pad_token_id or 0) + 1
        return limit if limit > 0 else None

    @cached_property
    def module(self) -> Any:
        kind: Any = transformers.AutoModel
        if self.config.model_type in ("t5", "mt5", "umt5"):
            kind = transformers.AutoModelForTextEncoding
        config = copy.deepcopy(self.config)
        with seeded(self.random_seed or 0), quiet_transformers():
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
                model = load_weights(kind, self.name, config=config, dtype=self.compute_dtype)
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        if model.main_input_name != "input_ids":
            raise InputError(f"{self.name} reads {model.main_input_name}, not text.")
        model.config.use_cache = False
        return model.to(self.device).eval().requires_grad_(False)

    @cached_property
    def digest(self) -> str:
        """Of the weights and the config: a name can come to mean other weights."""
        return digest_with_config(self.config, self.weights_digest())

    @property
    def setup_digest(self) -> str:
        """Of the config and the tokenizer: all but the weights, which need not load."""
        return digest_with_config(self.config, self.tokenizer.backend_tokenizer.to_str())

    @property
    def tokenizer_digest(self) -> str:
        """Of what it does, since the way it is saved changes with releases of transformers."""
        ids = self.tokenizer(_SAMPLE_TEXT, verbose=False)["input_ids"]
        content = json.dumps([self.tokenizer.get_vocab(), ids], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def weights_digest(self) -> str:
        return weights_digest(self.module)

    @torch.no_grad()
    def hidden_states(self, ids: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """[sentences, tokens, width] for each layer, from ids without padding."""
        # One block more than is needed, or the model's final norm would fall on the last wanted.
        with self._first_blocks(max(layers) + 1), quiet_transformers():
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
        with quiet_transformers():
            self.module.set_attn_implementation("eager")  # the others return no weights
            out = self.module(input_ids=ids.to(self.device), output_attentions=True)
        maps = getattr(out, "attentions", ())
        square = (ids.shape[1],) * 2
        is_whole = bool(maps) and all(layer.shape[2:] == square for layer in maps)
        if self.config.model_type == "reformer" or not is_whole:
            raise InputError(f"{self.name} gives no attention map over a whole sentence.")
        stacked = torch.stack(maps, dim=1)
        check_finite(stacked, self.name, "in its attention")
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


def split_revision(name: str) -> tuple[str, str | None]:
    """NAME@REVISION, unless that is a folder."""
    if Path(name).exists() or "@" not in name:
        return name, None
    place, _, revision = name.rpartition("@")
    if Path(place).is_dir():
        raise InputError(f"{name}: a folder has no revisions. Name the checkpoint's own folder.")
    return place, revision


def load(kind: Any, name: str, what: str, **options: Any) -> Any:
    place, revision = split_revision(name)
    if not Path(place).exists() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", place):
        raise InputError(f"{name}: there is no such file or folder, and it is not a hub name.")
    try:
        with quiet_transformers():
            return kind.from_pretrained(
                place, revision=revision, trust_remote_code=False, **options
            )
    except Exception as error:  # transformers, the hub and safetensors share no base class
        raise InputError(
            f"{name}: cannot load its {what} ({first_line(error)}). "
            "Give a Hugging Face model's name, NAME@REVISION, or a folder from save_pretrained."
        ) from error


def _load_tokenizer(name: str) -> Any:
    folder = Path(name)
    if folder.is_dir():
        # A Trainer often leaves the tokenizer above its checkpoints. Given no files at all,
        # transformers builds an empty tokenizer.
        places = [folder, *[folder.resolve().parent] * folder.name.startswith("checkpoint-")]
        found = [p for p in places if any(any(p.glob(pattern)) for pattern in _TOKENIZER_FILES)]
        if not found:
            raise InputError(f"{name} has no tokenizer. Save one there with save_pretrained.")
        name = str(found[0])
    return load(transformers.AutoTokenizer, name, "tokenizer")


def load_weights(kind: Any, name: str, *, new_head: bool = False, **options: Any) -> Any:
    """Refuse a checkpoint with gaps, which transformers would fill at random."""
    model, outcome = load(
        kind, name, "weights", output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    gaps = [*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])]
    needed = f"{model.base_model_prefix}." if new_head else ""
    gaps = sorted(key for key in gaps if "pooler." not in key and key.startswith(needed))
    if gaps:
        raise InputError(
            f"{name}: {len(gaps)} weights are missing or of the wrong shape, such as {gaps[0]}. "
            "Save the whole model again."
        )
    return model


def check_finite(values: torch.Tensor, name: str, place: str) -> None:
    if not values.sum(dtype=torch.float32).isfinite():
        raise InputError(
            f"{name} gives nan or inf {place} in {dtype_name(values.dtype)}. "
            "Try --dtype float32. If that fails too, the weights are damaged."
        )


def weights_digest(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, weight in sorted(model.named_parameters()):
        if "pooler." not in name:  # which many checkpoints lack, and no layer depends on
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def digest_with_config(config: Any, text: str) -> str:
    """The same weights give other vectors under another config."""
    settings = {k: v for k, v in config.to_dict().items() if k not in _INCIDENTAL}
    content = json.dumps(settings, sort_keys=True, default=str) + text
    return hashlib.sha256(content.encode()).hexdigest()[:16]


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without transformers' bars and its report of unused heads. Gaps are checked above."""
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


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
