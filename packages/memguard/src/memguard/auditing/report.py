"""An audit's result: the totals, and a row for each record."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from memguard.attacks.canaries import Exposure
from memguard.auditing.excess import Figure
from memguard.auditing.membership import Losses, Membership
from memguard.auditing.rows import Row

Status = Literal["pass", "fail", "inconclusive"]

EXIT_CODES: dict[Status, int] = {"pass": 0, "fail": 1, "inconclusive": 3}
_HEADLINES = {
    "pass": "Pass: the model keeps to every limit",
    "fail": "Fail: the model gives away more than the limits allow",
    "inconclusive": "No pass: the evidence is too thin to sign",
}


@dataclass(frozen=True, kw_only=True)
class LimitCheck:
    """`upper` is the most that `value` could be, where it is not known exactly."""

    name: str
    limit: float
    value: float | None
    upper: float | None = None
    status: Status | Literal["none detected"]


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The verdict."""

    status: Status
    checks: list[LimitCheck]
    # In plain words: why it failed, why it could not pass, and what to weigh anyway.
    failures: list[str]
    doubts: list[str]
    cautions: list[str]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    @property
    def headline(self) -> str:
        return _HEADLINES[self.status]

    def __str__(self) -> str:
        reasons = (*self.failures, *self.doubts, *self.cautions)
        return "\n".join([f"{self.headline}.", *(f"  - {reason}" for reason in reasons)])


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`verbatim` is the percentage of probed records that leak; `ngram` the mean over probes."""

    records: int
    probed: int
    skipped: int
    leaking: int
    # Of the leaking records: those that give back their own text, in a short answer or otherwise,
    # and those that give back only shared or predictable text which the base model does not.
    leaking_own: int
    short_answers: int
    leaking_shared: int
    # Records whose own text only sampling or beam search gets back.
    own_by_search: int
    # Records with a short answer that may be a leak, and records that quote their own context.
    unsettled: int
    quoting: int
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
    # In words: the text of the data that no record holds, and what the user set aside.
    unread: list[str]
    set_aside: list[str]
    # Of public text and the shared system prompt.
    set_aside_tokens: int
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


@dataclass(frozen=True)
class SecretCounts:
    """Of distinct secrets. Those `added` come back, and the base model does not give them.

    The totals leave out the kinds that only warn.
    """

    found: int
    extracted: int
    added: int


@dataclass(frozen=True)
class CopyBand:
    """Records with `low` to `high` copies or near-copies, themselves included."""

    low: int
    high: int
    records: int
    leaking: int


@dataclass(frozen=True, kw_only=True)
class Group:
    """Someone with a record to drop or redact. `remove` lists all of their records."""

    number: int
    name: str | None
    probed: int
    leaking: int
    secrets: int
    remove: list[str]


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What was measured. None stands for what was not."""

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
    groups: list[Group] | None = field(repr=False)
    # What was audited and how: models, data, settings, seed, package versions and time.
    about: dict[str, Any] = field(repr=False)
    rows: Iterable[Row] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Report(Findings):
    """The findings with their verdict, and in words what was tested and what was not."""

    gate: Gate
    tested: list[str]
    untested: list[str]
    notes: list[str]

    def __str__(self) -> str:
        model, summary = self.about["model"], self.summary
        return (
            f"{self.gate}\nModel: {model['name'] or 'unnamed'} ({model['form']}). Records whose "
            f"own text comes back: {summary.leaking_own:,} of {summary.probed:,} probed."
        )
