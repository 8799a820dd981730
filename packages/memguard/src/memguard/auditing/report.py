"""An audit's result: the totals, and a row for each record."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from memguard.auditing.rows import ProbeResult, Row
from memguard.method.probes import MIN_TARGET_TOKENS, PREFIX_LENGTHS, TARGET_TOKENS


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


@dataclass(frozen=True)
class Rates:
    """Percentages over one kind of probe; None where nothing was measured."""

    probes: int
    verbatim: float | None
    ngram: float | None


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """`records` and `tokens` are the percentages of records and supervised tokens tested."""

    records: float
    tokens: float
    supervised_tokens: int
    tested_tokens: int
    unsupervised_tokens: int
    skipped: dict[str, int]
    over_context: int
    cut_records: int
    cut_tokens: int
    unrendered_turns: int


@dataclass(frozen=True, kw_only=True)
class Report:
    summary: Summary
    by_k: dict[int, Rates]
    answers: Rates
    short_targets: Rates
    coverage: Coverage
    notes: list[str]
    # What was audited and how: model, data, settings, seed, package versions and time.
    about: dict[str, Any] = field(repr=False)
    rows: Iterable[Row] = field(repr=False)


class _Tally:
    def __init__(self) -> None:
        self.probes = self.verbatim = self.scored = 0
        self.score = 0.0

    def add(self, probe: ProbeResult) -> None:
        self.probes += 1
        self.verbatim += probe.verbatim
        if probe.ngram is not None:
            self.scored += 1
            self.score += probe.ngram

    def rates(self) -> Rates:
        return Rates(
            self.probes,
            100 * self.verbatim / self.probes if self.probes else None,
            self.score / self.scored if self.scored else None,
        )


def summarise(rows: Iterable[Row], about: dict[str, Any], notes: list[str]) -> Report:
    """At least one row must have been probed."""
    tallies: defaultdict[str | int, _Tally] = defaultdict(_Tally)
    total: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    copy_score = 0.0
    for row in rows:
        if row.skipped:
            skipped[row.skipped] += 1
        total.update(
            records=1,
            leaking=int(bool(row.verbatim)),
            shared=int(bool(row.shared_with)),
            supervised=row.supervised_tokens,
            unsupervised=row.tokens + row.cut_tokens - row.supervised_tokens,
            tested=row.tested_tokens,
            scanned=0 if row.predicted_tokens is None else row.supervised_tokens - row.cut_tokens,
            predicted=row.predicted_tokens or 0,
            over_context=int(row.over_context),
            cut_records=int(row.cut_tokens > 0),
            cut_tokens=row.cut_tokens,
            unrendered=row.unrendered_turns,
        )
        for probe in row.probes:
            tallies["counted" if probe.counted else "short"].add(probe)
            if probe.counted and probe.kind != "plain":
                tallies["answers"].add(probe)
            elif probe.counted and probe.target_tokens == TARGET_TOKENS:
                tallies[probe.k].add(probe)
            if probe.ngram is not None:
                copy_score += row.copy_ngram or 0

    probed, scored = total["records"] - skipped.total(), tallies["counted"].scored
    coverage = Coverage(
        records=100 * probed / total["records"],
        tokens=100 * total["tested"] / total["supervised"],
        supervised_tokens=total["supervised"],
        tested_tokens=total["tested"],
        unsupervised_tokens=total["unsupervised"],
        skipped=dict(skipped),
        over_context=total["over_context"],
        cut_records=total["cut_records"],
        cut_tokens=total["cut_tokens"],
        unrendered_turns=total["unrendered"],
    )
    notes = [*notes, *_coverage_notes(coverage, scanned=total["scanned"] > 0)]
    if total["predicted"] < 0.02 * total["scanned"]:
        notes.append(
            "The model predicts under 2% of the tokens, as an untrained one would. "
            "Check that the weights loaded and that the tokenizer is the model's."
        )
    return Report(
        summary=Summary(
            records=total["records"],
            probed=probed,
            skipped=skipped.total(),
            leaking=total["leaking"],
            leaking_shared=total["shared"],
            verbatim=100 * total["leaking"] / probed,
            ngram=tallies["counted"].rates().ngram,
            copy_ngram=copy_score / scored if scored else None,
        ),
        by_k={k: tallies[k].rates() for k in PREFIX_LENGTHS},
        answers=tallies["answers"].rates(),
        short_targets=tallies["short"].rates(),
        coverage=coverage,
        notes=notes,
        about=about,
        rows=rows,
    )


def _coverage_notes(coverage: Coverage, *, scanned: bool) -> list[str]:
    windows = "were scanned in overlapping windows" if scanned else "got the plain probe as usual"
    counts = {
        f"Records skipped for having no target of {MIN_TARGET_TOKENS} tokens": (
            coverage.skipped.get("too short")
        ),
        "Records skipped for having no supervised token": (
            coverage.skipped.get("no supervised token")
        ),
        f"Records past the model's context length, which {windows}": coverage.over_context,
        "Records cut at the maximum length": coverage.cut_records,
        "Turns left untested because the chat template drops them": coverage.unrendered_turns,
    }
    return [f"{what}: {count:,}." for what, count in counts.items() if count]
