"""The `memguard:` block of Axolotl's or LLaMA-Factory's configuration, and a run under it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, get_args

from memguard._common.errors import InputError
from memguard.data.options import public_entries
from memguard.defences.defence import Defences
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import BaseSource, Regulariser
from memguard.distributed import warn
from memguard.errors import VerdictError
from memguard.integrations.callback import MemGuardCallback, protect
from memguard.integrations.trainer import wrap_train
from memguard.monitor.rules import ExcessRule, ThesisRule
from memguard.surrogates import Surrogates

KEY = "memguard"
# Not the 1 of memguard's own verdicts: in these frameworks, that is the status of a crash.
_NO_WEIGHTS_PASSED = 4

_LIMITS = {"max_ngram": float, "max_share": float}
_PARTS: dict[str, dict[str, type]] = {
    "monitor": {"every": int, "sample": int, "stop": bool, "seed": int, "rule": str, **_LIMITS},
    "regulariser": {name: type(default) for name, default in vars(Regulariser()).items()},
    "goldfish": {name: type(default) for name, default in vars(Goldfish()).items()},
    "surrogates": {
        name: str if default is None else type(default)
        for name, default in vars(Surrogates()).items()
    },
}
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a word",
    tuple: "a list",
}


@dataclass(frozen=True)
class Block:
    monitor: MemGuardCallback | None
    defences: Defences
    base: BaseSource
    public: tuple[str, ...]

    @classmethod
    def read(cls, block: Any) -> "Block":
        """The monitor is on unless it is switched off, and so are surrogates beside a defence."""
        if block is None or isinstance(block, bool):
            block = {"monitor": block is not False}
        _check_names(KEY, block, [*_PARTS, "base", "public"])
        monitor, regulariser, goldfish = (
            _settings(name, block.get(name, name == "monitor"))
            for name in ("monitor", "regulariser", "goldfish")
        )
        is_defended = regulariser is not None or goldfish is not None
        surrogates = _settings("surrogates", block.get("surrogates", is_defended))
        base = block.get("base", "auto")
        if base not in get_args(BaseSource):
            raise InputError(f"{KEY}.base must be one of {', '.join(get_args(BaseSource))}.")
        defences = Defences(
            None if regulariser is None else _regulariser(regulariser),
            None if goldfish is None else Goldfish(**goldfish),
            None if surrogates is None else Surrogates(**surrogates),
        )
        public = public_entries(block.get("public") or (), f"{KEY}.public")
        callback = None if monitor is None else _monitor(**monitor, public=public)
        return cls(callback, defences, base, public)

    def __bool__(self) -> bool:
        return bool(self.monitor or self.defences)

    @property
    def rolls_back(self) -> bool:
        return self.monitor is not None and self.monitor.settings.stop

    def refuse(self, problems: Mapping[str, object]) -> None:
        """Raises with each reason whose value is true, unless everything is switched off."""
        if self and (found := [problem for problem, applies in problems.items() if applies]):
            raise InputError(f"memguard cannot guard this run: {'; '.join(found)}.")

    def attach(self, trainer: Any) -> None:
        """Waits for `train()`, since frameworks go on changing the trainer and its model."""
        wrap_train(trainer, partial(self._run, trainer))

    def _run(self, trainer: Any, train: Callable[[], Any]) -> Any:
        parts = {"monitor": self.monitor, **vars(self.defences)}
        warn(f"Switched on: {', '.join(name for name, part in parts.items() if part)}.")
        if self.defences:
            chosen: dict[str, Any] = {
                name: one or False for name, one in vars(self.defences).items()
            }
            protect(trainer, **chosen, public=self.public, base=self.base)
        try:
            result = train()
        except VerdictError as error:  # one of the framework's callbacks tried to save
            if self.monitor is None or all(check.passed for check in self.monitor.history):
                raise
            _exit(str(error))
        if self.monitor:
            if (outcome := self.monitor.outcome) is None:
                raise InputError(
                    "This trainer never called the monitor, so its weights are unchecked. "
                    "Audit them."
                )
            warn(f"Outcome: {outcome.message}")
            if self.rolls_back and not outcome.passed:
                _exit("No model was saved.")
        return result


def _exit(message: str) -> NoReturn:
    """Before the framework saves. Every rank gets here, so none is left waiting."""
    warn(f"{message} Exiting with status {_NO_WEIGHTS_PASSED}.")
    raise SystemExit(_NO_WEIGHTS_PASSED)


def _monitor(rule: str = "excess", **settings: Any) -> MemGuardCallback:
    limits = {name: settings.pop(name) for name in _LIMITS if name in settings}
    if rule not in ("excess", "thesis"):
        raise InputError(f"{KEY}.monitor.rule must be excess or thesis.")
    if rule == "thesis" and "max_share" in limits:
        raise InputError(f"{KEY}.monitor.max_share belongs to the excess rule. Remove it.")
    chosen = ExcessRule(**limits) if rule == "excess" else ThesisRule(**limits)
    return MemGuardCallback(rule=chosen, **settings)


def _regulariser(settings: dict[str, Any]) -> Regulariser:
    """Each scale has defaults of its own."""
    defaults = Regulariser.thesis() if settings.get("scale") == "probability" else Regulariser()
    return replace(defaults, **settings)


def _settings(part: str, given: Any) -> dict[str, Any] | None:
    """None if the part is off."""
    if isinstance(given, bool):
        return {} if given else None
    place, kinds = f"{KEY}.{part}", _PARTS[part]
    _check_names(place, given, list(kinds))
    return {name: _typed(f"{place}.{name}", value, kinds[name]) for name, value in given.items()}


def _check_names(place: str, given: object, known: list[str]) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{place} must be true, false, or a block with {', '.join(known)}.")
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"{place} has no setting {unknown[0]!r}. It has: {', '.join(known)}.")


def _typed(place: str, value: Any, kind: type) -> Any:
    if kind is float and type(value) in (int, str):  # PyYAML reads 1e-2 as text
        with contextlib.suppress(ValueError):
            value = float(value)
    if kind is tuple and isinstance(value, list):
        value = tuple(value)
    if type(value) is not kind:
        raise InputError(f"{place} must be {_KINDS[kind]}.")
    return value
