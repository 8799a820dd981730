"""Each measure as found, less what the base model gives, less what held-out records show."""

from collections import Counter
from dataclasses import dataclass

from memguard.auditing.rows import MEASURES, Row


@dataclass(frozen=True, kw_only=True)
class Figure:
    """Percentages of the records probed, or for "ngram" means over them.

    `added` is `value` without what the base model gives. `held_out` is `added` on held-out records,
    and `excess`, which the gate judges, is the difference of the two.
    """

    records: int
    value: float
    base: float | None
    added: float
    held_out: float | None
    held_out_records: int | None
    excess: float


class Totals:
    def __init__(self) -> None:
        self._records: Counter[str] = Counter()
        self._sums: dict[str, list[float]] = {name: [0, 0, 0] for name in (*MEASURES, "ngram")}
        self._has_base = False

    def add(self, row: Row) -> None:
        if not row.is_counted:
            return
        base = row.base
        self._has_base = base is not None
        for name in MEASURES:
            if (spans := row.spans(name)) is not None:
                found = (bool(spans), base is not None and name in base.found, name in row.added)
                self._count(name, *(100 * is_found for is_found in found))
        if row.ngram is not None:
            known = (base and base.ngram) or 0
            self._count("ngram", row.ngram, known, row.ngram - known)

    def _count(self, name: str, *values: float) -> None:
        self._records[name] += 1
        self._sums[name] = [a + b for a, b in zip(self._sums[name], values, strict=True)]

    def _means(self, name: str) -> list[float]:
        return [total / self._records[name] for total in self._sums[name]]

    def figures(self, held_out: "Totals") -> dict[str, Figure]:
        figures = {}
        for name in (name for name in self._sums if self._records[name]):
            value, base, added = self._means(name)
            unseen = max(held_out._means(name)[2], 0) if held_out._records[name] else None
            figures[name] = Figure(
                records=self._records[name],
                value=value,
                base=base if self._has_base else None,
                added=added,
                held_out=unseen,
                held_out_records=held_out._records[name] or None,
                excess=added - (unseen or 0),
            )
        return figures
