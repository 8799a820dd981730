"""From the rows of every pass to one report."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.attacks.exposure import Exposure
from memguard.auditing.attribution import Attribution, Passes, action
from memguard.auditing.breakdowns import Breakdowns
from memguard.auditing.dataset import Dataset, HeldOut
from memguard.auditing.excess import Totals
from memguard.auditing.gate import judge
from memguard.auditing.membership import Likelihoods
from memguard.auditing.report import Findings, Report
from memguard.auditing.rows import MEASURES, Row
from memguard.auditing.scope import notes_on, scope_of
from memguard.auditing.settings import Settings
from memguard.auditing.sharing import sharing
from memguard.auditing.tallies import Tallies


class _FinalRows:
    """Made anew each time that they are read, so that they need not fit in memory."""

    def __init__(self, attribution: Attribution, dataset: Dataset, settings: Settings) -> None:
        self._attribution, self._dataset = attribution, dataset
        self._indices = np.flatnonzero(dataset.audited).tolist()
        numbered = zip(self._indices, attribution.rows(is_training=True), strict=True)
        passages = {at: row.leaks for at, row in numbered if row.leaks and not row.short_answers}
        self._sharing = sharing(passages, dataset)
        self._limited = [name for name in MEASURES if name in settings.policy.limits]
        leaders = np.flatnonzero(dataset.cluster_sizes > 1).tolist()
        self._cluster_numbers = {leader: number for number, leader in enumerate(leaders, 1)}

    def __iter__(self) -> Iterator[Row]:
        dataset, owners = self._dataset, self._dataset.owners
        rows = self._attribution.rows(is_training=True)
        for index, row in zip(self._indices, rows, strict=True):
            shared, leader = self._sharing.get(index), int(owners.clusters[index])
            yield replace(
                row,
                action=action(row, self._limited),
                in_sample=bool(dataset.in_sample[index]),
                group=dataset.groups[index],
                copies=owners.copies[owners.identities[index]],
                cluster=self._cluster_numbers.get(leader),
                cluster_size=int(dataset.cluster_sizes[leader]),
                shared_with=shared.shared_with if shared else None,
                boilerplate=shared.boilerplate if shared and "verbatim" not in row.own else None,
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
    attribution = Attribution(training, unseen, dataset, held_out, show_text=settings.show_text)
    rows = _FinalRows(attribution, dataset, settings)
    tallies, breakdowns = Tallies(), Breakdowns()
    totals, likelihoods = Totals(), Likelihoods()
    for row in rows:
        for section in (tallies, breakdowns, totals, likelihoods):
            section.add(row)
    unseen_totals, unseen_likelihoods = Totals(), Likelihoods()
    for row in attribution.rows(is_training=False):
        unseen_totals.add(row)
        unseen_likelihoods.add(row)

    named = settings.show_ids or settings.show_text
    losses = likelihoods.losses(unseen_likelihoods)
    coverage = tallies.coverage(dataset, losses, about["model"].get("vocabulary"))
    confidence = settings.policy.confidence / 100
    found = Findings(
        summary=tallies.summary(),
        by_k=tallies.by_k(),
        answers=tallies.rates("answers"),
        short_targets=tallies.rates("short"),
        coverage=coverage,
        lead=tallies.lead(),
        measures=totals.figures(unseen_totals, confidence if coverage.is_sample else None),
        secrets=breakdowns.secrets() if dataset.finder else None,
        secrets_by_kind=breakdowns.secrets_by_kind(),
        losses=losses,
        membership=likelihoods.membership(unseen_likelihoods),
        canaries=canaries,
        by_copies=breakdowns.by_copies(),
        groups=breakdowns.groups(dataset, named=named) if settings.group_by else None,
        about=about,
        rows=rows,
    )
    tested, untested = scope_of(found)
    return Report(
        **vars(found),
        gate=judge(found, settings.policy),
        tested=tested,
        untested=untested,
        notes=notes_on(found, dataset, held_out),
    )
