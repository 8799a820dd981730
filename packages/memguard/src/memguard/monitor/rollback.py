"""Keeping weights that passed, going back to them, and refusing to save any others."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from memguard._common.errors import InputError
from memguard._common.files import replacing
from memguard.attacks.language_model import core_model
from memguard.distributed import Ranks, is_shard, sharding_of
from memguard.errors import VerdictError


def check_can_restore(model: nn.Module) -> None:
    if (sharding := sharding_of(model)) not in (None, "FSDP2"):
        raise InputError(
            f"The monitor cannot keep or restore weights under {sharding}. Use DDP or FSDP2 "
            "(fsdp_version: 2), or audit the saved checkpoints."
        )


def not_saved(ending: str) -> str:
    return f"Not saved: the run did not end with trained weights that passed. {ending}"


class Snapshots:
    """Copies of the trainable weights, which the main rank keeps in `folder` or in CPU memory."""

    def __init__(self, model: nn.Module, folder: Path | None, *, run: str) -> None:
        self._model, self._folder, self._run, self._ranks = model, folder, run, Ranks.current()
        self._in_memory: dict[int, dict[str, Tensor]] = {}
        self._tracked: set[str] = set()

    def track(self) -> None:
        """Once trainable, always tracked: a reload or a block-wise optimiser may freeze it."""
        self._tracked |= {name for name, w in self._model.named_parameters() if w.requires_grad}

    def weights(self) -> list[Tensor]:
        return list(self._trainable().values())

    def fingerprint(self) -> list[int]:
        """Tells cheaply whether anything has changed this rank's weights."""
        return [_checksum(weight) for weight in self.weights()]

    def save(self, step: int) -> None:
        weights = {}
        for name, weight in self._trainable().items():
            whole = weight.full_tensor() if is_shard(weight) else weight
            if self._ranks.is_main:
                weights[name] = whole.detach().to("cpu", copy=self._folder is None).contiguous()
        self._ranks.on_main(partial(self._store, step, weights))

    def has(self, step: int) -> bool:
        return self._ranks.on_main(
            lambda: self._path(step).exists() if self._folder else step in self._in_memory
        )

    def keep_only(self, steps: Collection[int]) -> None:
        self._in_memory = {step: kept for step, kept in self._in_memory.items() if step in steps}
        if self._folder and self._ranks.is_main:
            stored = set(self._folder.glob(f"{self._run}-step-*.safetensors"))
            for path in stored - set(map(self._path, steps)):
                path.unlink()

    def restore(self, step: int) -> None:
        self.track()
        stored: dict[str, Tensor] = {}
        self._ranks.on_main(lambda: stored.update(self._fetch(step, self._tracked)))
        # After a resume, some of those that were kept may be frozen.
        self._tracked = self._ranks.on_main(lambda: set(stored))
        with torch.no_grad():
            for name, weight in self._trainable().items():
                if self._ranks.is_main:
                    whole = stored[name].to(weight.device, weight.dtype)
                else:
                    whole = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
                if self._ranks.count > 1:
                    dist.broadcast(whole, 0)
                if is_shard(weight):
                    from torch.distributed.tensor import distribute_tensor

                    whole = distribute_tensor(whole, weight.device_mesh, weight.placements)
                weight.copy_(whole)

    def _trainable(self) -> dict[str, Any]:
        self.track()
        return {name: w for name, w in self._model.named_parameters() if name in self._tracked}

    def _path(self, step: int) -> Path:
        return Path(self._folder or "", f"{self._run}-step-{step}.safetensors")

    def _store(self, step: int, weights: dict[str, Tensor]) -> None:
        if self._folder is None:
            self._in_memory[step] = weights
            return
        with replacing(self._path(step)) as temporary:
            save_file(weights, temporary)

    def _fetch(self, step: int, names: set[str]) -> dict[str, Tensor]:
        try:
            weights = load_file(self._path(step)) if self._folder else self._in_memory[step]
        except (OSError, SafetensorError):
            cause = f"{self._path(step)} is missing or damaged"
        else:
            if names <= set(weights):
                return weights
            cause = "some weights were unfrozen since"
        raise InputError(
            f"The loaded weights failed a check, and those of step {step} cannot be restored: "
            f"{cause}. Do not ship this model; audit an earlier checkpoint."
        )


class SaveLock:
    """Makes `save_pretrained` ask first. A model has one at most: the last closed takes over."""

    def __init__(self, model: Any) -> None:
        # merge_and_unload() hands out the model inside an adapter.
        self._models = [m for m in {model, core_model(model)} if hasattr(m, "save_pretrained")]
        self._ask: Callable[[], None] | None = None

    def ask(self) -> None:
        """Raises unless the loaded weights may be saved."""
        if self._ask:
            self._ask()

    def close(self, ask: Callable[[], None]) -> None:
        self._ask = ask
        for model in self._models:
            if save := _locked_save(model):
                save.lock = self
            else:
                model.save_pretrained = _LockedSave(model, self)

    def seal(self, weights: list[Tensor], message: str) -> None:
        """Refuse until training or loading changes `weights`. A cast does not count."""
        sealed = [(weight, weight.dtype, _checksum(weight)) for weight in weights]

        def ask() -> None:
            if all(w.dtype != dtype or _checksum(w) == total for w, dtype, total in sealed):
                raise VerdictError(message)

        self.close(ask)

    def open(self, *, whoever_closed: bool = False) -> None:
        self._ask = None
        for model in self._models:
            if (save := _locked_save(model)) and (whoever_closed or save.lock is self):
                save.remove()

    @contextmanager
    def held_open(self) -> Iterator[None]:
        ask, self._ask = self._ask, None
        try:
            yield
        finally:
            self._ask = ask


class _LockedSave:
    def __init__(self, model: Any, lock: SaveLock) -> None:
        self.lock, self._model = lock, model
        self.__wrapped__ = model.save_pretrained
        self._was_patched = "save_pretrained" in vars(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.lock.ask()
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model must save itself, and not the original."""
        return partial, (type(self._model).save_pretrained, self._model)

    def remove(self) -> None:
        del self._model.save_pretrained
        if self._was_patched:
            self._model.save_pretrained = self.__wrapped__


def _locked_save(model: Any) -> _LockedSave | None:
    save = vars(model).get("save_pretrained")
    return save if isinstance(save, _LockedSave) else None


def _checksum(weight: Any) -> int:
    """Summed as integers, so that no change is lost to rounding."""
    shard = weight.to_local() if is_shard(weight) else weight
    return int(shard.detach().reshape(-1).view(torch.int16).sum(dtype=torch.int32))
