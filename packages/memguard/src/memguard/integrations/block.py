"""The `memguard:` block of a training configuration."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, get_args

from memguard._common.errors import InputError
from memguard.data.options import checked
from memguard.defences.base import BaseSource
from memguard.defences.choice import Choice
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.errors import VerdictError
from memguard.integrations.trainer import MemGuardCallback, protect
from memguard.monitor.messages import warn
from memguard.monitor.rules import ExcessRule, Outcome, ThesisRule

KEY = "memguard"
# Not the 1 of memguard's own verdicts: in these frameworks, that is the status of a crash.
NO_WEIGHTS_PASSED = 4

_OPTIONS: dict[str, dict[str, type]] = {
    "monitor": {
        "every": int,
        "sample": int,
        "stop": bool,
        "seed": int,
        "rule": str,
        "max_ngram": float,
        "max_share": float,
    },
    "regulariser": {
        "scale": str,
        "sizes": tuple,
        "threshold": float,
        "strength": float,
        "two_sided": bool,
    },
    "goldfish": {"k": int, "context": int},
}
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a word",
    tuple: "a list such as [8]",
}


@dataclass(frozen=True)
class Block:
    monitor: MemGuardCallback | None
    choice: Choice
    base: BaseSource
    public: tuple[str, ...] = ()

    @classmethod
    def read(cls, block: Any) -> "Block":
        """The monitor is on unless it is switched off; a defence only if it is switched on."""
        given = {} if block is None or block is True else block
        if given is False:
            given = {"monitor": False}
        if not isinstance(given, Mapping):
            raise InputError(f"{KEY} must be true, false, or a block with {', '.join(_OPTIONS)}.")
        _check_names(KEY, given, [*_OPTIONS, "base", "public"])
        monitor, regulariser, goldfish = (
            _section(name, given.get(name, name == "monitor")) for name in _OPTIONS
        )
        base = given.get("base", "auto")
        if base not in get_args(BaseSource):
            raise InputError(f"{KEY}.base must be one of {', '.join(get_args(BaseSource))}.")
        choice = Choice(
            None if regulariser is None else _regulariser(regulariser),
            None if goldfish is None else Goldfish(**goldfish),
        )
        public = checked(given.get("public") or (), f"{KEY}.public")
        watcher = None if monitor is None else _monitor(**monitor, public=public)
        return cls(watcher, choice, base, public)

    def __bool__(self) -> bool:
        return bool(self.monitor or self.choice)

    @property
    def rolls_back(self) -> bool:
        return self.monitor is not None and self.monitor.settings.stop

    def attach(self, trainer: Any) -> None:
        """Waits for `train()`, since frameworks go on changing the trainer and its model."""
        train, choice = trainer.train, self.choice

        def protected(*args: Any, **kwargs: Any) -> Any:
            trainer.train = train
            parts = {"monitor": self.monitor, **vars(choice)}
            warn(f"Switched on: {', '.join(name for name, part in parts.items() if part)}.")
            if choice:
                protect(
                    trainer,
                    regulariser=choice.regulariser or False,
                    goldfish=choice.goldfish or False,
                    public=self.public,
                    base=self.base,
                )
            try:
                result = train(*args, **kwargs)
            except VerdictError as error:  # one of the framework's callbacks tried to save
                if self.monitor is None or all(check.passed for check in self.monitor.history):
                    raise
                _end(str(error))
            if self.monitor:
                outcome = _outcome(self.monitor)
                warn(f"Outcome: {outcome.message}")
                if self.rolls_back and not outcome.passed:
                    _end("No model was saved.")
            return result

        trainer.train = protected


def refuse(problems: Mapping[str, object]) -> None:
    """Raises with each reason whose value is true."""
    if found := [problem for problem, applies in problems.items() if applies]:
        raise InputError(f"memguard cannot guard this run: {'; '.join(found)}.")


def _end(message: str) -> NoReturn:
    """Before the framework saves. Every rank gets here, so none is left waiting."""
    warn(f"{message} Exiting with status {NO_WEIGHTS_PASSED}.")
    raise SystemExit(NO_WEIGHTS_PASSED)


def _outcome(monitor: MemGuardCallback) -> Outcome:
    if monitor.outcome is None:
        raise InputError(
            "This trainer never called the monitor, so its weights are unchecked. Audit them."
        )
    return monitor.outcome


def _monitor(rule: str = "excess", **options: Any) -> MemGuardCallback:
    limits = {name: options.pop(name) for name in ("max_ngram", "max_share") if name in options}
    if rule not in ("excess", "thesis"):
        raise InputError(f"{KEY}.monitor.rule must be excess or thesis.")
    if rule == "thesis" and "max_share" in limits:
        raise InputError(f"{KEY}.monitor.max_share belongs to the excess rule. Remove it.")
    chosen = ExcessRule(**limits) if rule == "excess" else ThesisRule(**limits)
    return MemGuardCallback(rule=chosen, **options)


def _regulariser(options: dict[str, Any]) -> Regulariser:
    """Each scale has defaults of its own."""
    defaults = Regulariser.thesis() if options.get("scale") == "probability" else Regulariser()
    return Regulariser(**vars(defaults) | options)


def _section(name: str, value: Any) -> dict[str, Any] | None:
    """A part's options, or None if it is off."""
    if isinstance(value, bool):
        return {} if value else None
    place, kinds = f"{KEY}.{name}", _OPTIONS[name]
    if not isinstance(value, Mapping):
        raise InputError(f"{place} must be true, false, or a block with {', '.join(kinds)}.")
    _check_names(place, value, kinds)
    return {key: _typed(f"{place}.{key}", one, kinds[key]) for key, one in value.items()}


def _check_names(place: str, given: Mapping[Any, Any], known: Collection[str]) -> None:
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
