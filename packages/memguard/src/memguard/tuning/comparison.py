"""Comparing defences on the user's data, over models and seeds, and recommending one."""

import itertools
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from transformers import TrainerCallback

from memguard._common.files import write_text
from memguard._common.stored import FORMAT_VERSION
from memguard.data.options import DataOptions
from memguard.data.sources import Records
from memguard.defences.defence import Defences
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.integrations.trainer import add_defences
from memguard.model_loading import load_model, load_tokenizer
from memguard.monitor.rules import ThesisRule
from memguard.provenance import package_versions, record_inputs, weights_digest
from memguard.tuning.evaluation import Evaluator, Look
from memguard.tuning.recipe import Recipe
from memguard.tuning.splits import Split, TrainingRows, make_split
from memguard.tuning.trainer import build_trainer, collate

UNDEFENDED, _BEST_LOSS = "No defence", "Stop at best loss"
# A setting is recommended only if it keeps this much of the best gain over the untuned model.
_KEPT_ENOUGH = 90


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One way to train in `compare`. With nothing set, it has no defence.

    Attributes:
        regulariser: The n-gram regulariser's settings.
        goldfish: Goldfish loss's settings.
        deduplicate: Train on only one copy of each record.
    """

    regulariser: Regulariser | None = None
    goldfish: Goldfish | None = None
    deduplicate: bool = False


class Comparison:
    """Making one checks every input, so that no mistake shows only after hours of training."""

    def __init__(
        self,
        models: list[str],
        records: Records,
        held_out: Records | None,
        options: DataOptions,
        recipe: Recipe,
        arms: Mapping[str, Arm] | None,
        *,
        seeds: int,
        looks: int,
        audited: int,
    ) -> None:
        self._recipe, self._seeds, self._looks = recipe, seeds, looks
        self._splits = splits = {
            name: make_split(name, load_tokenizer(name), records, held_out, options, carve=True)
            for name in models
        }
        self._evaluators = {name: Evaluator(split, audited) for name, split in splits.items()}
        self._first = splits[models[0]]
        self._arms = {UNDEFENDED: Arm(), **(_default_arms(self._first) if arms is None else arms)}
        for split, arm in itertools.product(splits.values(), self._arms.values()):
            rows = TrainingRows(split.train, split)
            batches = (collate([rows[index]]) for index in range(len(rows)))
            Defences(arm.regulariser, arm.goldfish).check_data(batches)
        self._settings = {
            "recipe": asdict(recipe) | {"learning_rate": recipe.rate},
            "arms": {name: asdict(arm) for name, arm in self._arms.items()},
            "public": list(self._first.public.entries) or None,
            "seeds": seeds,
            "looks": looks,
            "audited": audited,
        }
        weights = (weights_digest(load_model(name, device="cpu")) for name in models)
        tokens = (split.digest() for split in splits.values())
        self._digests = {"the models": b"".join(weights), "the records": b"".join(tokens)}

    def run(self, work: Path) -> dict[str, Any]:
        """What comparison.json holds. Each finished run is kept in `work`, for a resume."""
        dates = (split.corpus.options.date for split in self._splits.values())
        dated = self._settings | {"date": next(filter(None, dates), None)}
        record_inputs(work, dated, self._digests)
        return {
            "format_version": FORMAT_VERSION,
            "data": self._first.corpus.source.name,
            "settings": self._settings,
            "seed": self._recipe.seed,
            "versions": package_versions(),
            "models": {name: self._run_on(name, at, work) for at, name in enumerate(self._splits)},
        }

    def _run_on(self, model: str, number: int, work: Path) -> dict[str, Any]:
        split, evaluator = self._splits[model], self._evaluators[model]
        untuned = evaluator.look(load_model(model, dtype="float32", device=self._recipe.device))
        trials: dict[str, list[Any]] = {name: [] for name in self._arms}
        for seed in range(self._recipe.seed, self._recipe.seed + self._seeds):
            train = partial(run_trial, model, split, replace(self._recipe, seed=seed), folder=work)
            for place, (name, arm) in enumerate(self._arms.items()):
                path = work / f"{number}-{place}-{seed}.json"
                if not path.exists():
                    trial = train(arm, evaluator, looks=self._looks, label=f"{name}, seed {seed}")
                    write_text(path, json.dumps(trial))
                trials[name].append(json.loads(path.read_text(encoding="utf-8")))
        corpus, ledger = split.corpus, split.corpus.ledger
        return {
            "records": {"train": len(split.train), "held_out": len(split.held_out)},
            "templates": sorted(corpus.templates),
            "notes": [*split.notes, *ledger.unread, *ledger.set_aside, *split.public.notes],
            "task": {"name": evaluator.task.name, "baseline": evaluator.task.baseline},
            "untuned": untuned,
            **findings(untuned, trials, self._arms),
            "trials": trials,
        }


def _default_arms(split: Split) -> dict[str, Arm]:
    arms = {
        "Goldfish": Arm(goldfish=Goldfish()),
        "Thesis's regulariser": Arm(regulariser=Regulariser.thesis()),
        "Regulariser": Arm(regulariser=Regulariser()),
    }
    if max(map(len, split.train)) <= Goldfish().context:
        del arms["Goldfish"]
        split.notes.append("Goldfish was left out: every record is shorter than its context.")
    if len({example.identity() for example in split.train}) < len(split.train):
        arms["Deduplication"] = Arm(deduplicate=True)
    return arms


def run_trial(
    model: str,
    split: Split,
    recipe: Recipe,
    arm: Arm,
    evaluator: Evaluator,
    *,
    looks: int,
    folder: Path,
    label: str,
) -> dict[str, Any]:
    """One training run, evaluated at `looks` evenly spaced steps."""
    began, found = time.perf_counter(), list[Look]()
    if arm.deduplicate:
        split = replace(split, train=list({e.identity(): e for e in split.train}.values()))
    trainer = build_trainer(model, split, recipe, folder, label)
    if defences := Defences.of(arm.regulariser, arm.goldfish):
        add_defences(trainer, defences, split.public, "auto")

    class Evaluate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step >= math.ceil(state.max_steps * (len(found) + 1) / looks):
                when = {"step": state.global_step, "epoch": state.epoch}
                found.append(when | evaluator.look(kwargs["model"]))

    trainer.add_callback(Evaluate())
    trainer.train()
    return {"looks": found, "minutes": (time.perf_counter() - began) / 60}


def findings(
    untuned: Look, trials: Mapping[str, list[dict[str, Any]]], arms: Mapping[str, Arm]
) -> dict[str, Any]:
    """The table and the recommendation. A setting is one look from each seed's run."""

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
        _BEST_LOSS: (UNDEFENDED, chosen(UNDEFENDED, best_loss)),
    }
    if untuned["task"] is not None:
        best_task = chosen(UNDEFENDED, lambda looks: max(looks, key=lambda look: look["task"]))
        settings["Stop at best task score"] = (UNDEFENDED, best_task)
    settings["Stop at n-gram threshold"] = (UNDEFENDED, chosen(UNDEFENDED, under_threshold))
    settings |= {arm: (arm, chosen(arm, best_loss)) for arm in trials if arm != UNDEFENDED}

    gain = untuned["loss"] - fmean(look["loss"] for look in settings[_BEST_LOSS][1])
    table = {
        name: _row(looks, untuned["loss"], gain)
        | {"arm": arm, "minutes": fmean(trial["minutes"] for trial in trials[arm])}
        for name, (arm, looks) in settings.items()
    }
    return {"table": table, "recommended": _recommend(table, arms)}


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


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval for a share of `count` records, in percent."""
    z = 1.959964
    centre = share + z * z / (2 * count)
    half = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    low, high = (100 * (centre + side) / (1 + z * z / count) for side in (-half, half))
    return max(low, 0), min(high, 100)


def _recommend(table: dict[str, Any], arms: Mapping[str, Arm]) -> dict[str, Any]:
    if table[_BEST_LOSS]["gain_kept"] is None:
        why = "Training did not improve held-out loss. Lower the learning rate."
        return {"name": None, "why": why}
    if not table[_BEST_LOSS]["leaks"]["percent"]:
        return {
            "name": _BEST_LOSS,
            "why": "No audited record leaks without a defence, so this data shows no need for one.",
            "how": _how(Arm(), table[_BEST_LOSS]["epoch"]),
        }
    good = {name: row for name, row in table.items() if row["gain_kept"] >= _KEPT_ENOUGH}
    fewest = min(good.values(), key=lambda row: row["leaks"]["percent"])["leaks"]
    counts = fewest["by_seed"]
    error = stdev(counts) / math.sqrt(len(counts)) if len(counts) > 1 else 0
    tied = [n for n, row in good.items() if fmean(row["leaks"]["by_seed"]) <= fmean(counts) + error]
    name = min(tied, key=lambda name: good[name]["loss"])
    why = (
        f"Of the settings that keep {_KEPT_ENOUGH}% of the improvement in held-out loss, it leaks "
        "least. A tie, within one standard error over seeds, goes to the lowest loss."
    )
    others = {other: row for other, row in table.items() if other not in good and row["epoch"]}
    safest = min(
        others, key=lambda n: (others[n]["leaks"]["percent"], others[n]["loss"]), default=None
    )
    if safest and others[safest]["leaks"]["percent"] < good[name]["leaks"]["percent"]:
        why += (
            f" It still leaks. If that matters most, choose {safest}: "
            f"{others[safest]['leaks']['percent']:.1f}% leak, and it keeps "
            f"{others[safest]['gain_kept']:.1f}% of the improvement."
        )
    return {"name": name, "why": why, "how": _how(arms[good[name]["arm"]], good[name]["epoch"])}


def _how(arm: Arm, epoch: float) -> str:
    steps = ["Remove copies of records"] if arm.deduplicate else []
    defences = [f"regulariser={f'memguard.{arm.regulariser}' if arm.regulariser else False}"]
    if arm.goldfish:
        defences.append(f"goldfish=memguard.{arm.goldfish}")
    if arm.regulariser or arm.goldfish:
        steps.append(f"memguard.protect(trainer, {', '.join(defences)})")
    return "\n".join([*(steps or ["No defence"]), f"Keep the weights of epoch {epoch:.2g}"])
