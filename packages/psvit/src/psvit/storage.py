"""A model's folder: config.json and model.safetensors. A run is one, and so is an export."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from psvit._common import files
from psvit._common.devices import resolve_device
from psvit._common.errors import InputError, first_line
from psvit._common.stored import read_json, stamped, to_json
from psvit.checks import check_names
from psvit.model.adapting import adapted_weights
from psvit.model.config import PSViTConfig
from psvit.model.network import PSViT

CONFIG, WEIGHTS, RUN, HISTORY = "config.json", "model.safetensors", "run.json", "history.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def stamped_json(value: Mapping[str, Any]) -> str:
    return to_json(stamped(value, "torch"))


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    files.write_text(path, stamped_json(value))


def write_tensors(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, object]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    files.write_bytes(path, safetensors.torch.save(stored, {k: str(v) for k, v in facts.items()}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}). Copy it again."
        ) from error


def write_config(folder: Path, config: PSViTConfig) -> None:
    write_json(folder / CONFIG, {"model": dataclasses.asdict(config)})


def model_folder(source: str | Path) -> Path:
    """A path, or a hub name, which is downloaded."""
    folder = Path(source)
    folder = folder.parent if folder.name == WEIGHTS else folder
    if not folder.exists() and _HUB_NAME.fullmatch(str(source)) and not folder.parent.exists():
        import huggingface_hub

        try:
            wanted = [CONFIG, WEIGHTS, RUN, HISTORY]
            folder = Path(huggingface_hub.snapshot_download(str(source), allow_patterns=wanted))
        except Exception as error:  # the hub's errors share no base class
            raise InputError(
                f"{source} is not a folder, and the hub did not give it: {first_line(error)}"
            ) from error
    if not (folder / CONFIG).is_file():
        raise InputError(f"{source} is not a psvit run or export: it has no {CONFIG}.")
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{source} has no {WEIGHTS} yet. Run the same `psvit train` to go on.")
    return folder


def read_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / RUN, steps=int, model=dict, recipe=dict, inputs=dict)


def read_run(source: str | Path) -> dict[str, Any]:
    """A run's settings and facts, with its history under `progress` once it has finished."""
    folder = model_folder(source)
    run = read_settings(folder) if (folder / RUN).exists() else {}
    if (folder / HISTORY).exists():
        run["progress"] = read_history(folder / HISTORY)
    return run


def frame_rate(run: Mapping[str, Any], given: float | None) -> float | None:
    """Videos are read at the rate that the model was trained on, unless another is given."""
    return run.get("inputs", {}).get("fps") if given is None else given


def read_history(path: Path) -> dict[str, Any]:
    progress = read_json(path, step=int, seconds=float | int, best_step=int, history=list)
    if not all(isinstance(row, dict) and "step" in row for row in progress["history"]):
        raise InputError(f"{path} is damaged: it has no valid 'history'.")
    return progress


def load(source: str | Path, *, device: str | torch.device = "cpu", **changes: Any) -> PSViT:
    """The best model of a run, an export or a hub name, ready to predict.

    `changes` to its config, such as `image_size`, `context` or `channels=3`, carry it over.
    """
    folder, place = model_folder(source), resolve_device(device)
    settings = read_json(folder / CONFIG, model=dict)["model"]
    check_names(PSViTConfig, settings, f"setting in {folder / CONFIG} called")
    with torch.random.fork_rng(devices=[]):
        model = PSViT(PSViTConfig(**settings))
    weights, _ = read_tensors(folder / WEIGHTS)
    _check_weights(model, weights, folder / WEIGHTS)
    model.load_state_dict(weights)
    if changes:
        check_names(PSViTConfig, changes, "model setting")
        model = adapted(model, dataclasses.replace(model.config, **changes), source)
    return model.to(place).eval()


def adapted(trained: PSViT, config: PSViTConfig, source: object) -> PSViT:
    with torch.random.fork_rng(devices=[]):
        model = PSViT(config)
    weights = adapted_weights(trained, config)
    _check_weights(model, weights, source)
    model.load_state_dict(weights)
    return model


def _check_weights(model: PSViT, weights: Mapping[str, Tensor], source: object) -> None:
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    given = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in wanted | given:
        if wanted.get(name) != given.get(name):
            raise InputError(
                f"{source} does not fit the model: its {name} is {given.get(name, 'missing')}, "
                f"and should be {wanted.get(name, 'absent')}."
            )
