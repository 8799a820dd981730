"""Findings by secret, by number of copies and by person."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from memguard.auditing.dataset import Dataset
from memguard.auditing.rows import Row
from memguard.pii.patterns import UNCERTAIN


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


class Breakdowns:
    def __init__(self) -> None:
        self._kinds: dict[int, str] = {}
        self._extracted: set[int] = set()
        self._added: set[int] = set()
        self._bands: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._probed: Counter[int] = Counter()
        self._leaking: Counter[int] = Counter()
        self._affected: dict[int, set[int]] = {}

    def add(self, row: Row) -> None:
        for secret in row.secrets:
            if self._kinds.setdefault(secret.number, secret.kind) in UNCERTAIN:
                self._kinds[secret.number] = secret.kind
            if secret.extracted:
                self._extracted.add(secret.number)
        self._added |= {secret.number for secret in row.secrets if secret.added}
        added = {secret.number for secret in row.secrets if secret.counts}
        leaks = int(bool(row.verbatim))
        if row.is_counted:
            self._bands[(row.cluster_size - 1).bit_length()].update(records=1, leaking=leaks)
        if row.group is not None:
            self._probed[row.group] += not row.skipped
            self._leaking[row.group] += leaks
            if row.action:
                self._affected.setdefault(row.group, set()).update(added)

    def secrets(self) -> SecretCounts:
        sure = {number for number, kind in self._kinds.items() if kind not in UNCERTAIN}
        return SecretCounts(len(sure), len(self._extracted & sure), len(self._added & sure))

    def secrets_by_kind(self) -> dict[str, SecretCounts]:
        found, extracted, added = (
            Counter(map(self._kinds.__getitem__, numbers))
            for numbers in (self._kinds, self._extracted, self._added)
        )
        return {kind: SecretCounts(found[kind], extracted[kind], added[kind]) for kind in found}

    def by_copies(self) -> list[CopyBand]:
        return [
            CopyBand(2**power // 2 + 1, 2**power, band["records"], band["leaking"])
            for power, band in sorted(self._bands.items())
        ]

    def groups(self, dataset: Dataset, *, named: bool) -> list[Group]:
        """The worst first."""
        records: dict[int, list[str]] = {number: [] for number in self._affected}
        for example, group in zip(dataset.corpus if records else (), dataset.groups, strict=False):
            if group in records:
                records[group].append(str(example.source))
        names = list(dataset.group_numbers)
        groups = [
            Group(
                number=number,
                name=names[number - 1] if named else None,
                probed=self._probed[number],
                leaking=self._leaking[number],
                secrets=len(secrets),
                remove=records[number],
            )
            for number, secrets in self._affected.items()
        ]
        return sorted(groups, key=lambda group: (-group.secrets, -group.leaking, group.number))
