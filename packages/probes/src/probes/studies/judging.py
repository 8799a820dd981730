"""Scoring outputs on one set of labelled texts, and saying whether the probe beat its baselines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from probes import ranking
from probes.corpus import Corpus
from probes.methods.baselines import LENGTH, TFIDF
from probes.methods.labels import Target
from probes.metrics import Floats, central
from probes.ranking import AUROC, FALSE_POSITIVES, R2, RECALL, SPEARMAN, Labels, Statistic
from probes.results import MODEL, ResultBuilder, Score

SECOND_SET = "second set"
_LEAST_ROWS, _LEAST_GROUPS = 30, 10  # for a bootstrap to be trusted
_WORST, _MOST_CONFUSED, _EXCERPT = 10, 30, 400


class Judge:
    """Adds scores to `run` under the target `name`. `labels` are those of `corpus`."""

    def __init__(
        self,
        run: ResultBuilder,
        name: str,
        target: Target,
        positive: int | None,
        corpus: Corpus,
        labels: Labels,
    ) -> None:
        self._run, self._name, self._target, self._positive = run, name, target, positive
        self._corpus, self._labels = corpus, labels
        self.main = R2 if target.is_numeric else AUROC
        self._unit = np.arange(len(labels))  # what is resampled: a row, or its whole group
        if corpus.sentences[0].group is not None:
            names, groups = np.unique([str(s.group) for s in corpus.sentences], return_inverse=True)
            if len(names) >= _LEAST_GROUPS:
                self._unit = groups
            else:
                run.notes.append(
                    f"{corpus.title} has only {len(names)} groups, so its intervals resample rows. "
                    "They do not show how far other groups may differ."
                )
        self._bootstrap = run.bootstrap(int(self._unit.max()) + 1)
        self._resampled: dict[str, tuple[float, Floats]] = {}  # the main score, by condition

    def add(self, condition: str, test: Floats, dev: Floats, **fields: Any) -> None:
        """From outputs on these rows and on dev, which sets the thresholds."""
        target, dev_labels = self._target, self._target.labels.dev.numpy()
        statistics = {name: ranking.STATISTICS[name] for name in (R2, SPEARMAN)}
        if not target.is_numeric:
            on_dev = float((dev.argmax(1) == dev_labels).mean())
            self.add_guesses(condition, test.argmax(1), dev=on_dev, **fields)
            limits = ranking.thresholds(dev, dev_labels)
            classes = list(range(target.known)) if self._positive is None else [self._positive]
            statistics = {
                AUROC: ranking.auroc,
                RECALL: ranking.flagged_share(limits, classes, of_own=True),
                FALSE_POSITIVES: ranking.flagged_share(limits, classes, of_own=False),
            }
        fields.pop("spread", None)  # which is of accuracy
        for metric, statistic in statistics.items():
            on_dev = _value(statistic, dev, dev_labels)
            own = fields | {"dev": on_dev if np.isfinite(on_dev) else None}
            self._add_statistic(metric, statistic, condition, test, own)

    def add_guesses(self, condition: str, predicted: Labels, **fields: Any) -> None:
        gold = self._labels, self._unit
        run, before = self._run, len(self._run.scores)
        run.add_predictions(self._name, condition, predicted[None], *gold, **fields)
        if self._name == SECOND_SET:  # `compare` pairs the rows of test alone
            for score in run.scores[before:]:
                run.arrays.pop(score.key, None)

    def _add_statistic(
        self,
        metric: str,
        statistic: Statistic,
        condition: str,
        test: Floats,
        fields: dict[str, Any],
    ) -> None:
        if not np.isfinite(value := _value(statistic, test, self._labels)):
            return
        is_selected = fields.get("selected", True)
        # With many classes, an interval for every layer would take longer than its probe.
        if is_selected or (metric == self.main and self._target.known < 10):
            resampled = self._bootstrap.resampled(statistic, test, self._labels, self._unit)
            fields = fields | dict(zip(("low", "high"), central(resampled), strict=True))
            if is_selected and metric == self.main:
                self._resampled[condition] = value, resampled
        self._run.scores.append(score := Score(self._name, metric, condition, value, **fields))
        is_paired = is_selected and condition == MODEL and self._name != SECOND_SET
        if is_paired and metric in ranking.STATISTICS:
            self._run.arrays[score.key] = np.vstack([self._unit, self._labels, test.T])

    def verdict(self) -> dict[str, str]:
        """Good only if the paired interval of the lead over each baseline lies above 0."""
        place = "On the second set, the probe" if self._name == SECOND_SET else "The probe"
        if MODEL not in self._resampled:
            evidence = f"{self._corpus.title} has one label only."
            return {"tone": "unsure", "outcome": f"{place} cannot be judged.", "evidence": evidence}
        value, resampled = self._resampled[MODEL]
        rivals: Mapping[str, tuple[float, Floats]] = {
            name: self._resampled[name] for name in (TFIDF, LENGTH)
        }
        leads = {name: central(resampled - own) for name, (_, own) in rivals.items()}
        closest = min(leads, key=lambda name: leads[name][0])
        chance = 0.5 if self.main == AUROC else 0.0
        ahead = [name for name, (own, _) in rivals.items() if own >= value]
        if ahead:
            tone, outcome, closest = "bad", f"did not beat {' or '.join(ahead)}", ahead[0]
        elif len(self._labels) < _LEAST_ROWS:
            tone, outcome = "unsure", f"cannot be judged on {len(self._labels)} rows"
        elif leads[closest][0] <= 0:
            tone, outcome = "unsure", f"did not clearly beat {closest}"
        elif central(resampled)[0] <= chance:
            tone, outcome = "unsure", "did not clearly beat chance"
        else:
            tone, outcome = "good", f"beat {TFIDF} and {LENGTH}"
        others = " and ".join(f"{own:.3f} for {name}" for name, (own, _) in rivals.items())
        low, high = leads[closest]
        evidence = (
            f"Its {self.main} is {value:.3f}, against {others}. Its lead over {closest} is "
            f"{low:+.3f} to {high:+.3f} (paired 95% interval)."
        )
        return {"tone": tone, "outcome": f"{place} {outcome}.", "evidence": evidence}

    def findings(self, outputs: Floats) -> dict[str, Any]:
        """What the page shows of the probe's `outputs`: the verdict, and where it goes wrong."""
        target, labels = self._target, self._labels
        found: dict[str, Any] = {"verdict": self.verdict()}
        if target.is_numeric:
            misses = abs(outputs[:, 0] - labels)
        else:
            predicted, chances = outputs.argmax(1), ranking.probabilities(outputs)
            misses = np.where(predicted != labels, chances.max(1), 0)
            if (count := len(target.classes)) <= _MOST_CONFUSED:
                cells = np.bincount(labels * target.known + predicted, None, count * target.known)
                found["confusion"] = cells.reshape(count, -1).tolist()
            found["calibration error"] = _calibration_error(chances.max(1), predicted == labels)
        found["worst"] = []
        for row in np.argsort(-misses, kind="stable")[: min(_WORST, np.count_nonzero(misses))]:
            sentence = self._corpus.sentences[row]
            text = sentence.text[:_EXCERPT] + "…" * (len(sentence.text) > _EXCERPT)
            if target.is_numeric:
                label, guess = sentence.label, f"{outputs[row, 0]:.4g}"
            else:
                label = target.classes[labels[row]]
                guess = f"{target.classes[predicted[row]]} ({misses[row]:.0%})"
            found["worst"].append(
                {"line": sentence.line, "label": label, "predicted": guess, "text": text}
            )
        return found


def _value(statistic: Statistic, outputs: Floats, labels: Labels) -> float:
    return float(statistic(outputs, labels, np.ones((1, len(labels))))[0])


def _calibration_error(confidence: Floats, is_right: Labels) -> float:
    """The mean gap between confidence and accuracy, over ten bins of confidence."""
    gaps = np.bincount((10 * confidence).astype(int).clip(max=9), confidence - is_right)
    return float(abs(gaps).sum() / len(confidence))
