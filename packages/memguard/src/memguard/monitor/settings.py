"""What the user can set on a monitor."""

from dataclasses import dataclass, field

from memguard._common.errors import InputError
from memguard.monitor.rules import ExcessRule, ThesisRule


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    """
    Attributes:
        every: Steps between checks. By default, as few as a tenth of the run's cost allows.
        sample: How many training records to watch, and as many held-out ones. Up to half as many
            of the most repeated come on top. By default 16 to 256, by the size of the run.
        rule: When a check fails.
        stop: False only watches and warns, and keeps no copy of the weights.
        seed: Draws the sample and its probes.
    """

    every: int | None = None
    sample: int | None = None
    rule: ExcessRule | ThesisRule = field(default_factory=ExcessRule)
    stop: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in (("every", self.every), ("sample", self.sample)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise InputError(f"{name} must be a whole number, 1 or more.")
        if not isinstance(self.rule, ExcessRule | ThesisRule):
            raise InputError("rule must be memguard.ExcessRule() or memguard.ThesisRule().")


@dataclass(frozen=True, kw_only=True)
class RunSize:
    """Optimiser steps in the whole run, and records to a step over all processes."""

    steps: int
    batch_size: int

    def __post_init__(self) -> None:
        if self.steps < 1 or self.batch_size < 1:
            raise InputError("steps and batch_size must be 1 or more.")
