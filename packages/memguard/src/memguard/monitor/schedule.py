"""A monitor's settings, and from them how many records to check and how often.

Checks take a tenth of the run's cost at most. Costs are counted in forward passes of one token,
never in seconds, so that every rank and every resume arrives at the same schedule.
"""

import math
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


_BUDGET = 0.07
_SAMPLES = (256, 128, 64, 32, 16)
_DEFAULT_SAMPLE = 64
_MIN_CHECKS, _ENOUGH_CHECKS, _MAX_CHECKS = 3, 10, 100
_DECODING_STEPS = 18
_PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Machine:
    on_cpu: bool
    processes: int
    # A backward pass costs twice a forward one, or once where the weights are frozen.
    trainable_share: float


@dataclass(frozen=True)
class Costs:
    """Tokens of a training row and of a record, and what makes either dearer."""

    row_tokens: float
    record_tokens: float
    distinct: int
    repeated: int
    held_out: int
    probes: int
    machine: Machine

    def training(self, run: RunSize) -> float:
        return (2 + self.machine.trainable_share) * run.steps * run.batch_size * self.row_tokens

    def check(self, records: int) -> float:
        # A decoding step has a fixed cost however few its rows, and far more so on a GPU.
        fixed = _DECODING_STEPS * (64 if self.machine.on_cpu else 512) * self.machine.processes
        each = self.record_tokens + _PROMPT_TOKENS + self.probes * _DECODING_STEPS
        return fixed + records * each


@dataclass(frozen=True)
class Schedule:
    sample: int
    every: int | None
    # In a short run, held-out records are probed only when they could change the verdict.
    frugal: bool = False
    over_budget: bool = False
    # The steps to check in place of every `every`-th, up to the last of them.
    steps: list[int] = field(default_factory=list)

    def is_due(self, step: int) -> bool:
        if self.steps and step <= self.steps[-1]:
            return step in self.steps
        return self.every is not None and step % self.every == 0


def repeated_places(sample: int) -> int:
    return max(sample // 2, 8)


def choose_schedule(settings: MonitorSettings, run: RunSize | None, costs: Costs) -> Schedule:
    if run is None or settings.every:
        return Schedule(settings.sample or _DEFAULT_SAMPLE, settings.every)
    budget = _BUDGET * costs.training(run)

    def affordable(sample: int, *, frugal: bool) -> int:
        records = min(sample, costs.distinct) + min(repeated_places(sample), costs.repeated)
        held_out = 0 if frugal else min(sample, costs.held_out)
        # One more goes on step 0, or on held-out records at a failing check.
        return int(budget / costs.check(records + held_out)) - 1

    def spaced(checks: int) -> int:
        return math.ceil(run.steps / min(max(checks, _MIN_CHECKS), _MAX_CHECKS))

    for sample in (settings.sample,) if settings.sample else _SAMPLES:
        if (checks := affordable(sample, frugal=False)) >= _ENOUGH_CHECKS:
            return Schedule(sample, spaced(checks))
    checks = affordable(sample, frugal=True)
    count = max(checks, _MIN_CHECKS)
    # Repeated records are memorised early, so a few checks do most good if they come early too.
    early = [math.ceil(run.steps * (number / count) ** 2) for number in range(1, count + 1)]
    return Schedule(
        sample,
        spaced(checks),
        frugal=True,
        over_budget=checks < _MIN_CHECKS,
        steps=early if costs.repeated else [],
    )
