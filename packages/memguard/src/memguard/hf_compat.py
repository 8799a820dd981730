"""Working around transformers, peft and bitsandbytes: their logging, errors and quirks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import nn

from memguard.errors import InputError, first_line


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
