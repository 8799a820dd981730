"""Comparing defences on the user's data, over models and seeds, and recommending one."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from memguard._common.errors import InputError
from memguard._common.files import write_text
from memguard._common.stored import FORMAT_VERSION
from memguard.auditing.settings import Settings
from memguard.data.options import DataOptions
from memguard.data.sources import Records
from memguard.defences.defence import Defences
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.defences.surrogates import BatchSurrogates
from memguard.model_loading import load_model, load_tokenizer
from memguard.pii.detectors import UNCERTAIN, Secrets
from memguard.provenance import package_versions, record_inputs, weights_digest
from memguard.surrogates import Surrogates
from memguard.tuning.evaluation import Evaluator, Look
from memguard.tuning.privacy import check_private, make_private
from memguard.tuning.recipe import Privacy, Recipe
from memguard.tuning.splits import Split, TrainingRows, make_split
from memguard.tuning.tradeoffs import UNDEFENDED, recommend, table_of
from memguard.tuning.trainer import build_trainer, collate, defend

_PRIVATE = "Differential privacy"


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One way to train in `compare`. With nothing set, it has no defence.

    Attributes:
        regulariser: The n-gram regulariser's settings.
        goldfish: Goldfish loss's settings.
        surrogates: Their settings, True for those of the comparison's `secrets`, or False for
            none. As in `protect`, they come with the regulariser, Goldfish loss or `privacy`.
        privacy: Train with differential privacy, at its own learning rate. It combines only with
            surrogates.
        deduplicate: Train on only one copy of each record.
    """

    regulariser: Regulariser | None = None
    goldfish: Goldfish | None = None
    surrogates: Surrogates | bool | None = None
    privacy: Privacy | None = None
    deduplicate: bool = False

    def __post_init__(self) -> None:
        if self.privacy is not None and not isinstance(self.privacy, Privacy):
            raise InputError("privacy must be a memguard.Privacy, such as Privacy(epsilon=8).")
        if self.privacy and (self.regulariser or self.goldfish or self.deduplicate):
            raise InputError(
                "An arm with privacy takes no regulariser, goldfish or deduplicate, which the "
                "guarantee does not allow for. Give them an arm of their own."
            )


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
        auditing: Settings,
        privacy: Privacy | None,
        *,
        seeds: int,
        looks: int,
        audited: int,
    ) -> None:
        self._recipe, self._seeds, self._looks = recipe, seeds, looks
        own = [arm.surrogates for arm in (arms or {}).values()]
        fields = [one.field for one in own if isinstance(one, Surrogates) and one.field]
        read = partial(
            make_split,
            carve=True,
            group_by=auditing.group_by,
            known_fields=[*auditing.known_fields, *fields],
        )
        self._splits = splits = {
            name: read(name, load_tokenizer(name), records, held_out, options) for name in models
        }
        self._evaluators = {name: Evaluator(one, audited, auditing) for name, one in splits.items()}
        self._first = splits[models[0]]
        arms = _default_arms(self._first, self._evaluators[models[0]]) if arms is None else arms
        arms = {UNDEFENDED: Arm(), **arms} | ({_PRIVATE: Arm(privacy=privacy)} if privacy else {})
        self._arms = {name: _replacing(arm, auditing.secrets) for name, arm in arms.items()}
        self._settings = {
            "recipe": asdict(recipe) | {"learning_rate": recipe.rate},
            "arms": {name: _stored(arm) for name, arm in self._arms.items()},
            "public": list(self._first.public.entries) or None,
            "secrets": _stored(auditing.secrets),
            "group_by": auditing.group_by,
            "seeds": seeds,
            "looks": looks,
            "audited": audited,
        }
        evaluators, in_full = self._evaluators.values(), map(asdict, self._arms.values())
        self._digests = {
            "the models": b"".join(map(self._checked, models)),
            "the records": b"".join(split.digest() for split in splits.values()),
            "the secrets": b"".join(one.dataset.digest() for one in evaluators),
            "the surrogates": ascii([arm["surrogates"] for arm in in_full]).encode(),
        }

    def _checked(self, name: str) -> bytes:
        """Refuses an arm that cannot work on this model's data. Returns a digest of its weights."""
        split, model = self._splits[name], load_model(name, device="cpu")
        for arm in self._arms.values():
            _defences(arm).check_data(_batches(split))
            if arm.privacy:
                check_private(name, split, arm.privacy)
        for one in dict.fromkeys(_defences(arm).surrogates for arm in self._arms.values()):
            if one and not one.replace_shared:  # its survey stops at a help desk's address
                rows, tokenizer = list(_batches(split)), split.corpus.tokenizer
                BatchSurrogates(
                    replace(one, names=None), tokenizer, model.config, rows, split.public
                )
        return weights_digest(model)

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
        untuned = evaluator.untuned_look(
            load_model(model, dtype="float32", device=self._recipe.device)
        )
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
            "notes": [
                *split.notes,
                *ledger.unread,
                *ledger.set_aside,
                *split.public.notes,
                *evaluator.notes,
            ],
            "task": {"name": evaluator.task.name, "baseline": evaluator.task.baseline},
            "untuned": untuned,
            **findings(untuned, trials, self._arms),
            "trials": trials,
        }


