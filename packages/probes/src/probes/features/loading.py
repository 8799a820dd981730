"""Loading a Hugging Face model, its tokenizer or a PEFT adapter, whole or not at all."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from probes._common.errors import InputError, first_line, require
from probes._common.stored import reading

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
# An adapter's weights are named after the class that it was trained on.
_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_HEAD = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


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
    if not _is_named(place):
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


def load_tokenizer(name: str, base: str | None) -> Any:
    """An adapter that was saved without one takes its `base`'s."""
    folder = Path(name)
    if folder.is_dir():
        # A Trainer often leaves the tokenizer above its checkpoints. Given no files at all,
        # transformers builds an empty tokenizer.
        places = [folder, *[folder.resolve().parent] * folder.name.startswith("checkpoint-")]
        found = [p for p in places if any(any(p.glob(pattern)) for pattern in _TOKENIZER_FILES)]
        if not found and not base:
            raise InputError(f"{name} has no tokenizer. Save one there with save_pretrained.")
        name = str(found[0] if found else base)
    elif base and not _find_file(name, "tokenizer_config.json"):
        name = base
    return load(transformers.AutoTokenizer, name, "tokenizer")


def load_weights(kind: Any, name: str, *, new_head: bool = False, **options: Any) -> Any:
    """Refuse a checkpoint with gaps, which transformers would fill at random."""
    # Or on a GPU it may fetch code from the hub, and fail where there is no network.
    options["use_kernels"] = False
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


def adapter_base(name: str) -> str | None:
    """What `name` was trained on, if it is a PEFT adapter."""
    if (file := _find_file(name, "adapter_config.json")) is None:
        return None
    with reading(file, "an adapter's config"):
        base = json.loads(file.read_bytes()).get("base_model_name_or_path")
    if not base or (Path(base).is_absolute() and not Path(base).exists()):
        raise InputError(
            f"{name}: the adapter's base model ({base or 'not named'}) cannot be found. "
            "Set base_model_name_or_path in its adapter_config.json."
        )
    return str(base)


def load_adapter(name: str, base: str, dtype: Any) -> Any:
    """The adapter on its base, and not merged, so that it computes what it did in training."""
    peft = require("peft", f"Loading the adapter {name}")
    place, revision = split_revision(name)
    try:
        config = peft.PeftConfig.from_pretrained(place, revision=revision)
        saved = peft.load_peft_weights(place, "cpu", revision=revision)
        named = (config.auto_mapping or {}).get("base_model_class", "AutoModel")
        kind = getattr(transformers, _CLASS_OF_TASK.get(config.task_type, named))
        heads = [len(saved[key]) for key in saved if _HEAD.search(key)]
        head = {"num_labels": heads[0]} if heads else {}
        model = load_weights(kind, base, new_head=True, dtype=dtype, **head)
        _match_vocabulary(model, saved)
        config.inference_mode = True
        model = peft.get_peft_model(model, config)
        outcome = model.load_adapter(place, "default", torch_device="cpu", revision=revision)
    except InputError:
        raise
    except Exception as error:  # as in `load`
        raise InputError(f"{name}: cannot load it on {base} ({first_line(error)}).") from error
    # With a resized table peft saves some weights twice, and reads only one of the two.
    known = {k.replace(".default", "") for k, _ in model.named_parameters(remove_duplicate=False)}
    if gaps := sorted({*outcome.missing_keys, *(set(outcome.unexpected_keys) - known)}):
        raise InputError(
            f"{name}: {len(gaps)} weights do not fit {base}, such as {gaps[0]}. "
            "Check base_model_name_or_path in its adapter_config.json."
        )
    return model


def _match_vocabulary(model: Any, saved: dict[str, Any]) -> None:
    """Training that added tokens saved the whole table of embeddings."""
    table = model.get_input_embeddings()
    path = next(path for path, part in model.named_modules() if part is table)
    key = re.compile(rf"\.{re.escape(path)}\.(base_layer\.|token_adapter\.base_layer\.)?weight$")
    for rows in {len(saved[name]) for name in saved if key.search(name)} - {len(table.weight)}:
        model.resize_token_embeddings(rows, mean_resizing=False)


def _find_file(name: str, file: str) -> Path | None:
    """If the model itself cannot be found, loading its config says so."""
    place, revision = split_revision(name)
    with suppress(OSError, ValueError):
        if _is_named(place) and (path := cached_file(place, file, revision=revision)):
            return Path(path)
    return None


def _is_named(place: str) -> bool:
    return Path(place).exists() or bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", place))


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
