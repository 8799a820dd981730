"""Working around the training libraries: every difference between their versions, and quirks."""

import importlib.util
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn

from memguard._common.errors import InputError, failed_import, first_line, require

# Mixed precision, as accelerate and Lightning name it.
AUTOCAST_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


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
        if failure := failed_import(error):
            raise InputError(f"{name}: the {what} did not load. {failure}") from error
        raise InputError(
            f"{name}: the {what} did not load ({first_line(error)}). "
            "Check the name or path, and that its files are whole."
        ) from error


def refuse_unloaded(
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


def model_classes(config: Any) -> list[Any]:
    """The auto classes that load this model. A multimodal one's text side comes first."""
    mappings = {
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.AutoModelForMultimodalLM: transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    }
    known = [kind for kind, mapping in mappings.items() if type(config) in mapping]
    return known or [transformers.AutoModelForCausalLM]


def empty_model(kind: Any, config: Any) -> Any:
    """With no weights. In transformers 5.6 only from_pretrained picks the text side's config."""
    text, chosen = config.get_text_config(), kind._model_mapping.get(type(config), None)
    is_text_side = getattr(chosen, "config_class", None) is type(text)
    with torch.device("meta"):
        return kind.from_config(text if is_text_side else config)


def adapter_layers(model: nn.Module) -> list[Any]:
    """The modules that peft put into a model: adapted layers, and wrappers of retrained ones."""
    if not hasattr(model, "peft_config"):
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    kinds = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    return [module for module in model.modules() if isinstance(module, kinds)]


def forbid_repacking(model: nn.Module) -> None:
    """Call before any pass in eval mode.

    On a CPU with AVX512-BF16, that pass would repack the weights for good, for a kernel that has
    no backward pass. Training would go on with no error and wrong gradients.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def lightning_callback() -> Any:
    """Lightning's base class, from `pytorch_lightning` where only that older name is installed."""
    find = importlib.util.find_spec
    is_older = find("pytorch_lightning") and not find("lightning")
    package = "pytorch_lightning" if is_older else "lightning.pytorch"
    return require(package, "LightningGuard").Callback


def autocasting(model: Any, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Training's mixed precision, which the libraries apply only to their own forward passes.

    Outside it FlashAttention refuses float32 weights, and the starting model's probabilities would
    differ from training's by rounding alone.
    """
    if dtype is None:
        return nullcontext()
    # The cache would hold a second copy of the weights, and a stale one after a rollback.
    return torch.autocast(device_type(model), dtype, cache_enabled=False)


def autocast_now(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def device_type(model: nn.Module) -> str:
    return next(weight.device.type for weight in model.parameters() if not weight.is_meta)


@contextmanager
def reloadable_checkpoints(model: Any) -> Iterator[None]:
    """Some weights are saved under older names (GPT-NeoX's head), which a resume would skip."""
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained


def older_weight_names(model: Any) -> Any:
    """The `key_mapping` that an adapter needs, where transformers keeps one on the model."""
    return getattr(model, "_checkpoint_conversion_mapping", None)


def training_chat_template(template: str) -> str | None:
    """The variant that trl swaps in for `assistant_only_loss`, and does not save."""
    try:
        from trl.chat_template_utils import get_training_chat_template

        holder: Any = SimpleNamespace(chat_template=template)
        return get_training_chat_template(holder)
    except Exception:  # trl is absent, or older, or has none for this template
        return None
