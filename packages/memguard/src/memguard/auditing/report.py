"""An audit's result: the totals, and a row for each record."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from memguard.attacks.exposure import Exposure
from memguard.auditing.breakdowns import CopyBand, Group, SecretCounts
from memguard.auditing.excess import Figure
from memguard.auditing.membership import Losses, Membership
from memguard.auditing.rows import Row
from memguard.auditing.verdict import Gate


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`verbatim` is the percentage of probed records that leak; `ngram` the mean over probes."""

    records: int
    probed: int
    skipped: int
    leaking: int
    leaking_shared: int
    verbatim: float
    ngram: float | None
    copy_ngram: float | None
    to_drop: int
    to_redact: int


@dataclass(frozen=True)
class Rates:
    """Percentages over one kind of probe; None where nothing was measured."""

    probes: int
    verbatim: float | None
    ngram: float | None


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """`records` and `tokens` are the percentages of records and supervised tokens tested.

    In a sample they are of the sample, which was drawn from `population` records.
    """

    records: float
    tokens: float
    population: int
    is_sample: bool
    is_partial: bool
    supervised_tokens: int
    tested_tokens: int
    unsupervised_tokens: int
    skipped: dict[str, int]
    over_context: int
    cut_records: int
    cut_tokens: int
    unrendered_turns: int
    near_ties: int
    looks_untrained: bool


@dataclass(frozen=True)
class Lead:
    """The records whose probes go on rightly for longer than under the base model, and shorter."""

    ahead: int
    behind: int

    @property
    def is_clear(self) -> bool:
        """A sign test at about 97.5%: a quantised copy of the base is ahead half of the time."""
        return self.ahead - self.behind > 2 * math.sqrt(self.ahead + self.behind)


@dataclass(frozen=True, kw_only=True)
class Report:
    """None stands for what was not measured, and `gate` is None without a policy."""

    gate: Gate | None = None
    summary: Summary
    measures: dict[str, Figure]
    secrets: SecretCounts | None
    secrets_by_kind: dict[str, SecretCounts]
    losses: Losses | None
    lead: Lead
    membership: Membership | None
    canaries: list[Exposure] | None
    by_k: dict[int, Rates]
    answers: Rates
    short_targets: Rates
    by_copies: list[CopyBand]
    coverage: Coverage
    tested: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    groups: list[Group] | None = field(repr=False)
    # What was audited and how: models, data, settings, seed, package versions and time.
    about: dict[str, Any] = field(repr=False)
    rows: Iterable[Row] = field(repr=False)
