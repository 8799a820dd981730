"""From a training set to the schedule and the watchlist."""

import itertools
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from memguard._common.errors import InputError
from memguard.attacks.prompts import MIN_TARGET_TOKENS, PREFIX_LENGTHS
from memguard.data.tokens import Example
from memguard.monitor.pool import gather
from memguard.monitor.repetition import Repetition
from memguard.monitor.rules import ThesisRule
from memguard.monitor.schedule import (
    Costs,
    Machine,
    MonitorSettings,
    RunSize,
    Schedule,
    choose_schedule,
    repeated_places,
)
from memguard.monitor.watchlist import Watchlist, make_watchlist

_MIN_HELD_OUT = 8


class Selection:
    def __init__(
        self,
        records: Iterable[Example],
        held_out: Iterable[Example],
        tokenizer: Any,
        settings: MonitorSettings,
    ) -> None:
        self._settings = settings
        self._every_k = isinstance(settings.rule, ThesisRule)
        self._pool = pool = gather(records, seed=settings.seed)
        if not pool.examples:
            raise InputError(
                f"Nothing to probe: no training record has {MIN_TARGET_TOKENS} supervised tokens "
                "in a row that are not public, so the monitor would pass any model. Check the "
                "labels, or remove it."
            )
        self._repetition = Repetition(pool, tokenizer)
        places = repeated_places(max(settings.sample or 0, 256))
        self._repeated = list(itertools.islice(self._repetition.most_repeated(), places))

        others = gather(held_out, seed=settings.seed)
        offered = others.examples
        self._held_out = [example for example in offered if example.identity() not in pool.copies]
        self.notes = []
        if pool.unprobeable:
            self.notes.append(
                f"Training records too short to probe, or public: {pool.unprobeable:,}."
            )
        if overlap := len(offered) - len(self._held_out):
            self.notes.append(f"Held-out records left out for being in training too: {overlap:,}.")
        if others.rows and len(self._held_out) < _MIN_HELD_OUT:
            self._held_out = []
            self.notes.append(
                f"Under {_MIN_HELD_OUT} held-out records can be probed, so step 0 stands in."
            )

    def schedule(self, run: RunSize | None, machine: Machine) -> Schedule:
        pool = self._pool
        costs = Costs(
            row_tokens=pool.tokens / pool.rows,
            record_tokens=fmean(map(len, pool.examples)),
            distinct=len(pool.examples),
            repeated=len(self._repeated),
            held_out=len(self._held_out),
            probes=len(PREFIX_LENGTHS) if self._every_k else 1,
            machine=machine,
        )
        return choose_schedule(self._settings, run, costs)

    def watchlist(self, sample: int, context: int) -> Watchlist:
        return make_watchlist(
            [
                self._pool.examples[:sample],
                self._repeated[: repeated_places(sample)],
                self._held_out[:sample],
            ],
            self._repetition,
            seed=self._settings.seed,
            context=context,
            every_k=self._every_k,
        )
