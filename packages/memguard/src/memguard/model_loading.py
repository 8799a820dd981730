"""Loading a model from a hub name, a folder, a checkpoint or an adapter, and finding its base."""

import json
import re
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.peft_utils import find_adapter_config_file

from memguard._common.devices import resolve_device
from memguard._common.errors import InputError, require
from memguard._common.files import write_text, writing
from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard.adapters import VOCABULARY, SavedAdapter, find_file
from memguard.attacks.language_model import check_causal, context_length, unwrapped
from memguard.form import Form
from memguard.hf_compat import adapter_layers, explained, model_classes, quiet, refuse_unloaded
from memguard.provenance import MERGED, checksums, stored_hashes, weight_files

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_DTYPES = ("float32", "float64", "bfloat16", "float16")
_SHORT_NAMES = dict(zip(("fp32", "fp64", "bf16", "fp16"), _DTYPES, strict=True))
_TRACES_OF_TRAINING = ("adapter_config.json", "training_args.bin", "trainer_state.json")
_ORIGIN = "memguard_origin"
_BASE_FILE = "memguard_base.json"


def load_model(
    model: str | Path, *, dtype: str = "auto", device: str = "auto", form: Form | None = None
) -> Any:
    """Load a causal language model, and refuse one whose weights did not all load.

    Args:
        model: A hub name, or the folder of a model, a checkpoint or a PEFT adapter.
        dtype: float32, float64, bfloat16 or float16. "auto" is float32 on a CPU, and the
            checkpoint's own precision elsewhere.
        device: Such as "cpu" or "cuda:0". "auto" takes a GPU if there is one.
        form: Whether to merge an adapter, quantise the weights or spread them over devices.

    Returns:
        The model in eval mode, with any adapter on its base.

    Raises:
        InputError: If the model is not found or not causal, or its weights do not fit it.
    """
    name, form, target = _located(model), form or Form(), resolve_device(device)
    if (dtype := _SHORT_NAMES.get(dtype, dtype)) not in ("auto", *_DTYPES):
        raise InputError(f"--dtype must be one of auto, {', '.join(_DTYPES)}.")
    if dtype == "auto" and target.type == "cpu":
        dtype = "float32"
    base = _adapter_base(name, form.adapter_base)
    if not base and (form.merge or form.adapter_base):
        raise InputError(f"{name} is no adapter. Leave out --merge and --adapter-base.")
    loaded = _assembled(name, base, form, getattr(torch, dtype, "auto"), target).eval()
    setattr(loaded, _ORIGIN, (name, _state(loaded, name)))
    return loaded


def _assembled(
    name: str, base: str | None, form: Form, dtype: torch.dtype | str, device: torch.device
) -> Any:
    """`name` is an adapter if it has a `base`."""
    # What from_pretrained needs to quantise or spread a model.
    placing: dict[str, Any] = {}
    if form.quantize:
        require("bitsandbytes", "--quantize")
        placing = {"quantize": form.quantize, "device_map": {"": device}}
    if form.device_map:
        placing |= {"device_map": form.device_map, "max_memory": form.max_memory}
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


def _load_whole(
    name: str, kind: Any, dtype: torch.dtype | str, quantize: str | None = None, **placing: Any
) -> Any:
    with explained(name, "model"):
        config = AutoConfig.from_pretrained(name)
        check_causal(config, name)
        if quantize:
            placing["quantization_config"] = _quantization(quantize, config, dtype, name)
        loaded: Any = (kind or model_classes(config)[0]).from_pretrained(
            name,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # or on a GPU it may fetch code from the hub, and fail without it
            **placing,
        )
    model, outcome = loaded
    missing = [*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])]
    refuse_unloaded(name, missing, unexpected := list(outcome["unexpected_keys"]))
    # Old checkpoints hold spare buffers, and some hold extra heads. Adapters and layers matter.
    has_spare_layers = getattr(model.config, "num_nextn_predict_layers", 0)
    own = model.state_dict() if unexpected and not has_spare_layers else {}
    layers = [key for key in unexpected if re.sub(r"\.\d+\.", ".0.", key, count=1) in own]
    refuse_unloaded(name, [], {*layers, *(k for k in unexpected if "lora_" in k)}, strict=True)
    return model


def _quantization(kind: str, config: Any, dtype: torch.dtype | str, name: str) -> Any:
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantised already. Leave out --quantize.")
    settings: Any = transformers.BitsAndBytesConfig
    if kind == "int8":
        return settings(load_in_8bit=True)
    compute = (config.dtype or torch.float32) if dtype == "auto" else dtype
    return settings(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=compute)


def load_tokenizer(model: str | Path, *, adapter_base: str | None = None) -> Any:
    """Load the tokenizer saved with a model, else with its run's folder, else with its base.

    Args:
        model: A hub name, or the folder of a model, a checkpoint or a PEFT adapter.
        adapter_base: The adapter's base model, in place of the one that it names.

    Returns:
        The tokenizer.

    Raises:
        InputError: If there is none, or the base's lacks tokens that the adapter added.
    """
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
        # From a place with no tokenizer files, transformers builds an empty tokenizer.
        if Path(place).is_dir():
            if not any((Path(place) / file).exists() for file in _TOKENIZER_FILES):
                continue
        elif place == name and base and not find_file(place, "tokenizer_config.json", "tokenizer"):
            continue
        with explained(place, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(place)
        if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1:
            if place == base:
                SavedAdapter(name, place).vocabulary.check(tokenizer, name, may_be_padded=False)
            return tokenizer
    return None


def loaded_from(model: Any) -> str | None:
    """The folder or hub name that `load_model` read, unless either side has changed since."""
    if not isinstance(model, torch.nn.Module):
        return None
    model = unwrapped(model)
    name, state = vars(model).get(_ORIGIN, (None, None))
    return name if name and state == _state(model, name) else None


def _state(model: Any, name: str) -> tuple[object, ...]:
    stats = {path.name: path.stat() for path in weight_files(Path(name))}
    files = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
    switches = [
        repr((layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)))
        for layer in adapter_layers(model)
    ]
    return files, switches, checksums(model)


def save_base(base: str, model_folder: Path) -> None:
    """Record beside a fine-tune's weights which model it started from."""
    if (folder := Path(base).expanduser()).is_dir():
        base = str(folder.absolute())
    record = {"format_version": FORMAT_VERSION, "base": base}
    record["files"] = stored_hashes(Path(base), None)
    write_text(model_folder / _BASE_FILE, json.dumps(record, indent=1))


def recorded_base(model: str | Path, adapter_base: str | None = None) -> str | None:
    """An adapter's base, or what `memguard finetune` started from, if it is still to be had."""
    try:
        name = _located(model)
        base = _adapter_base(name, adapter_base)
        if base is None:
            with read_stored(Path(name, _BASE_FILE), _BASE_FILE, "a base's record") as record:
                base = str(record["base"])
                # Other weights at that path may have been trained on the very records.
                if stored_hashes(Path(base), None) != record["files"]:
                    return None
        load_context_length(base)
    except InputError:
        return None
    return base


def is_adapter(model: str | Path) -> bool:
    with explained(name := _located(model), "model"):
        return find_adapter_config_file(name) is not None


def is_fine_tuned(base: str) -> bool:
    """Whether its folder shows that it is someone's fine-tune, which may know the records."""
    folder = Path(base).expanduser()
    return folder.is_dir() and (
        folder.resolve().name.startswith("checkpoint-")
        or any(
            any(folder.glob(trace))
            for trace in (*_TRACES_OF_TRAINING, "checkpoint-*", "*memguard*")
        )
    )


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
