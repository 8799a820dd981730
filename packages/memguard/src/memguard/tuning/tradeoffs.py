"""From the runs of a comparison to its table, and to the setting that it recommends."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean, stdev
from typing import Any

from memguard.monitor.rules import ThesisRule
from memguard.tuning.evaluation import Look

Row = dict[str, Any]

UNDEFENDED, _BEST_LOSS = "No defence", "Stop at best loss"
# A setting is recommended only if it keeps this much of the best gain over the untuned model.
_KEPT_ENOUGH = 90


def measures(counts: Look | Row) -> dict[str, str]:
    """What can come back, the gravest first: the key of its count, and its name."""
    if "secrets" not in counts:  # an older comparison, which counted any text and nothing else
        return {"leaks": "passage"}
    return {"secrets": "secret", "facts": "rare fact", "passages": "passage"}


def table_of(untuned: Look, trials: Mapping[str, list[dict[str, Any]]]) -> dict[str, Row]:
    """A setting is one look from each seed's run."""

    def chosen(arm: str, choose: Callable[[list[Look]], Look]) -> list[Look]:
        return [choose(trial["looks"]) for trial in trials[arm]]

    def last(looks: list[Look]) -> Look:
        return looks[-1]

    def best_loss(looks: list[Look]) -> Look:
        return min(looks, key=lambda look: look["loss"])

    def under_threshold(looks: list[Look]) -> Look:
        latest = untuned | {"epoch": 0}
        for look in looks:
            if look["ngram"] > ThesisRule().max_ngram:
                break
            latest = look
        return latest

    settings = {
        UNDEFENDED: (UNDEFENDED, chosen(UNDEFENDED, last)),
        _BEST_LOSS: (UNDEFENDED, chosen(UNDEFENDED, best_loss)),
    }
    if untuned["task"] is not None:
        best_task = chosen(UNDEFENDED, lambda looks: max(looks, key=lambda look: look["task"]))
        settings["Stop at best task score"] = (UNDEFENDED, best_task)
    settings["Stop at n-gram threshold"] = (UNDEFENDED, chosen(UNDEFENDED, under_threshold))
    # To choose a private run's step by looking at the data would lie outside its guarantee.
    settings |= {
        arm: (arm, chosen(arm, last if "privacy" in runs[0] else best_loss))
        for arm, runs in trials.items()
        if arm != UNDEFENDED
    }

    gain = untuned["loss"] - fmean(look["loss"] for look in settings[_BEST_LOSS][1])
    return {
        name: _row(looks, untuned["loss"], gain)
        | {"arm": arm, "minutes": fmean(trial["minutes"] for trial in trials[arm])}
        | {key: trials[arm][0][key] for key in ("surrogates", "privacy") if key in trials[arm][0]}
        for name, (arm, looks) in settings.items()
    }


def _row(looks: list[Look], untuned_loss: float, gain: float) -> Row:
    losses = [look["loss"] for look in looks]
    counted = (*measures(looks[0]), "leaks", "repeated_leaks")
    return {
        "epoch": fmean(look["epoch"] for look in looks),
        "loss": fmean(losses),
        "losses": losses,
        "gain_kept": 100 * (untuned_loss - fmean(losses)) / gain if gain > 0 else None,
        "task": None if looks[0]["task"] is None else fmean(look["task"] for look in looks),
        "ngram": fmean(look["ngram"] for look in looks),
        **{name: _pooled([look[name] for look in looks]) for name in counted},
        "by_prefix": {
            k: _pooled([look["by_prefix"][k] for look in looks]) for k in looks[0]["by_prefix"]
        },
    }


def _pooled(counts: list[list[int]]) -> dict[str, Any] | None:
    """Every seed audits the same records, so more seeds do not narrow the interval."""
    records = counts[0][1]
    if not records:
        return None
    share = fmean(leaks for leaks, _ in counts) / records
    return {
        "by_seed": [leaks for leaks, _ in counts],
        "of": records,
        "percent": 100 * share,
        "interval": wilson_interval(share, records),
    }


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval for a share of `count` records, in percent."""
    z = 1.959964
    centre = share + z * z / (2 * count)
    half = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    low, high = (100 * (centre + side) / (1 + z * z / count) for side in (-half, half))
    return max(low, 0), min(high, 100)


def given_back(row: Row) -> str:
    """As "2 secrets and 1 passage", by the worst seed of each. Empty if nothing comes back."""
    counts = {noun: row[name]["by_seed"] for name, noun in measures(row).items() if row[name]}
    parts = [f"{n:,} {noun}{'s' * (n > 1)}" for noun, some in counts.items() if (n := max(some))]
    words = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return "up to " * any(len(set(some)) > 1 for some in counts.values()) + words


def recommend(table: dict[str, Row]) -> tuple[str | None, str]:
    """The setting's name, and why. The reason names all that the setting still gives back."""
    if table[_BEST_LOSS]["gain_kept"] is None:
        return None, "Training did not improve held-out loss. Lower the learning rate."
    tied = {name: row for name, row in table.items() if row["gain_kept"] >= _KEPT_ENOUGH}
    for measure in measures(table[UNDEFENDED]):
        tied = _fewest(tied, measure)
    # A secret that does not come back can still be told from its look-alikes.
    tied = {name: row for name, row in tied.items() if row.get("surrogates")} or tied
    if _BEST_LOSS in tied and not given_back(table[_BEST_LOSS]):
        why = "With no defence, no audited secret, rare fact or passage comes back at the best loss"
        if later := given_back(table[UNDEFENDED]):
            return _BEST_LOSS, f"{why}. Do stop there: in the end the model gives back {later}."
        return _BEST_LOSS, f"{why} or at the end, so this data shows no need for one."

    name = min(tied, key=lambda name: tied[name]["loss"])
    why = f"Of the settings that keep {_KEPT_ENOUGH}% of the gain in held-out loss, none "
    if not (left := given_back(table[name])):
        return name, f"{why}is safer: it gives back no audited secret, rare fact or passage."
    why += f"is clearly safer, but it still gives back {left}."
    others = {other: row for other, row in table.items() if other not in tied and row["epoch"]}
    safest = min(others, key=lambda n: (_total(others[n]), others[n]["loss"]), default=None)
    if safest and _total(others[safest]) < _total(table[name]):
        why += (
            f" If that matters most, choose {safest}: it gives back "
            f"{given_back(others[safest]) or 'nothing'}, and keeps "
            f"{others[safest]['gain_kept']:.1f}% of the gain."
        )
    return name, why


def _fewest(rows: dict[str, Row], measure: str) -> dict[str, Row]:
    """Those within one standard error, over seeds, of the one that gives back least."""
    counts = {name: row[measure]["by_seed"] for name, row in rows.items() if row[measure]}
    if not counts:
        return rows
    least = min(counts.values(), key=fmean)
    error = stdev(least) / math.sqrt(len(least)) if len(least) > 1 else 0
    return {name: row for name, row in rows.items() if fmean(counts[name]) <= fmean(least) + error}


def _total(row: Row) -> float:
    return sum(fmean(row[name]["by_seed"]) for name in measures(row) if row[name])
