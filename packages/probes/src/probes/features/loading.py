"""Loading from transformers, with its failures as messages."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from probes._common.errors import InputError, first_line

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}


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
        with quiet():
            return kind.from_pretrained(
                place, revision=revision, trust_remote_code=False, **options
            )
    except Exception as error:  # transformers, the hub and safetensors share no base class
        raise InputError(
            f"{name}: cannot load its {what} ({first_line(error)}). "
            "Give a Hugging Face model's name, NAME@REVISION, or a folder from save_pretrained."
        ) from error


def load_tokenizer(name: str) -> Any:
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
    gaps = sorted(
        key
        for key in gaps
        if "pooler." not in key and (not new_head or key.startswith(model.base_model_prefix + "."))
    )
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
def quiet() -> Iterator[None]:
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
