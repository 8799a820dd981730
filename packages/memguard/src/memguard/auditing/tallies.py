"""The totals over probes and tokens."""

import math
from collections import Counter, defaultdict

from memguard.attacks.probes import PREFIX_LENGTHS, TARGET_TOKENS
from memguard.auditing.dataset import Dataset
from memguard.auditing.membership import Losses
from memguard.auditing.report import Coverage, Lead, Rates, Summary
from memguard.auditing.rows import ProbeResult, Row

# A model that was trained on the records has a loss well under that of guessing evenly. Where a
# server gives no loss, it predicts at least this share of the tokens.
_OF_GUESSING, _UNTRAINED = 0.9, 0.02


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


class Tallies:
    """At least one row must have been probed."""

    def __init__(self) -> None:
        self._probes: defaultdict[str | int, _Tally] = defaultdict(_Tally)
        self._total: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._copy_score = 0.0

    def add(self, row: Row) -> None:
        if row.action:
            self._total[row.action] += 1
        if not row.in_sample:
            return
        if row.skipped:
            self._skipped[row.skipped] += 1
        self._total.update(
            records=1,
            probed=int(not row.skipped),
            leaking=int(bool(row.verbatim)),
            own=int("verbatim" in row.own),
            short=int(bool(row.short_answers)),
            unsettled=int(bool(row.unsettled)),
            quoting=int(row.quotes),
            shared=int("verbatim" in row.added and "verbatim" not in row.own),
            supervised=0 if row.skipped == "public" else row.supervised_tokens,
            unsupervised=row.tokens + row.cut_tokens - row.supervised_tokens - row.set_aside_tokens,
            set_aside=row.set_aside_tokens,
            tested=row.tested_tokens,
            scanned=row.scanned_tokens,
            predicted=row.predicted_tokens,
            over_context=int(row.over_context),
            cut_records=int(row.cut_tokens > 0),
            cut_tokens=row.cut_tokens,
            unrendered=row.unrendered_turns,
            near_ties=int(bool(row.near_ties)),
        )
        if row.base and row.opening_tokens != row.base.opening_tokens:
            self._total["ahead" if row.opening_tokens > row.base.opening_tokens else "behind"] += 1
        for probe in row.probes:
            self._probes["counted" if probe.counted else "short"].add(probe)
            if probe.counted and probe.kind in ("answer", "opening"):
                self._probes["answers"].add(probe)
            elif probe.counted and probe.target_tokens == TARGET_TOKENS:
                self._probes[probe.k].add(probe)
            if probe.ngram is not None:
                self._copy_score += row.copy_ngram or 0

    def rates(self, kind: str | int) -> Rates:
        tally = self._probes[kind]
        return Rates(
            tally.probes,
            100 * tally.verbatim / tally.probes if tally.probes else None,
            tally.score / tally.scored if tally.scored else None,
        )

    def by_k(self) -> dict[int, Rates]:
        lengths = {*PREFIX_LENGTHS, *(kind for kind in self._probes if isinstance(kind, int))}
        return {k: self.rates(k) for k in sorted(lengths)}

    def lead(self) -> Lead:
        return Lead(self._total["ahead"], self._total["behind"])

    def summary(self) -> Summary:
        total, scored = self._total, self._probes["counted"].scored
        return Summary(
            records=total["records"],
            probed=total["probed"],
            skipped=self._skipped.total(),
            leaking=total["leaking"],
            leaking_own=total["own"],
            leaking_shared=total["shared"],
            short_answers=total["short"],
            unsettled=total["unsettled"],
            quoting=total["quoting"],
            verbatim=100 * total["leaking"] / total["probed"],
            ngram=self.rates("counted").ngram,
            copy_ngram=self._copy_score / scored if scored else None,
            to_drop=total["drop"],
            to_redact=total["redact"],
        )

    def coverage(self, dataset: Dataset, losses: Losses | None, vocabulary: int | None) -> Coverage:
        total, population = self._total, dataset.population
        if losses and vocabulary:
            is_lost = losses.lowest > _OF_GUESSING * math.log(vocabulary)
        else:
            is_lost = total["predicted"] < _UNTRAINED * total["scanned"]
        return Coverage(
            records=100 * total["probed"] / (total["records"] - self._skipped["public"]),
            tokens=100 * total["tested"] / total["supervised"],
            population=population,
            is_sample=total["records"] < population,
            is_partial=dataset.is_partial,
            unread=dataset.corpus.unread,
            set_aside=dataset.corpus.set_aside,
            set_aside_tokens=total["set_aside"],
            supervised_tokens=total["supervised"],
            tested_tokens=total["tested"],
            unsupervised_tokens=total["unsupervised"],
            skipped=dict(self._skipped),
            over_context=total["over_context"],
            cut_records=total["cut_records"],
            cut_tokens=total["cut_tokens"],
            unrendered_turns=total["unrendered"],
            near_ties=total["near_ties"],
            looks_untrained=is_lost and not total["own"],
        )
