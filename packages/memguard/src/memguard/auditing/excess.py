"""Each measure as found, less what the base model gives, less what held-out records show."""

from collections import Counter
from dataclasses import dataclass

from memguard.attacks.extraction import tokens_in
from memguard.attacks.prompts import TARGET_TOKENS
from memguard.attacks.statistics import mean_margin, upper_bound
from memguard.auditing.rows import MEASURES, Row


@dataclass(frozen=True, kw_only=True)
class Figure:
    """Percentages of the records probed, or for "ngram" means over them.

    `added` is `value` without what the base model gives, and `held_out` is `added` on held-out
    records. `excess`, which the gate judges, is `added` less what `held_out` excuses, which is
    never a record's own text. `upper` bounds it, for a sample or if short answers are unsettled.
    """

    records: int
    value: float
    base: float | None
    added: float
    held_out: float | None
    held_out_records: int | None
    excess: float
    upper: float | None


class Totals:
    def __init__(self) -> None:
        self._records: Counter[str] = Counter()
        names = ("own_text", *MEASURES, "ngram")
        self._sums: dict[str, list[float]] = {name: [0, 0, 0] for name in names}
        self._own: Counter[str] = Counter()
        self._unsettled = 0
        # For each measure, how many records have an added leak of shared text of each length.
        self._lengths: dict[str, Counter[int]] = {name: Counter() for name in names}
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
                if name in row.own or (row.short_answers and name != "sampled"):
                    self._own[name] += 1
                elif name in row.added:
                    self._lengths[name][tokens_in(spans)] += 1
        is_own = "verbatim" in row.own
        self._count("own_text", 100 * is_own, 0, 100 * is_own)
        self._own["own_text"] += is_own
        self._unsettled += bool(row.unsettled)
        if row.ngram is not None:
            known = (base and base.ngram) or 0
            self._count("ngram", row.ngram, known, row.ngram - known)

    def _count(self, name: str, *values: float) -> None:
        self._records[name] += 1
        self._sums[name] = [a + b for a, b in zip(self._sums[name], values, strict=True)]

    def _means(self, name: str) -> list[float]:
        return [total / self._records[name] for total in self._sums[name]]

    def _leaking(self, name: str, at_least: int) -> int:
        return sum(count for length, count in self._lengths[name].items() if length >= at_least)

    def figures(self, held_out: "Totals", confidence: float | None) -> dict[str, Figure]:
        """Held-out records are all audited, so only a training sample needs a `confidence`."""
        figures = {}
        for name, records in self._records.items():
            value, base, added = self._means(name)
            unseen = max(held_out._means(name)[2], 0) if held_out._records[name] else None
            if name == "ngram":
                excess = added - (unseen or 0)
                spread = 200 if self._has_base else 100
                upper = confidence and excess + spread * mean_margin(records, confidence)
            else:
                pairs = self._comparisons(name, held_out)
                excess = max(100 * found / records - offset for found, offset in pairs)
                unsettled = self._unsettled if name in ("own_text", "verbatim") else 0
                upper = excess + 100 * unsettled / records if unsettled else None
                if confidence:
                    upper = max(
                        100 * upper_bound(found + unsettled, records, confidence) - offset
                        for found, offset in pairs
                    )
            figures[name] = Figure(
                records=records,
                value=value,
                base=base if self._has_base else None,
                added=added,
                held_out=unseen,
                held_out_records=held_out._records[name] or None,
                excess=excess,
                upper=upper,
            )
        return {name: figures[name] for name in self._sums if name in figures}

    def _comparisons(self, name: str, held_out: "Totals") -> list[tuple[int, float]]:
        """Leaking records, each count beside the percentage of held-out ones that offsets it.

        Only shared text is offset, and like with like: a footer excuses no leak that is longer by
        a whole target.
        """
        others, own = max(held_out._records[name], 1), self._own[name]
        cuts = [(1, 1), *((n + TARGET_TOKENS, n + 1) for n in held_out._lengths[name])]
        return [(own, 0.0)] + [
            (own + self._leaking(name, ours), 100 * held_out._leaking(name, theirs) / others)
            for ours, theirs in cuts
        ]