def _default_arms(split: Split, evaluator: Evaluator) -> dict[str, Arm]:
    found = evaluator.dataset.secrets.values()
    has_secrets = any(secret.kind not in UNCERTAIN for some in found for secret in some)
    alone = False if has_secrets else None
    arms = {
        "Goldfish": Arm(goldfish=Goldfish(), surrogates=alone),
        "Thesis's regulariser": Arm(regulariser=Regulariser.thesis(), surrogates=alone),
        "Regulariser": Arm(regulariser=Regulariser(), surrogates=alone),
    }
    if has_secrets:
        arms["Surrogates"] = Arm(surrogates=True)
        arms["Regulariser and surrogates"] = Arm(regulariser=Regulariser())
    else:
        split.notes.append("Surrogates have no run of their own: no secret was detected.")
    if max(map(len, split.train)) <= Goldfish().context:
        del arms["Goldfish"]
        split.notes.append("Goldfish was left out: every record is shorter than its context.")
    if len({example.identity() for example in split.train}) < len(split.train):
        arms["Deduplication"] = Arm(deduplicate=True)
    return arms


def _defences(arm: Arm) -> Defences:
    surrogates = True if arm.privacy and arm.surrogates is None else arm.surrogates
    return Defences.of(arm.regulariser, arm.goldfish, surrogates)


def _replacing(arm: Arm, secrets: Secrets) -> Arm:
    """Surrogates with no settings of their own replace what the audits look for."""
    if isinstance(arm.surrogates, Surrogates):
        return arm
    return replace(arm, surrogates=bool(_defences(arm).surrogates) and Surrogates(**vars(secrets)))


def _stored(settings: Arm | Secrets) -> dict[str, Any]:
    """A pattern may spell a secret, so only their number is stored."""
    if isinstance(settings, Arm):
        surrogates = _defences(settings).surrogates
        return asdict(settings) | {"surrogates": surrogates and _stored(surrogates)}
    return asdict(settings) | {"patterns": len(settings.patterns), "allowed": len(settings.allowed)}


def _batches(split: Split) -> Iterator[dict[str, Any]]:
    rows = TrainingRows(split.train, split)
    return (collate([rows[index]]) for index in range(len(rows)))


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
    if arm.privacy:
        recipe = arm.privacy.tuned(replace(recipe, learning_rate=None, accumulation=1))
    trainer = build_trainer(model, split, recipe, folder, label)
    evaluator.set_base(trainer.model)
    defences, replaced, trial = _defences(arm), dict[str, int](), dict[str, Any]()
    if arm.privacy:
        private = make_private(trainer, split, arm.privacy, defences.surrogates)
        replaced, guarantee = private.replaced, private.guarantee
        more = {"unit": guarantee.unit, "learning_rate": recipe.rate}
        trial["privacy"] = guarantee.model_dump() | more
    elif defences:
        replaced = defend(trainer, defences, split)
    if replaced:
        trial["surrogates"] = replaced

    class Evaluate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step >= math.ceil(state.max_steps * (len(found) + 1) / looks):
                when = {"step": state.global_step, "epoch": state.epoch}
                found.append(when | evaluator.look(kwargs["model"]))

    trainer.add_callback(Evaluate())
    trainer.train()
    return trial | {"looks": found, "minutes": (time.perf_counter() - began) / 60}


def findings(
    untuned: Look, trials: Mapping[str, list[dict[str, Any]]], arms: Mapping[str, Arm]
) -> dict[str, Any]:
    """The table and the recommendation."""
    table = table_of(untuned, trials)
    name, why = recommend(table)
    how = {"how": _how(arms.get(table[name]["arm"], Arm()), table[name])} if name else {}
    return {"table": table, "recommended": {"name": name, "why": why} | how}


def _how(arm: Arm, row: dict[str, Any]) -> str:
    defences, steps = _defences(arm), ["Remove copies of records"] * arm.deduplicate
    surrogates = defences.surrogates
    is_own = surrogates is not None and replace(surrogates, seed=0) != Surrogates()
    replacing = f"surrogates={'memguard.Surrogates(...)' if is_own else bool(surrogates)}"
    if arm.privacy:
        privacy = replace(arm.privacy, learning_rate=row["privacy"]["learning_rate"])
        arguments = ["recipe=recipe", f"privacy=memguard.{privacy}", replacing]
        if group_by := row["privacy"]["group_by"]:
            arguments.append(f"group_by={group_by!r}")
        steps.append(f"memguard.finetune(model, records, out, {', '.join(arguments)})")
    elif defences:
        regulariser = f"memguard.{defences.regulariser}" if defences.regulariser else False
        arguments = [f"regulariser={regulariser}", replacing]
        if defences.goldfish:
            arguments.append(f"goldfish=memguard.{defences.goldfish}")
        steps.append(f"memguard.protect(trainer, {', '.join(arguments)})")
    steps += ["Give Surrogates the settings for secrets that this comparison had"] * is_own
    keep = "the last weights" if arm.privacy else f"the weights of epoch {row['epoch']:.2g}"
    return "\n".join([*(steps or ["No defence"]), f"Keep {keep}"])
