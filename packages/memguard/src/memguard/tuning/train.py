"""The training half of `finetune`, which can be stopped at any point and run again."""

import json
import os
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from memguard._common.files import write_text, writing
from memguard._common.stored import FORMAT_VERSION
from memguard.auditing.report import Report
from memguard.auditing.run import Audit
from memguard.auditing.settings import RESULTS as AUDIT_RESULTS
from memguard.auditing.settings import Settings
from memguard.data.options import DataOptions, save_options
from memguard.data.sources import Records
from memguard.data.tokens import IGNORED_LABEL, runs
from memguard.defences.defence import Defences
from memguard.defences.regulariser import Regulariser
from memguard.distributed import Ranks
from memguard.hf_compat import reloadable_checkpoints
from memguard.integrations.callback import MemGuardCallback, saved_checkpoints
from memguard.integrations.trainer import add_defences, free_memory
from memguard.model_loading import load_tokenizer, save_base
from memguard.monitor.rollback import not_saved
from memguard.monitor.rules import Outcome
from memguard.provenance import package_versions, record_inputs, weights_digest
from memguard.tuning.evaluation import held_out_loss
from memguard.tuning.recipe import Recipe
from memguard.tuning.splits import Split, TrainingRows, make_split
from memguard.tuning.trainer import build_trainer

FAILED_MODEL = "failed-model"
RESULTS = ("model", FAILED_MODEL, "audit", "run.json")
_CHECKPOINTS = {"save_strategy": "steps", "save_steps": 0.1, "save_total_limit": 2}


