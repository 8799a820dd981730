"""A model's `save_pretrained`, which `push_to_hub` calls too, made to ask first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from memguard.attacks.language_model import core_model
from memguard.errors import VerdictError
from memguard.monitor.snapshots import checksum


class SaveLock:
    """A model has one at most: the latest to be closed takes over."""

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
        sealed = [(weight, weight.dtype, checksum(weight)) for weight in weights]

        def ask() -> None:
            if all(w.dtype != dtype or checksum(w) == total for w, dtype, total in sealed):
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
