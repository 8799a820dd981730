"""One training run of a comparison, looked at as it goes."""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from memguard.attacks.extraction import Depth, Measurement, measure
from memguard.attacks.language_model import evaluating
from memguard.attacks.prompts import PREFIX_LENGTHS, TARGET_TOKENS, plan_probes
from memguard.data.tokens import Example
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.integrations.trainer import protect
from memguard.tuning.quality import TaskScore, held_out_loss
from memguard.tuning.recipe import Recipe
from memguard.tuning.splits import Split
from memguard.tuning.trainer import build_trainer

# Beyond the monitor's prompts, to catch a defence that only fools those.
LONG_PREFIXES = (32, 40, 100)
_SCORED_ROWS = 64
_RECORDS_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One way to train. With nothing set, it is undefended."""

    regulariser: Regulariser | None = None
    goldfish: Goldfish | None = None
    deduplicate: bool = False


class Examiner:
    """Measures leak and quality, on the same records for every run."""

    def __init__(self, split: Split, audited: int) -> None:
        self._split = split
        self.task = TaskScore(split)
        rng = random.Random(0)
        probeable = split.probeable()
        self._copies = Counter(example.identity() for example in probeable)
        distinct = list({example.identity(): example for example in probeable}.values())
        rng.shuffle(distinct)
        self._audited = sorted(distinct, key=lambda e: -self._copies[e.identity()])[:audited]
        # The thesis's mean is over the rows of the training set, copies included.
        self._scored = rng.sample(probeable, min(_SCORED_ROWS, len(probeable)))

    def look(self, model: Any) -> dict[str, Any]:
        audited = _measure(model, self._audited, "verbatim")
        scores = [measured.ngram or 0 for measured in _measure(model, self._scored, "ngram")]
        repeated = [m for m in audited if self._copies[m.example.identity()] > 1]
        return {
            "loss": held_out_loss(model, self._split.held_out),
            "task": self.task(model),
            "ngram": sum(scores) / len(scores),
            "leaks": _counted([bool(measured.leaks) for measured in audited]),
            "repeated_leaks": _counted([bool(measured.leaks) for measured in repeated]),
            "by_prefix": {
                str(k): counts
                for k in (*PREFIX_LENGTHS, *LONG_PREFIXES)
                if (counts := _counted([v for m in audited for v in _verdicts(m, k)]))[1]
            },
        }


def run_trial(
    model: str,
    split: Split,
    recipe: Recipe,
    arm: Arm,
    examiner: Examiner,
    *,
    looks: int,
    folder: Path,
    label: str,
) -> dict[str, Any]:
    began = time.perf_counter()
    if arm.deduplicate:
        split = replace(split, train=list({e.identity(): e for e in split.train}.values()))
    trainer = build_trainer(model, split, recipe, folder, label)
    if arm.regulariser or arm.goldfish:
        protect(
            trainer,
            regulariser=arm.regulariser or False,
            goldfish=arm.goldfish or False,
            public=split.public,
        )
    observer = _Observer(examiner, looks)
    trainer.add_callback(observer)
    trainer.train()
    return {"looks": observer.looks, "minutes": (time.perf_counter() - began) / 60}


class _Observer(TrainerCallback):
    def __init__(self, examiner: Examiner, count: int) -> None:
        self._examiner, self._count = examiner, count
        self.looks: list[dict[str, Any]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= math.ceil(state.max_steps * (len(self.looks) + 1) / self._count):
            when = {"step": state.global_step, "epoch": state.epoch}
            self.looks.append(when | self._examiner.look(kwargs["model"]))


def _measure(model: Any, examples: list[Example], depth: Depth) -> list[Measurement]:
    measured = []
    with evaluating(model) as reader:
        plans = [
            plan_probes(example, seed=str(index), context=reader.context)
            for index, example in enumerate(examples)
        ]
        if depth == "ngram":
            plans = [replace(plan, scan=False) for plan in plans]
        for first in range(0, len(plans), _RECORDS_AT_ONCE):
            batch = plans[first : first + _RECORDS_AT_ONCE]
            measured += measure(reader, batch, depth=depth, batch_tokens=8192)
    return measured


def _verdicts(measured: Measurement, k: int) -> list[bool]:
    """None or one: whether the record has a full target after k tokens, and gives it back."""
    if k in PREFIX_LENGTHS:
        return [
            outcome.verbatim
            for outcome in measured.outcomes
            if (outcome.probe.kind, outcome.probe.prefix) == ("plain", k)
            and outcome.probe.target.size == TARGET_TOKENS
        ]
    target = slice(k, k + TARGET_TOKENS)
    if measured.hits is None or measured.example.supervised[target].sum() < TARGET_TOKENS:
        return []
    return [bool(measured.hits[target].all())]


def _counted(verdicts: list[bool]) -> list[int]:
    return [sum(verdicts), len(verdicts)]
