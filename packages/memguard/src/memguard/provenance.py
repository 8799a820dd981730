"""What a result was measured on, and with."""

import hashlib
from importlib import metadata
from typing import Any

import torch

from memguard.version import __version__


def package_versions() -> dict[str, str]:
    versions = {"memguard": __version__}
    for name in ("torch", "transformers", "tokenizers", "accelerate", "peft"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def describe_model(model: Any) -> dict[str, Any]:
    return {
        "name": model.config.name_or_path or None,
        "architecture": model.config.model_type,
        "adapter": hasattr(model, "peft_config"),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": model.device.type,
    }


def model_digest(model: Any) -> bytes:
    """Of the weights, and of the settings that change what they compute."""
    config = {key: value for key, value in model.config.to_dict().items() if key[0] != "_"}
    scalings = [module.scaling for module in model.modules() if hasattr(module, "scaling")]
    settings = repr((sorted(config.items()), scalings)).encode()
    return hashlib.sha256(settings + weights_digest(model)).digest()


def weights_digest(model: Any, *, without: str | None = None) -> bytes:
    """`without` leaves out the weights whose name holds it."""
    digest = hashlib.sha256()
    for name, weight in model.state_dict().items():
        if without and without in name:
            continue
        if isinstance(weight, torch.Tensor) and not weight.is_meta:
            digest.update(name.encode())
            digest.update(
                weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
    return digest.digest()
