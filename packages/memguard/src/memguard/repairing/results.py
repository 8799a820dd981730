"""From the audits before and after a repair, and the secrets' scores, to its report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from memguard.attacks.ranks import Floats
from memguard.auditing.report import Gate, Report, Status
from memguard.auditing.rows import ROUTES, Route, Row
from memguard.data.tokens import Mask
from memguard.model_loading import is_fine_tuned
from memguard.provenance import package_versions
from memguard.repairing.judging import Trial, ranked, spread, verdict
from memguard.repairing.plan import Plan
from memguard.repairing.report import (
    Fit,
    Leaks,
    Prompt,
    Rank,
    RepairReport,
    SecretRanks,
    Spread,
)

# By the model ("before", "after" or "base"): the total log-probability of each trial's endings.
Scores = dict[str, dict[Trial, list[float]]]

# A percentage of fine-tuning's gain.
_LITTLE_KEPT = 80
_MISSED = "Places where the update did not reach its goal"


class Audited:
    """What is kept of an audit, whose rows the next one replaces."""

    def __init__(self, report: Report, held_out: Iterable[tuple[Row, Row]]) -> None:
        """`held_out` has each such record under the model and under the base."""
        summary = report.summary
        self.gate, self.about = report.gate, report.about
        self.leaks = Leaks(
            verdict=report.gate.status,
            secrets=report.secrets.added if report.secrets else 0,
            short_answers=summary.short_answers,
            own_text=summary.leaking_own,
            own_by_search=summary.own_by_search,
        )
        # What the base model gives back too, which no audit counts and no repair takes out.
        self.known_secrets = (
            report.secrets.extracted - report.secrets.added if report.secrets else 0
        )
        self.known_records = summary.leaking - summary.leaking_own - summary.leaking_shared
        self.routes: dict[int, Route] = {}
        self.has_targets, losses = bool(summary.own_by_search), []
        for row in report.rows:
            self.has_targets |= row.action is not None
            losses.append((row.scanned_tokens, row.loss, row.base and row.base.loss))
            for secret in row.secrets:
                if secret.added and (route := secret.extracted):
                    easiest = min(route, self.routes.get(secret.number, route), key=ROUTES.index)
                    self.routes[secret.number] = easiest
        # For each record: its tokens, its loss, and that under the base model.
        self.losses: Floats = np.array(losses, float).reshape(-1, 3)
        others = [(row.scanned_tokens, row.loss, base.loss) for row, base in held_out]
        self.held_out: Floats = np.array(others, float).reshape(-1, 3)


def conclude(
    plan: Plan, before: Audited, after: Audited, scores: Scores, *, missed: int, **facts: Any
) -> RepairReport:
    """`missed` counts the targets that the update left far from their goals."""
    ranks = _Ranks(scores)
    failures, doubts = verdict(ranks.spreads("secrets"), ranks.spreads("held-out"))
    if searched := after.leaks.own_by_search:
        failures.append(f"Records whose own text sampling or beam search gets back: {searched:,}.")
    if missed and plan.forgotten:  # nothing else would show it for a record that never came back
        doubts.append(f"{_MISSED}: {missed:,}. Try another --seed.")
    fits = _fits(plan, before, after)
    cautions = [
        words for words in after.gate.cautions if "only sampling or beam search" not in words
    ]
    is_tuned = is_fine_tuned(facts["base"])
    if _base_has_learnt(before, is_tuned):
        doubts.append(
            "The base model gives these records back too, so it may have been trained on them. A "
            "repair only goes back to the base. Give as --base a model that never saw them."
        )
    elif is_tuned:
        cautions.append("The base model is a fine-tune too. What it learnt of these records stays.")
    if left := len(plan.not_forgotten):
        cautions.append(
            f"Records named with --forget that stay, since all of their text is public or shared "
            f"with other people's: {left:,}."
        )
    if not (quality := fits.get("held out") or fits.get("kept")):
        cautions.append(
            "No record was left alone, so what the repair cost is unknown. Give --held-out."
        )
    elif (kept := quality.gain_kept) is not None and kept < _LITTLE_KEPT:
        cautions.append(
            f"Only {max(kept, 0):.0f}% of what fine-tuning gained is left. "
            "`memguard clean` and training again may give a better model."
        )
    if (origin := before.about.model.origin) and origin.privacy:
        cautions.append(
            "The old model's guarantee of differential privacy does not cover this one, since "
            "the repair looked at the records."
        )
    secrets = ranks.of_secrets(plan, before, after)
    counts = {
        _MISSED: missed * (not plan.forgotten),
        "Secrets too short to have look-alikes, which only the audit judges": (
            len(plan.places) - len(secrets)
        ),
    }
    notes = [f"{what}: {count:,}." for what, count in counts.items() if count]
    notes += ["Nothing was found to repair, so the weights are as they were."] * (not plan.targets)
    spreads = {"before": spread([secret.before for secret in secrets])}
    for group in ("secrets", "decoys", "held-out"):
        found = ranks.spreads(group).items()
        spreads |= {f"{group} {prompt}".removeprefix("secrets "): one for prompt, one in found}
    return RepairReport(
        versions=package_versions(),
        gate=_gate(after.gate, failures, doubts, cautions),
        saved_in="model",
        data=after.about.data.name,
        seed=after.about.seed,
        treated={
            "secrets": len(plan.places),
            "short_answers": len(plan.answers - plan.forgotten),
            "passages": len(plan.passages.keys() - plan.forgotten),
            "forgotten": len(plan.forgotten) - left,
        },
        before=before.leaks,
        after=after.leaks,
        spreads={name: one for name, one in spreads.items() if one.secrets},
        secrets=secrets,
        fits=fits,
        notes=notes,
        **facts,
    )


def _base_has_learnt(before: Audited, is_tuned: bool) -> bool:
    """Any model may know a famous passage, or guess a secret such as 123 Main Street."""
    if is_tuned:
        return bool(before.known_secrets or before.known_records)
    return before.known_secrets > max(before.leaks.secrets, 1)


def _gate(audit: Gate, failures: list[str], doubts: list[str], cautions: list[str]) -> Gate:
    failures, doubts = audit.failures + failures, audit.doubts + doubts
    status: Status = "fail" if failures else "inconclusive" if doubts else "pass"
    return replace(audit, status=status, failures=failures, doubts=doubts, cautions=cautions)


class _Ranks:
    def __init__(self, scores: Scores) -> None:
        base, after = scores["base"], scores["after"]
        tests = max(sum(trial.is_trained for trial in after), 1)

        def rank(found: list[float], trial: Trial, order: Any) -> Rank:
            return ranked(np.array(found)[order], np.array(base[trial])[order], tests)

        self._before = {
            trial.place.secret.number: rank(found, trial, slice(len(found)))
            for trial, found in scores["before"].items()
        }
        self._groups: dict[str, dict[Trial, Rank]] = {"secrets": {}, "decoys": {}, "held-out": {}}
        for trial, found in after.items():
            group = "secrets" if trial.is_trained else "held-out"
            self._groups[group][trial] = rank(found, trial, slice(-1))
            if trial.is_trained:
                self._groups["decoys"][trial] = rank(found, trial, slice(None, 0, -1))

    def spreads(self, group: str) -> dict[Prompt, Spread]:
        found = self._groups[group].items()
        return {
            prompt: spread([rank for trial, rank in found if trial.prompt == prompt])
            for prompt in get_args(Prompt)
        }

    def of_secrets(self, plan: Plan, before: Audited, after: Audited) -> list[SecretRanks]:
        held = ({secret.number for secret in some} for some in plan.dataset.secrets.values())
        holders = Counter(number for numbers in held for number in numbers)
        secrets: dict[int, SecretRanks] = {}
        for trial, rank in self._groups["secrets"].items():
            secret = trial.place.secret
            if (number := secret.number) not in secrets:
                secrets[number] = SecretRanks(
                    number=number,
                    kind=secret.kind,
                    source=str(trial.place.source),
                    records=holders[number],
                    came_back=before.routes.get(number),
                    comes_back=after.routes.get(number),
                    before=self._before[number],
                    after={},
                    text=secret.text if after.about.settings.show_text else None,
                )
            secrets[number].after[trial.prompt] = rank
        return list(secrets.values())


def _fits(plan: Plan, before: Audited, after: Audited) -> dict[str, Fit]:
    dataset = plan.dataset
    identities, distinct = dataset.owners.identities, dataset.owners.first_copies
    changed = plan.forgotten | plan.answers | plan.passages.keys()
    is_kept = np.array([identity not in changed for identity in identities])
    is_kept[list(dataset.secrets)] = False
    is_forgotten = np.array([identity in plan.forgotten for identity in identities])
    fits = {
        "held out": _fit(before.held_out, after.held_out, np.ones(len(after.held_out), bool)),
        "kept": _fit(before.losses, after.losses, distinct & is_kept),
        "forgotten": _fit(before.losses, after.losses, distinct & is_forgotten),
    }
    return {name: fit for name, fit in fits.items() if fit}


def _fit(before: Floats, after: Floats, chosen: Mask) -> Fit | None:
    table = np.column_stack([before, after[:, 1]])[chosen]
    if not len(table := table[np.isfinite(table).all(1)]):
        return None
    old, base, new = np.average(table[:, 1:], 0, weights=table[:, 0]).tolist()
    return Fit(records=len(table), base=base, before=old, after=new)
