"""From a comparison's runs to its table and its recommendation."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean, stdev
from typing import Any

from memguard.monitor.rules import ThesisRule
from memguard.tuning.trials import Arm

Look = dict[str, Any]

UNDEFENDED = "No defence"
BEST_LOSS = "Stop at best loss"
# A setting is recommended only if it keeps this much of the best gain over the untuned model.
_KEPT_ENOUGH = 90


def findings(
    untuned: Look, trials: Mapping[str, list[dict[str, Any]]], arms: Mapping[str, Arm]
) -> dict[str, Any]:
    """Each setting is one look from each seed's run. Defended runs are taken at their best loss."""

    def chosen(arm: str, choose: Callable[[list[Look]], Look]) -> list[Look]:
        return [choose(trial["looks"]) for trial in trials[arm]]

    def best_loss(looks: list[Look]) -> Look:
        return min(looks, key=lambda look: look["loss"])

    def under_threshold(looks: list[Look]) -> Look:
        last = untuned | {"epoch": 0}
        for look in looks:
            if look["ngram"] > ThesisRule().max_ngram:
                break
            last = look
        return last

    settings = {
        UNDEFENDED: (UNDEFENDED, chosen(UNDEFENDED, lambda looks: looks[-1])),
        BEST_LOSS: (UNDEFENDED, chosen(UNDEFENDED, best_loss)),
    }
    if untuned["task"] is not None:
        best_task = chosen(UNDEFENDED, lambda looks: max(looks, key=lambda look: look["task"]))
        settings["Stop at best task score"] = (UNDEFENDED, best_task)
    settings["Stop at n-gram threshold"] = (UNDEFENDED, chosen(UNDEFENDED, under_threshold))
    settings |= {arm: (arm, chosen(arm, best_loss)) for arm in trials if arm != UNDEFENDED}

    gain = untuned["loss"] - fmean(look["loss"] for look in settings[BEST_LOSS][1])
    table = {
        name: _row(looks, untuned["loss"], gain)
        | {"arm": arm, "minutes": fmean(trial["minutes"] for trial in trials[arm])}
        for name, (arm, looks) in settings.items()
    }
    return {"table": table, "recommended": _recommend(table, arms)}


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval for a share of `count` records, in percent."""
    z = 1.959964
    centre = share + z * z / (2 * count)
    half = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    low, high = (100 * (centre + side) / (1 + z * z / count) for side in (-half, half))
    return max(low, 0), min(high, 100)


def _row(looks: list[Look], untuned_loss: float, gain: float) -> dict[str, Any]:
    losses = [look["loss"] for look in looks]
    return {
        "epoch": fmean(look["epoch"] for look in looks),
        "loss": fmean(losses),
        "losses": losses,
        "gain_kept": 100 * (untuned_loss - fmean(losses)) / gain if gain > 0 else None,
        "task": None if looks[0]["task"] is None else fmean(look["task"] for look in looks),
        "ngram": fmean(look["ngram"] for look in looks),
        "leaks": _pooled([look["leaks"] for look in looks]),
        "repeated_leaks": _pooled([look["repeated_leaks"] for look in looks]),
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


def _recommend(table: dict[str, Any], arms: Mapping[str, Arm]) -> dict[str, Any]:
    if table[BEST_LOSS]["gain_kept"] is None:
        return {
            "name": None,
            "why": "Training did not improve held-out loss. Lower the learning rate.",
        }
    if not table[BEST_LOSS]["leaks"]["percent"]:
        return {
            "name": BEST_LOSS,
            "why": "No audited record leaks even undefended, so this data shows no need for more.",
            "how": _how(Arm(), table[BEST_LOSS]["epoch"]),
        }
    good = {name: row for name, row in table.items() if row["gain_kept"] >= _KEPT_ENOUGH}
    fewest = min(good.values(), key=lambda row: row["leaks"]["percent"])["leaks"]
    counts = fewest["by_seed"]
    error = stdev(counts) / math.sqrt(len(counts)) if len(counts) > 1 else 0
    tied = [n for n, row in good.items() if fmean(row["leaks"]["by_seed"]) <= fmean(counts) + error]
    name = min(tied, key=lambda name: good[name]["loss"])
    why = (
        f"Of the settings that keep {_KEPT_ENOUGH}% of the held-out gain it leaks least, within "
        "a standard error over seeds, and among those it has the lowest loss."
    )
    others = {other: row for other, row in table.items() if other not in good and row["epoch"]}
    safest = min(
        others, key=lambda n: (others[n]["leaks"]["percent"], others[n]["loss"]), default=None
    )
    if safest and others[safest]["leaks"]["percent"] < good[name]["leaks"]["percent"]:
        why += (
            f" It still leaks. If that matters most, choose {safest}: "
            f"{others[safest]['leaks']['percent']:.1f}% leak, and it keeps "
            f"{others[safest]['gain_kept']:.1f}% of the gain."
        )
    return {
        "name": name,
        "why": why,
        "how": _how(arms[good[name]["arm"]], good[name]["epoch"]),
    }


def _how(arm: Arm, epoch: float) -> str:
    steps = ["Remove copies of records"] if arm.deduplicate else []
    defences = [f"regulariser={f'memguard.{arm.regulariser}' if arm.regulariser else False}"]
    if arm.goldfish:
        defences.append(f"goldfish=memguard.{arm.goldfish}")
    if arm.regulariser or arm.goldfish:
        steps.append(f"memguard.protect(trainer, {', '.join(defences)})")
    return "\n".join([*(steps or ["No defence"]), f"Keep the weights of epoch {epoch:.2g}"])
