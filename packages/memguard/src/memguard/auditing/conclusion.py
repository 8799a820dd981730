"""From the rows of every pass to one report."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.attacks.exposure import Exposure
from memguard.auditing.attribution import action, attributed
from memguard.auditing.breakdowns import Breakdowns
from memguard.auditing.dataset import Dataset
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

    def __init__(self, passes: Passes, dataset: Dataset, settings: Settings) -> None:
        self._passes, self._dataset = passes, dataset
        self._indices = np.flatnonzero(dataset.audited).tolist()
        numbered = zip(self._indices, passes.model, strict=True)
        self._sharing = sharing({at: row.leaks for at, row in numbered if row.leaks}, dataset)
        limits = settings.policy.limits if settings.policy else {}
        self._measures = [name for name in MEASURES if name == "verbatim" or name in limits]
        leaders = np.flatnonzero(dataset.cluster_sizes > 1).tolist()
        self._cluster_numbers = {leader: number for number, leader in enumerate(leaders, 1)}

    def __iter__(self) -> Iterator[Row]:
        dataset = self._dataset
        for index, row in zip(self._indices, self._passes, strict=True):
            shared, leader = self._sharing.get(index), int(dataset.clusters[index])
            yield replace(
                row,
                action=action(row, self._measures),
                in_sample=bool(dataset.in_sample[index]),
                group=dataset.groups[index],
                copies=dataset.copies[dataset.identities[index]],
                cluster=self._cluster_numbers.get(leader),
                cluster_size=int(dataset.cluster_sizes[leader]),
                shared_with=shared.shared_with if shared else None,
                boilerplate=shared.boilerplate if shared else None,
            )


def conclude(
    training: Passes,
    unseen: Passes,
    canaries: list[Exposure] | None,
    *,
    dataset: Dataset,
    held_out: HeldOut | None,
    settings: Settings,
    about: dict[str, Any],
) -> Report:
    rows = _FinalRows(training, dataset, settings)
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
    coverage = tallies.coverage(population=dataset.population, is_partial=dataset.is_partial)
    confidence = (settings.policy or Policy()).confidence / 100
    report = Report(
        summary=tallies.summary(),
        by_k=tallies.by_k(),
        answers=tallies.rates("answers"),
        short_targets=tallies.rates("short"),
        coverage=coverage,
        lead=tallies.lead(),
        measures=totals.figures(unseen_totals, confidence if coverage.is_sample else None),
        secrets=breakdowns.secrets() if dataset.finder else None,
        secrets_by_kind=breakdowns.secrets_by_kind(),
        losses=likelihoods.losses(unseen_likelihoods),
        membership=likelihoods.membership(unseen_likelihoods),
        canaries=canaries,
        by_copies=breakdowns.by_copies(),
        groups=breakdowns.groups(dataset, named=named) if settings.group_by else None,
        about=about,
        rows=rows,
    )
    tested, untested = scope_of(report)
    return replace(
        report,
        gate=judge(report, settings.policy) if settings.policy else None,
        tested=tested,
        untested=untested,
        notes=notes_on(report, dataset, held_out),
    )
