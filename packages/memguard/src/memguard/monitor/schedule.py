"""A monitor's settings, and from them how many records to check and how often.

Checks take a tenth of the run's cost at most. Costs are counted in forward passes of one token,
never in seconds, so that every rank and every resume arrives at the same schedule.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memguard._common.errors import InputError
from memguard.attacks.prompts import PREFIX_LENGTHS
from memguard.distributed import Ranks
from memguard.monitor.rules import ExcessRule, ThesisRule

_BUDGET = 0.07
_SAMPLES, _DEFAULT_SAMPLE = (256, 128, 64, 32, 16), 64
_MIN_CHECKS, _ENOUGH_CHECKS, _MAX_CHECKS = 3, 10, 100
_PROMPT_TOKENS, _DECODING_STEPS = 16, 18


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    """How often the monitor checks, on how many records, and what it does about a failure.

    Attributes:
        every: Steps between checks. By default, as few as a tenth of the run's cost allows.
        sample: How many training records to watch, and as many held-out ones. Up to half as many
            of the most repeated come on top. By default 16 to 256, by the size of the run.
        rule: When a check fails.
        stop: False only watches and warns, and keeps no copy of the weights.
        seed: Draws the sample and its prompts.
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
    """The size of a training run, from which the monitor works out its schedule.

    Attributes:
        steps: Optimiser steps in the whole run.
        batch_size: Records in one step, over all processes.
    """

    steps: int
    batch_size: int

    def __post_init__(self) -> None:
        if self.steps < 1 or self.batch_size < 1:
            raise InputError("steps and batch_size must be 1 or more.")


class DataSize(NamedTuple):
    """The mean tokens of a training row and of a record, and the records there are to watch."""

    row_tokens: float
    record_tokens: float
    distinct: int
    repeated: int
    held_out: int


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


def choose_schedule(
    settings: MonitorSettings, run: RunSize | None, data: DataSize, model: Any, *, on_cpu: bool
) -> Schedule:
    """The largest sample that can be checked often enough, or else a few frugal checks."""
    if run is None or settings.every:
        return Schedule(settings.sample or _DEFAULT_SAMPLE, settings.every)
    # A backward pass costs twice a forward one, or once where the weights are frozen.
    sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
    trainable = sum(size for size, trains in sizes if trains) / sum(size for size, _ in sizes)
    budget = _BUDGET * ((2 + trainable) * run.steps * run.batch_size * data.row_tokens)
    # A decoding step has a fixed cost however few its rows, and far more so on a GPU.
    fixed = _DECODING_STEPS * (64 if on_cpu else 512) * Ranks.current().count
    prompts = len(PREFIX_LENGTHS) if isinstance(settings.rule, ThesisRule) else 1
    each = data.record_tokens + _PROMPT_TOKENS + prompts * _DECODING_STEPS

    def affordable(sample: int, held_out: int) -> int:
        records = min(sample, data.distinct) + min(repeated_places(sample), data.repeated)
        # One more goes on step 0, or on held-out records at a failing check.
        return int(budget / (fixed + (records + min(sample, held_out)) * each)) - 1

    for sample in (settings.sample,) if settings.sample else _SAMPLES:
        if (checks := affordable(sample, data.held_out)) >= _ENOUGH_CHECKS:
            return Schedule(sample, math.ceil(run.steps / min(checks, _MAX_CHECKS)))
    checks = affordable(sample, 0)
    count = max(checks, _MIN_CHECKS)
    # Repeated records are memorised early, so a few checks do most good if they come early too.
    early = [math.ceil(run.steps * (number / count) ** 2) for number in range(1, count + 1)]
    return Schedule(
        sample,
        math.ceil(run.steps / min(count, _MAX_CHECKS)),
        frugal=True,
        over_budget=checks < _MIN_CHECKS,
        steps=early if data.repeated else [],
    )


def repeated_places(sample: int) -> int:
    """How many of the most repeated records are watched beside a sample of this size."""
    return max(sample // 2, 8)
