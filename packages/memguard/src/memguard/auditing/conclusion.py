"""From the rows of every pass to one report."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.auditing.attribution import action, attributed
from memguard.auditing.breakdowns import Breakdowns
from memguard.auditing.census import Census
from memguard.auditing.excess import Totals
from memguard.auditing.gate import judge
from memguard.auditing.held_out import HeldOut
from memguard.auditing.membership import Likelihoods
from memguard.auditing.notes import notes_on, scope_of
from memguard.auditing.policy import Policy
from memguard.auditing.report import Report
from memguard.auditing.rows import MEASURES, Row
from memguard.auditing.settings import Settings
from memguard.auditing.sharing import sharing
from memguard.auditing.tallies import Tallies
from memguard.method.exposure import Exposure


@dataclass
class Passes:
    """The rows of one data set under the model, and under the base model if there is one."""

    model: Iterable[Row] = ()
    base: Iterable[Row] | None = None

    def __iter__(self) -> Iterator[Row]:
        bases = itertools.repeat(None) if self.base is None else self.base
        return map(attributed, self.model, bases)


class _FinalRows:
    """Made anew each time that they are read, so that they need not fit in memory."""

    def __init__(self, passes: Passes, census: Census, settings: Settings) -> None:
        self._passes, self._census = passes, census
        self._indices = np.flatnonzero(census.audited).tolist()
        numbered = zip(self._indices, passes.model, strict=True)
        self._sharing = sharing({at: row.leaks for at, row in numbered if row.leaks}, census)
        limits = settings.policy.limits if settings.policy else {}
        self._measures = [name for name in MEASURES if name == "verbatim" or name in limits]
        leaders = np.flatnonzero(census.cluster_sizes > 1).tolist()
        self._cluster_numbers = {leader: number for number, leader in enumerate(leaders, 1)}

    def __iter__(self) -> Iterator[Row]:
        census = self._census
        for index, row in zip(self._indices, self._passes, strict=True):
            shared, leader = self._sharing.get(index), int(census.clusters[index])
            yield replace(
                row,
                action=action(row, self._measures),
                in_sample=bool(census.in_sample[index]),
                group=census.groups[index],
                copies=census.copies[census.identities[index]],
                cluster=self._cluster_numbers.get(leader),
                cluster_size=int(census.cluster_sizes[leader]),
                shared_with=shared.shared_with if shared else None,
                boilerplate=shared.boilerplate if shared else None,
            )


def conclude(
    training: Passes,
    unseen: Passes,
    canaries: list[Exposure] | None,
    *,
    census: Census,
    held_out: HeldOut | None,
    settings: Settings,
    about: dict[str, Any],
) -> Report:
    rows = _FinalRows(training, census, settings)
    tallies, breakdowns = Tallies(), Breakdowns()
    totals, likelihoods = Totals(), Likelihoods()
    for row in rows:
        for section in (tallies, breakdowns, totals, likelihoods):
            section.add(row)
    unseen_totals, unseen_likelihoods = Totals(), Likelihoods()
    for row in unseen:
        unseen_totals.add(row)
        unseen_likelihoods.add(row)

    named = settings.show_ids or settings.show_text
    coverage = tallies.coverage(population=census.population, is_partial=census.is_partial)
    confidence = (settings.policy or Policy()).confidence / 100
    report = Report(
        summary=tallies.summary(),
        by_k=tallies.by_k(),
        answers=tallies.rates("answers"),
        short_targets=tallies.rates("short"),
        coverage=coverage,
        lead=tallies.lead(),
        measures=totals.figures(unseen_totals, confidence if coverage.is_sample else None),
        secrets=breakdowns.secrets() if census.finder else None,
        secrets_by_kind=breakdowns.secrets_by_kind(),
        losses=likelihoods.losses(unseen_likelihoods),
        membership=likelihoods.membership(unseen_likelihoods),
        canaries=canaries,
        by_copies=breakdowns.by_copies(),
        groups=breakdowns.groups(census, named=named) if settings.group_by else None,
        about=about,
        rows=rows,
    )
    tested, untested = scope_of(report)
    return replace(
        report,
        gate=judge(report, settings.policy) if settings.policy else None,
        tested=tested,
        untested=untested,
        notes=notes_on(report, census, held_out),
    )
