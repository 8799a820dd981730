"""Loading a model from a hub name, a folder, a Trainer checkpoint or a PEFT adapter."""

import json
import re
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.peft_utils import find_adapter_config_file

from memguard.errors import InputError, first_line, require
from memguard.files import writing
from memguard.form import Form
from memguard.method.language_model import check_causal, context_length
from memguard.provenance import MERGED

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_SHORT_NAMES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16"}


def load_tokenizer(
    model: str | Path, *, required: bool = True, adapter_base: str | None = None
) -> Any:
    """The tokenizer saved with the model, else with its run's folder, else with its base."""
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
    if required:
        raise InputError(f"{name}: no tokenizer is saved there. Name one with --tokenizer.")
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
    placing = _placing(form, target)
    scratch = Path(tempfile.mkdtemp(prefix="memguard-")) if placing else None
    try:
        if scratch:
            placing["offload_folder"] = str(scratch / "offloaded")
        if base and form.merge:
            loaded = _merged(base, name, precision)
            if scratch:  # transformers quantises and spreads a model only as it loads it
                with writing(scratch), quiet():
                    loaded.save_pretrained(scratch / "merged")
                del loaded
                loaded = _load_whole(str(scratch / "merged"), precision, **placing)
                loaded.config.name_or_path = base
            setattr(loaded, MERGED, True)
        else:
            loaded = _load_whole(base or name, precision, **placing)
            loaded = _load_adapter(loaded, name) if base else loaded
    except BaseException:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        raise
    if scratch:
        weakref.finalize(loaded, shutil.rmtree, scratch, ignore_errors=True)
        return loaded.eval()
    return loaded.to(target).eval()


def check_base(base: str, tokenizer: Any) -> None:
    """Refuse now a base model that could not be compared with after the long first pass."""
    load_context_length(base)
    own = load_tokenizer(base, required=False)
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
        embeddings = base.get_input_embeddings()
        path = next(path for path, module in base.named_modules() if module is embeddings)
        for key, weight in weights.items():
            # Training added tokens, so the adapter holds the whole embedding table.
            is_table = key.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
            if is_table and len(weight) != len(embeddings.weight):
                base.resize_token_embeddings(len(weight), mean_resizing=False)
        config = peft.PeftConfig.from_pretrained(name)
        config.inference_mode = True
        model = peft.get_peft_model(base, config)
        outcome = model.load_adapter(name, "default", torch_device="cpu")
    _refuse_unloaded(name, outcome.missing_keys, outcome.unexpected_keys, strict=True)
    return model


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


@contextmanager
def quiet() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def explained(name: str, what: str) -> Iterator[None]:
    """Replace the libraries' warnings and many kinds of error with one message."""
    try:
        with quiet():
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name}: the {what} did not load ({first_line(error)}). "
            "Check the name or path, and that its files are whole."
        ) from error
