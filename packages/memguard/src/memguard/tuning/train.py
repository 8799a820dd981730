"""A fine-tune that ends with an audit of the weights that it saved."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from memguard._common.files import write_text, writing
from memguard._common.output import OutputFolder
from memguard._common.stored import FORMAT_VERSION
from memguard.auditing.job import Audit
from memguard.auditing.models import Candidate, default_base
from memguard.auditing.report import Report
from memguard.auditing.settings import RESULTS as AUDIT_RESULTS
from memguard.auditing.settings import Settings
from memguard.data.options import DataOptions, resumed, save_options
from memguard.data.sources import Records
from memguard.data.tokens import IGNORED_LABEL, runs
from memguard.defences.choice import Choice
from memguard.defences.goldfish import Goldfish
from memguard.defences.regulariser import Regulariser
from memguard.distributed import Ranks, launched
from memguard.errors import VerdictError
from memguard.integrations.trainer import MemGuardCallback, protect, saved_checkpoints
from memguard.model_loading import load_model, load_tokenizer, save_base
from memguard.monitor.messages import not_saved
from memguard.monitor.rules import Outcome
from memguard.provenance import package_versions, weights_digest
from memguard.reports.audit_files import save_report
from memguard.reports.stored_report import StoredRows
from memguard.resuming import record_inputs
from memguard.tuning.quality import held_out_loss
from memguard.tuning.recipe import Recipe
from memguard.tuning.splits import Split, TrainingRows, make_split
from memguard.tuning.trainer import build_trainer

_FAILED_MODEL = "failed-model"
_RESULTS = ("model", _FAILED_MODEL, "audit", "run.json")
_CHECKPOINTS = {"save_strategy": "steps", "save_steps": 0.1, "save_total_limit": 2}


def finetune(
    model: str | os.PathLike[str],
    records: Records,
    out: str | os.PathLike[str],
    *,
    held_out: Records | None = None,
    options: DataOptions | None = None,
    recipe: Recipe | None = None,
    regulariser: Regulariser | bool = True,
    goldfish: Goldfish | bool = False,
    monitor: bool = False,
    report_only: bool = False,
    overwrite: bool = False,
) -> Report:
    """Fine-tune a stored model into `out`/model, and return the audit saved in `out`/audit.

    Weights that fail the audit go to `out`/failed-model instead, unless `report_only`. If the
    monitor passed none, nothing is saved and `VerdictError` is raised.

    Called again after an interruption, it resumes. Under a launcher, every process calls it.
    """
    folder, recipe = Path(out).expanduser(), recipe or Recipe()
    # An adapter names its base, and must find it from any working directory.
    name = os.path.expanduser(model)
    name = os.path.abspath(name) if os.path.isdir(name) else name
    inputs = (name, records, held_out)
    output = OutputFolder(folder, "finetune", _RESULTS, inputs=inputs, overwrite=overwrite)
    choice = Choice.of(regulariser, goldfish)
    with launched(recipe.device) as (ranks, device), ExitStack() as stack:
        ranks.on_main(output.check)
        tokenizer = load_tokenizer(name)
        options = resumed(options, folder, overwrite=overwrite)
        split = make_split(name, tokenizer, records, held_out, options, carve=False)
        if monitor:
            split.probeable()
        # Made now, to refuse data that it could not test before any training.
        audit = Audit(split.corpus, Settings(seed=recipe.seed), ranks)
        choice = _within_reach(choice, split)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trainer: Any = build_trainer(name, split, recipe, scratch, "Training", **_CHECKPOINTS)
        if choice:
            protect(
                trainer,
                regulariser=choice.regulariser or False,
                goldfish=goldfish,
                public=split.public,
            )
        settings = {
            "recipe": asdict(recipe) | {"learning_rate": recipe.rate},
            "defences": asdict(choice) | {"monitor": monitor},
            "processes": ranks.count,
        }

        # Only now, with everything checked, do earlier results move aside.
        work = ranks.on_main(lambda: stack.enter_context(output).start())
        contents = {"the model": weights_digest(trainer.model), "the records": split.digest()}
        dated = settings | {"date": split.corpus.options.date}
        ranks.on_main(lambda: record_inputs(work, dated, contents))
        summary = {
            "format_version": FORMAT_VERSION,
            "model": name,
            "settings": settings | {"data": asdict(split.corpus.options)},
            "seed": recipe.seed,
            "versions": package_versions(),
            "notes": split.notes,
            "verdict": "fail",
            "saved_in": None,
            "audit": None,
        }
        if not ranks.on_main(lambda: _has_trained(work)):
            trainer.args.output_dir = str(work)
            outcome = _train(trainer, split, work, ranks, monitor=monitor)
            if outcome and not outcome.passed:
                ranks.on_main(lambda: _save_summary(work, summary))
                ranks.on_main(stack.close)
                raise VerdictError(not_saved(outcome.message))
            ranks.on_main(lambda: _save(trainer.model, name, split, work))
        # Makes room for the saved weights, which are what is audited.
        trainer.model.to("meta")
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.callback_handler.optimizer = trainer.callback_handler.lr_scheduler = None
        trainer.accelerator.free_memory()

        saved = work / "model"
        ranks.on_main(lambda: _remove_finished_audit(work / "audit"))
        base = default_base(str(saved), tokenizer)
        report = audit.run(
            Candidate(partial(load_model, saved, device=device), str(folder / "model"), saved),
            work / "audit",
            overwrite=False,
            base=Candidate(partial(load_model, base, device=device), base) if base else None,
        )
        verdict, saved_in = report.gate.status, "model"
        if verdict == "fail" and not report_only:
            saved_in = _FAILED_MODEL
            report.about["model"]["name"] = str(folder / saved_in)
            ranks.on_main(lambda: _set_aside(report, work))
        summary |= {"verdict": verdict, "saved_in": saved_in, "audit": asdict(report.summary)}
        ranks.on_main(lambda: _save_summary(work, summary))
        ranks.on_main(stack.close)  # no rank reads the results before they are in place
    return replace(report, rows=StoredRows(folder / "audit"))


def _within_reach(choice: Choice, split: Split) -> Choice:
    """Short answers give a regulariser nothing. One that the user set up still refuses."""
    if choice.regulariser != (default := Regulariser()):
        return choice
    size, rows = min(default.sizes), TrainingRows(split.train, split)
    taught = (np.array(rows[index]["labels"]) != IGNORED_LABEL for index in range(len(rows)))
    if any(span.size >= size for mask in taught for span in runs(mask)):
        return choice
    split.notes.append(f"The regulariser was off: no answer has the {size} tokens that it acts on.")
    return replace(choice, regulariser=None)


def _train(
    trainer: Any, split: Split, work: Path, ranks: Ranks, *, monitor: bool
) -> Outcome | None:
    def loss() -> float | None:
        return held_out_loss(trainer.model, split.held_out) if split.held_out else None

    began, untuned_loss = time.perf_counter(), loss()
    watcher = MemGuardCallback(seed=trainer.args.seed, public=split.public) if monitor else None
    if watcher:
        trainer.add_callback(watcher)
    with writing(work), _reloadable_checkpoints(trainer.model):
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


@contextmanager
def _reloadable_checkpoints(model: Any) -> Iterator[None]:
    """Some weights are saved under older names (GPT-NeoX's head), which a resume would skip."""
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained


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


def _set_aside(report: Report, work: Path) -> None:
    save_report(report, work / "audit")  # under the model's new name
    with writing(work):
        (work / "model").rename(work / _FAILED_MODEL)


def _has_trained(work: Path) -> bool:
    if (work / _FAILED_MODEL).exists():  # killed just before the end: the audit is made again
        with writing(work):
            (work / _FAILED_MODEL).rename(work / "model")
    return (work / "model").exists()


def _remove_finished_audit(folder: Path) -> None:
    """One that a kill left just before the end. A report cannot be loaded, so it is made again."""
    if any((folder / name).exists() for name in AUDIT_RESULTS):
        with writing(folder):
            shutil.rmtree(folder)


def _save_summary(work: Path, summary: dict[str, Any]) -> None:
    results = json.loads((work / "training.json").read_text(encoding="utf-8"))
    write_text(work / "run.json", json.dumps(summary | results, indent=1))