class FineTune:
    """Making one reads and checks the records. Every process calls `prepare`, and then `train`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        records: Records,
        held_out: Records | None,
        options: DataOptions,
        recipe: Recipe,
        ranks: Ranks,
        *,
        monitor: bool,
    ) -> None:
        # An adapter names its base, and must find it from any working directory.
        name = os.path.expanduser(model)
        self._name = os.path.abspath(name) if os.path.isdir(name) else name
        self._recipe, self._ranks, self._monitor = recipe, ranks, monitor
        self.tokenizer = tokenizer = load_tokenizer(self._name)
        self._split = make_split(self._name, tokenizer, records, held_out, options, carve=False)
        if monitor:
            self._split.probeable()
        # Made now, to refuse data that it could not test before any training.
        self.audit = Audit(self._split.corpus, Settings(seed=recipe.seed), ranks)

    def prepare(self, defences: Defences, scratch: Path) -> None:
        """Load the model, and attach the defences."""
        split, recipe = self._split, self._recipe
        defences = _within_reach(defences, split)
        trainer: Any = build_trainer(self._name, split, recipe, scratch, "Training", **_CHECKPOINTS)
        if defences:
            add_defences(trainer, defences, split.public, "auto")
        self._trainer = trainer
        self._settings = {
            "recipe": asdict(recipe) | {"learning_rate": recipe.rate},
            "defences": asdict(defences) | {"monitor": self._monitor},
            "processes": self._ranks.count,
        }

    def train(self, work: Path) -> str | None:
        """Save the weights in `work`/model, or return why the monitor refused them."""
        trainer, split, ranks = self._trainer, self._split, self._ranks
        contents = {"the model": weights_digest(trainer.model), "the records": split.digest()}
        dated = self._settings | {"date": split.corpus.options.date}
        ranks.on_main(lambda: record_inputs(work, dated, contents))
        if not ranks.on_main(lambda: _has_trained(work)):
            trainer.args.output_dir = str(work)
            outcome = _train(trainer, split, work, ranks, monitor=self._monitor)
            if outcome and not outcome.passed:
                return not_saved(outcome.message)
            ranks.on_main(lambda: _save(trainer.model, self._name, split, work))
        # Makes room for the saved weights, which are what is audited.
        free_memory(trainer)
        ranks.on_main(lambda: _remove_finished_audit(work / "audit"))
        return None

    def save_summary(
        self, work: Path, report: Report | None = None, *, set_aside: bool = False
    ) -> None:
        """Write run.json. With `set_aside`, the weights first move to failed-model."""
        if set_aside:
            with writing(work):
                (work / "model").rename(work / FAILED_MODEL)
        summary = {
            "format_version": FORMAT_VERSION,
            "model": self._name,
            "settings": self._settings | {"data": asdict(self._split.corpus.options)},
            "seed": self._recipe.seed,
            "versions": package_versions(),
            "notes": self._split.notes,
            "verdict": report.gate.status if report else "fail",
            "saved_in": report and (FAILED_MODEL if set_aside else "model"),
            "audit": report and asdict(report.summary),
        }
        results = json.loads((work / "training.json").read_text(encoding="utf-8"))
        write_text(work / "run.json", json.dumps(summary | results, indent=1))


def _within_reach(defences: Defences, split: Split) -> Defences:
    """Short answers give a regulariser nothing. One that the user set up still refuses."""
    if defences.regulariser != (default := Regulariser()):
        return defences
    size, rows = min(default.sizes), TrainingRows(split.train, split)
    taught = (np.array(rows[index]["labels"]) != IGNORED_LABEL for index in range(len(rows)))
    if any(span.size >= size for mask in taught for span in runs(mask)):
        return defences
    split.notes.append(f"The regulariser was off: no answer has the {size} tokens that it acts on.")
    return replace(defences, regulariser=None)


def _train(
    trainer: Any, split: Split, work: Path, ranks: Ranks, *, monitor: bool
) -> Outcome | None:
    def loss() -> float | None:
        return held_out_loss(trainer.model, split.held_out) if split.held_out else None

    began, untuned_loss = time.perf_counter(), loss()
    watcher = MemGuardCallback(seed=trainer.args.seed, public=split.public) if monitor else None
    if watcher:
        trainer.add_callback(watcher)
    with writing(work), reloadable_checkpoints(trainer.model):
        trainer.train(resume_from_checkpoint=ranks.on_main(lambda: _last_whole_checkpoint(work)))
    outcome = watcher.outcome if watcher else None
    results = {
        "steps": trainer.state.global_step,
        "minutes": (time.perf_counter() - began) / 60,
        "held_out_loss": {"untuned": untuned_loss, "tuned": loss()},
        "monitor": outcome and outcome.message,
        "log": trainer.state.log_history,
    }
    ranks.on_main(lambda: write_text(work / "training.json", json.dumps(results)))
    return outcome


def _last_whole_checkpoint(work: Path) -> str | None:
    """The Trainer writes its state last, so a kill can leave a checkpoint without one."""
    for path in reversed(saved_checkpoints(work).values()):
        try:
            json.loads((path / "trainer_state.json").read_text(encoding="utf-8"))
        except (OSError, ValueError):
            shutil.rmtree(path)
        else:
            return str(path)
    return None


def _save(model: Any, base: str, split: Split, work: Path) -> None:
    temporary = work / "model.tmp"
    with writing(work.parent):
        shutil.rmtree(temporary, ignore_errors=True)
        model.save_pretrained(temporary)
        split.corpus.tokenizer.save_pretrained(temporary)
        save_options(split.corpus.options, temporary)
        if not hasattr(model, "disable_adapter"):  # an adapter names its base itself
            save_base(base, temporary)
        temporary.rename(work / "model")


def _has_trained(work: Path) -> bool:
    if (work / FAILED_MODEL).exists():  # killed just before the end: the audit is made again
        with writing(work):
            (work / FAILED_MODEL).rename(work / "model")
    return (work / "model").exists()


def _remove_finished_audit(folder: Path) -> None:
    """One that a kill left just before the end. A report cannot be loaded, so it is made again."""
    if any((folder / name).exists() for name in AUDIT_RESULTS):
        with writing(folder):
            shutil.rmtree(folder)
