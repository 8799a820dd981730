"""What a monitor reports. Records are named by their place, never quoted."""

from dataclasses import dataclass, field
from statistics import fmean

from memguard.monitor.judging import Evidence
from memguard.monitor.readings import Level, Reading


@dataclass(frozen=True)
class Check:
    """One look at the weights.

    `leaking` and `at_risk` name watched records whose own text comes back or is about to, the
    worst first. `shared` names those that give back only text which many records hold.
    """

    step: int
    failures: list[str]
    metrics: dict[str, float]
    leaking: list[str]
    at_risk: list[str]
    shared: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    def logs(self) -> dict[str, float]:
        """The figures under the names that they are logged by."""
        metrics = self.metrics | {"at_risk": len(self.at_risk), "passed": float(self.passed)}
        return {f"memguard/{name}": value for name, value in metrics.items()}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Which weights are loaded once training is over.

    Attributes:
        passed: Whether they are trained weights that passed a check.
        step: The step that they come from. 0 is the starting model.
        stopped_at: The step at which a failing check ended the run, if one did.
        rolled_back: Whether they replaced the weights that training left.
        message: All this in words.
        checkpoints: Each saved checkpoint's path, with "passed", "failed" or "never checked".
    """

    passed: bool
    step: int
    stopped_at: int | None
    rolled_back: bool
    message: str
    checkpoints: dict[str, str] = field(default_factory=dict)


def metrics_of(evidence: Evidence) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for prefix, group in (
        ("", evidence.sample),
        ("repeated_", evidence.repeated),
        ("held_out_", evidence.held_out),
    ):
        if group:
            metrics |= {
                f"{prefix}ngram": fmean(reading.ngram for reading in group),
                f"{prefix}verbatim": 100 * fmean(r.level == Level.LEAKS for r in group),
                f"{prefix}exposed": 100 * fmean(r.own_level >= Level.NEARLY for r in group),
            }
    if evidence.held_out:
        metrics["excess_ngram"] = metrics["ngram"] - metrics["held_out_ngram"]
    return metrics


def names_of_shared(readings: dict[str, Reading]) -> list[str]:
    return [name for name, r in readings.items() if r.own_level < r.level == Level.LEAKS]


def names_at(readings: dict[str, Reading], *levels: Level) -> list[str]:
    names = [name for name, reading in readings.items() if reading.own_level in levels]
    return sorted(names, key=lambda name: (-readings[name].own_level, -readings[name].ngram))
