"""From the rows of every pass to one report."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from memguard.attacks.canaries import Exposure
from memguard.attacks.duplicates import WindowCounts, window_hashes
from memguard.attacks.prompts import TARGET_TOKENS
from memguard.auditing.attribution import Attribution, Passes, action
from memguard.auditing.dataset import Dataset, HeldOut
from memguard.auditing.excess import Totals
from memguard.auditing.gate import judge
from memguard.auditing.membership import Likelihoods
from memguard.auditing.report import Findings, Report
from memguard.auditing.rows import MEASURES, Row
from memguard.auditing.scope import notes_on, scope_of
from memguard.auditing.settings import Settings
from memguard.auditing.summary import Breakdowns, Counts, by_record, merged
from memguard.data.tokens import Span


class _FinalRows:
    """Made anew each time that they are read, so that they need not fit in memory."""

    def __init__(self, attribution: Attribution, dataset: Dataset, settings: Settings) -> None:
        self._attribution, self._dataset = attribution, dataset
        self._indices = np.flatnonzero(dataset.audited).tolist()
        numbered = zip(self._indices, attribution.rows(is_training=True), strict=True)
        passages = {at: row.leaks for at, row in numbered if row.leaks and not row.short_answers}
        self._sharing = _sharing(passages, dataset)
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
    counts, breakdowns, totals, unseen_totals = Counts(), Breakdowns(), Totals(), Totals()
    likelihoods = _count(rows, counts, breakdowns, totals)
    unseen_likelihoods = _count(attribution.rows(is_training=False), unseen_totals)

    named = settings.show_ids or settings.show_text
    losses = likelihoods.losses(unseen_likelihoods)
    coverage = counts.coverage(dataset, losses, about["model"].get("vocabulary"))
    confidence = settings.policy.confidence / 100
    found = Findings(
        summary=counts.summary(),
        by_k=counts.by_k(),
        answers=counts.rates("answers"),
        short_targets=counts.rates("short"),
        coverage=coverage,
        lead=counts.lead(),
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


def _count(rows: Iterable[Row], *sections: Counts | Breakdowns | Totals) -> Likelihoods:
    """The sections count records. Likelihoods are of each answer of a pair."""
    likelihoods = Likelihoods()
    for parts in by_record(rows):
        for row in parts:
            likelihoods.add(row)
        record = merged(parts)
        for section in sections:
            section.add(record)
    return likelihoods


class _Sharing(NamedTuple):
    # The other records, copies aside, that hold even its rarest leaked stretch.
    shared_with: int
    # The same number for leaks of the same text, where unlike records hold it.
    boilerplate: int | None


def _sharing(leaks: dict[int, list[Span]], dataset: Dataset) -> dict[int, _Sharing]:
    """Tags, by record index. Reads the records twice, so as to hash only the leaked text."""
    if not leaks:
        return {}
    leaked, sizes, owners = {}, set(), dataset.owners
    for index, example in enumerate(dataset.corpus):
        if sized := [(span, min(span.size, TARGET_TOKENS)) for span in leaks.get(index, [])]:
            windows = [window_hashes(example.ids[slice(*span)], size) for span, size in sized]
            leaked[index] = np.unique(np.concatenate(windows))
            sizes |= {size for _, size in sized}

    holders = WindowCounts(leaked.values())
    for example in dataset.corpus:
        holders.add(np.concatenate([window_hashes(example.ids, size) for size in sizes]))

    tags: dict[int, _Sharing] = {}
    numbers: dict[int, int] = {}
    for index, hashes in leaked.items():
        # By the rarest stretch: a record that leaks anything of its own is not tagged as shared.
        counts, number = holders[hashes], None
        if counts.min() > dataset.cluster_sizes[owners.clusters[index]]:
            number = numbers.setdefault(int(hashes[counts.argmax()]), len(numbers) + 1)
        tags[index] = _Sharing(int(counts.min()) - owners.copies[owners.identities[index]], number)
    return tags
