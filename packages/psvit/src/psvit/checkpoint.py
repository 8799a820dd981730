"""A model's folder: its config and weights and, in a run, the state that training resumes from."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from psvit._common import files
from psvit._common.devices import resolve_device
from psvit._common.errors import InputError, first_line, note
from psvit._common.output import OutputFolder, check_outside_exports
from psvit._common.stored import read_json, stamped, to_json
from psvit.config import PSViTConfig, check_names, stem_ages
from psvit.model import PSViT

CONFIG, WEIGHTS, RUN, HISTORY = "config.json", "model.safetensors", "run.json", "history.json"
LOGS, METRICS, PAGE = "tensorboard", "metrics.json", "index.html"
_STATE, _EARLIER_STATE = "resume.safetensors", "resume-before.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# These change how fast a run goes, not where it ends, so a resume may change them.
_INCIDENTAL = ("accumulation", "activation_checkpointing", "compile", "workers", "backend")


def load(source: str | Path, *, device: str | torch.device = "cpu", **changes: Any) -> PSViT:
    """Return the best model of a run, ready to predict.

    Args:
        source: A run's folder, an export, or the name of an export on the Hugging Face Hub.
        device: Where to put the model.
        **changes: Carry the weights to another `image_size` or `context`, or to `channels=3`.

    Raises:
        InputError: If the folder is missing or damaged, or the weights do not fit the changes.
    """
    folder, place = model_folder(source), resolve_device(device)
    settings = read_json(folder / CONFIG, model=dict)["model"]
    check_names(settings, f"setting in {folder / CONFIG} called", PSViTConfig)
    model = _built(PSViTConfig(**settings), read_tensors(folder / WEIGHTS)[0], folder / WEIGHTS)
    if changes:
        check_names(changes, "model setting", PSViTConfig)
        model = adapted(model, replace(model.config, **changes), source)
    return model.to(place).eval()


def read_run(source: str | Path) -> dict[str, Any]:
    """Return a run's settings and stored facts, with its history under `progress` once finished.

    Args:
        source: A run's folder, an export, or the name of an export on the Hugging Face Hub.

    Raises:
        InputError: If the folder is missing or damaged.
    """
    folder = model_folder(source)
    run = _read_settings(folder) if (folder / RUN).exists() else {}
    return run | ({"progress": _read_history(folder)} if (folder / HISTORY).exists() else {})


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
            problem = f"{source} is not a folder, and the hub did not give it: {first_line(error)}"
            raise InputError(problem) from error
    if not (folder / CONFIG).is_file():
        raise InputError(f"{source} is not a psvit run or export: it has no {CONFIG}.")
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{source} has no {WEIGHTS} yet. Run the same `psvit train` to go on.")
    return folder


def frame_rate(run: Mapping[str, Any], given: float | None) -> float | None:
    """Videos are read at the rate that the model was trained on, unless another is given."""
    return run.get("inputs", {}).get("fps") if given is None else given


def adapted(trained: PSViT, config: PSViTConfig, source: object) -> PSViT:
    """The trained weights at another frame size, context or number of channels."""
    old, weights = trained.config, dict(trained.state_dict())
    for name, before, after in (
        ("positions.space", old.grid(), config.grid()),
        ("positions.time", (old.context, 1), (config.context, 1)),
    ):
        if name in weights and before != after:
            table = weights[name].T.reshape(1, -1, *before)
            stretched = torch.nn.functional.interpolate(table, after, mode="bilinear")
            weights[name] = stretched[0].flatten(1).T
    if min(old.sprites, 2) != min(config.sprites, 2):
        raise InputError(
            f"{source} has sprites={old.sprites}. A model cannot move between patches, one sprite "
            "and several. Train a new one."
        )
    if old.sprites:
        zoom = (max(config.size) - 1) / (max(old.size) - 1)
        for name in ("motion.speed", "motion.acceleration", "motion.sizes"):
            weights[name] = weights[name] * zoom
        for name in ("sprites.bounds", "sprites.patterns"):
            resized = torch.nn.functional.interpolate(weights[name], config.size, mode="bilinear")
            weights[name] = resized.repeat(1, max(1, config.channels // old.channels), 1, 1)
        for name in ("mean", "std"):
            weights[name] = weights[name].repeat(max(1, config.channels // old.channels), 1, 1)
    elif (old.channels, config.channels) == (1, 3) and old.output == "sigmoid":
        # The same function on grey frames, from which colour can be learnt.
        first = "embed.first.weight" if old.stem_filters else "embed.weight"
        embed = weights[first].unflatten(1, (len(stem_ages(old)), 1, -1))
        weights[first] = torch.cat([embed] * 3, dim=2).flatten(1, 3) / 3
        outputs = {"head.weight", "head.bias"}
        if old.stencil_filters:
            outputs = {"stencil.proj.weight", "stencil.change_std"}
            for name in ("stencil.values.weight", "stencil.surroundings.weight"):
                weights[name] = weights[name].repeat_interleave(3, dim=1) / 3
            weights["stencil.whitening"] = weights["stencil.whitening"].repeat_interleave(3, dim=0)
            weights["stencil.mirror"] = weights["stencil.mirror"].repeat_interleave(3, dim=1)
        for name in weights.keys() & {*outputs, "mean", "std", "skip_gain"}:
            weights[name] = torch.cat([weights[name]] * 3)
    return _built(config, weights, source)


def _built(config: PSViTConfig, weights: Mapping[str, Tensor], source: object) -> PSViT:
    with torch.random.fork_rng(devices=[]):
        model = PSViT(config)
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    given = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in wanted | given:
        if wanted.get(name) != given.get(name):
            raise InputError(
                f"{source} does not fit the model: its {name} is {given.get(name, 'missing')}, "
                f"and should be {wanted.get(name, 'absent')}."
            )
    model.load_state_dict(weights)
    return model


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float | None = None
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation


class RunFolder:
    """The folder of a run that is being trained."""

    def __init__(self, path: str | Path, *, overwrite: bool) -> None:
        self.path, self._overwrite = Path(path).expanduser(), overwrite
        check_outside_exports(self.path.resolve().parent)
        results = CONFIG, WEIGHTS, RUN, HISTORY, LOGS, _STATE, _EARLIER_STATE
        may_use = overwrite or (self.path / RUN).exists()
        self.output = OutputFolder(self.path, "train", results, overwrite=may_use)

    def settings(self) -> dict[str, Any]:
        """Those of the run that is here, if there is one."""
        return _read_settings(self.path) if (self.path / RUN).exists() else {}

    def resumable(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """The run that is here, if it is to be resumed."""
        if self._overwrite or not (stored := self.settings()):
            return None
        if stored.get("is_export"):
            raise InputError(
                f"{self.path} is an export, which cannot be resumed. To train it further, give it "
                "as --init, and choose another --out."
            )
        # A setting that an earlier psvit did not have was then as its default is.
        earlier = stored | {"model": asdict(PSViTConfig()) | stored["model"]}
        if changes := list(_changes(*json.loads(json.dumps([settings, earlier])))):
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. Use those to "
                "resume it, choose another --out, or pass --overwrite to move it aside."
            )
        return stored

    def start(self, facts: Mapping[str, Any]) -> None:
        self.output.move_aside()
        self.write_json(RUN, facts)

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        files.write_text(self.path / name, stamped_json(value))

    def save_state(self, state: Mapping[str, Tensor], progress: Progress) -> None:
        """The state before is kept, in case a disk loses this one."""
        with files.writing(self.path), suppress(FileNotFoundError):
            (self.path / _STATE).replace(self.path / _EARLIER_STATE)
        write_tensors(self.path / _STATE, state, {"progress": json.dumps(asdict(progress))})

    def read_state(self) -> tuple[dict[str, Tensor], Progress]:
        """Both are empty where nothing has been saved."""
        damage = None
        for path in filter(Path.exists, (self.path / _STATE, self.path / _EARLIER_STATE)):
            try:
                state, facts = read_tensors(path)
            except InputError as error:
                damage = damage or error
                continue
            progress = Progress(**json.loads(facts["progress"]))
            if damage:
                note(f"{_STATE} is damaged, so the run goes on from step {progress.step:,}.")
                (self.path / _STATE).unlink(missing_ok=True)
            return state, progress
        if damage:
            raise InputError(f"{damage} Or pass --overwrite to start again.")
        return {}, Progress()

    def finish(self, progress: Progress) -> None:
        self.write_json(HISTORY, asdict(progress))
        (self.path / _EARLIER_STATE).unlink(missing_ok=True)

    def finished(self) -> Progress | None:
        """A finished run needs no state, and its owner may have deleted that to save space."""
        if not all((self.path / name).exists() for name in (HISTORY, WEIGHTS)):
            return None
        stored = _read_history(self.path)
        return Progress(**{name: stored[name] for name in asdict(Progress()) if name in stored})


def _changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> Iterator[str]:
    for name, now in new.items():
        was = old.get(name, now)  # a setting that an older psvit did not have
        if isinstance(now, dict) and isinstance(was, dict):
            yield from _changes(now, was)
        elif now != was and name not in _INCIDENTAL:
            is_hash = isinstance(now, str) and len(now) == 64
            yield f"the {name} changed" if is_hash else f"{name} was {was}, now {now}"


def _read_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / RUN, steps=int, model=dict, recipe=dict, inputs=dict)


def _read_history(folder: Path) -> dict[str, Any]:
    stored = read_json(folder / HISTORY, step=int, seconds=float | int, best_step=int, history=list)
    if not all(isinstance(row, dict) and "step" in row for row in stored["history"]):
        raise InputError(f"{folder / HISTORY} is damaged: it has no valid 'history'.")
    return stored


def stamped_json(value: Mapping[str, Any]) -> str:
    return to_json(stamped(value, "torch"))


def write_tensors(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, object]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    files.write_bytes(path, safetensors.torch.save(stored, {k: str(v) for k, v in facts.items()}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        problem = f"{path} is truncated or damaged ({first_line(error)}). Copy it again."
        raise InputError(problem) from error
