"""The thesis's experiment on the user's data: each way to limit leaks, over models and seeds."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from memguard._common.errors import InputError
from memguard._common.files import write_text
from memguard._common.output import OutputFolder
from memguard._common.stored import FORMAT_VERSION
from memguard.data.options import DataOptions, resumed
from memguard.data.sources import Records
from memguard.defences.batches import Batch
from memguard.defences.choice import Choice, check_reach
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.model_loading import load_model, load_tokenizer
from memguard.provenance import package_versions, weights_digest
from memguard.reports.comparison_page import comparison_page
from memguard.resuming import record_inputs
from memguard.tuning.findings import UNDEFENDED, findings
from memguard.tuning.recipe import Recipe
from memguard.tuning.splits import Split, TrainingRows, make_split
from memguard.tuning.trainer import collate
from memguard.tuning.trials import Arm, Examiner, run_trial

_RESULTS = ("comparison.html", "comparison.json")


def compare(
    models: Sequence[str] | str,
    records: Records,
    out: str | os.PathLike[str],
    *,
    held_out: Records | None = None,
    options: DataOptions | None = None,
    recipe: Recipe | None = None,
    arms: Mapping[str, Arm] | None = None,
    seeds: int = 3,
    looks: int = 6,
    audited: int = 1000,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train each model without a defence and with each of `arms`, and recommend a setting.

    Writes comparison.json, which is also returned, and comparison.html. No weights are kept.
    Called again after an interruption, it goes on from the last finished run.

    Args:
        held_out: By default, a tenth of the distinct records.
        arms: By name. The default is Goldfish, both regularisers and, given copies, deduplication.
        seeds: How many, counting up from the recipe's.
        looks: How often in each run leak and quality are measured.
        audited: How many distinct records a look audits at most, the most repeated first.
    """
    names = [os.fspath(models)] if isinstance(models, str | os.PathLike) else list(map(str, models))
    folder, recipe = Path(out).expanduser(), recipe or Recipe()
    if min(len(names), seeds, looks, audited) < 1:
        raise InputError("Give at least one model, and 1 or more for seeds, looks and audited.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("compare runs in one process. Start it without a launcher.")
    inputs = (*names, records, held_out)
    output = OutputFolder(folder, "compare", _RESULTS, inputs=inputs, overwrite=overwrite)
    output.check()
    options = resumed(options, folder, overwrite=overwrite)
    splits = {
        name: make_split(name, load_tokenizer(name), records, held_out, options, carve=True)
        for name in names
    }
    examiners = {name: Examiner(split, audited) for name, split in splits.items()}
    arms = {UNDEFENDED: Arm(), **(_default_arms(splits[names[0]]) if arms is None else arms)}
    for split in splits.values():
        _check_reach(split, arms)
    settings = {
        "recipe": asdict(recipe) | {"learning_rate": recipe.rate},
        "arms": {name: asdict(arm) for name, arm in arms.items()},
        "public": list(splits[names[0]].public.entries) or None,
        "seeds": seeds,
        "looks": looks,
        "audited": audited,
    }
    contents = {
        "the models": b"".join(weights_digest(load_model(name, device="cpu")) for name in names),
        "the records": b"".join(split.digest() for split in splits.values()),
    }
    with output:
        work = output.start()
        dates = (split.corpus.options.date for split in splits.values())
        record_inputs(work, settings | {"date": next(filter(None, dates), None)}, contents)
        by_model = {}
        for number, (name, split) in enumerate(splits.items()):
            examiner = examiners[name]
            untuned = examiner.look(load_model(name, dtype="float32", device=recipe.device))
            trials: dict[str, list[Any]] = {label: [] for label in arms}
            for seed in range(recipe.seed, recipe.seed + seeds):
                for place, (label, arm) in enumerate(arms.items()):
                    path = work / f"{number}-{place}-{seed}.json"
                    if not path.exists():
                        trial = run_trial(
                            name,
                            split,
                            replace(recipe, seed=seed),
                            arm,
                            examiner,
                            looks=looks,
                            folder=work,
                            label=f"{label}, seed {seed}",
                        )
                        write_text(path, json.dumps(trial))
                    trials[label].append(json.loads(path.read_text(encoding="utf-8")))
            by_model[name] = {
                "records": {"train": len(split.train), "held_out": len(split.held_out)},
                "templates": sorted(split.corpus.templates),
                "notes": [
                    *split.notes,
                    *split.corpus.unread,
                    *split.corpus.set_aside,
                    *split.public.notes,
                ],
                "task": {"name": examiner.task.name, "baseline": examiner.task.baseline},
                "untuned": untuned,
                **findings(untuned, trials, arms),
                "trials": trials,
            }
        results = {
            "format_version": FORMAT_VERSION,
            "data": splits[names[0]].corpus.source.name,
            "settings": settings,
            "seed": recipe.seed,
            "versions": package_versions(),
            "models": by_model,
        }
        write_text(work / "comparison.html", comparison_page(results))
        write_text(work / "comparison.json", json.dumps(results, indent=1))
    return results


def _check_reach(split: Split, arms: Mapping[str, Arm]) -> None:
    """Now, and not once other arms have trained."""
    rows = TrainingRows(split.train, split)
    for arm in arms.values():
        batches = (Batch.of(collate([rows[index]])) for index in range(len(rows)))
        check_reach(Choice(arm.regulariser, arm.goldfish), batches)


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
