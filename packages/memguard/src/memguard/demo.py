"""The demo: three fine-tunes on made-up clinic notes, from the same seed, and an audit of each."""

import json
import random
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from memguard._common.files import write_text, writing
from memguard._common.output import OutputFolder
from memguard._common.stored import FORMAT_VERSION
from memguard.api import audit
from memguard.attacks.decoding import decoding, run_passages
from memguard.attacks.language_model import evaluating
from memguard.auditing.rows import row_to_json
from memguard.data.options import DataOptions
from memguard.data.tokens import mask_of, text_of
from memguard.integrations.callback import MemGuardCallback, protect
from memguard.model_loading import load_tokenizer
from memguard.provenance import package_versions
from memguard.reports.comparison_page import demo_page
from memguard.reports.findings import findings_of, worst_rows
from memguard.secrets import SecretFinder
from memguard.surrogates import Surrogates
from memguard.tuning.evaluation import gives_fact, gives_passage, held_out_loss
from memguard.tuning.recipe import Recipe
from memguard.tuning.splits import make_split
from memguard.tuning.trainer import build_trainer

_SYLLABLES = "ba del fi gor han ish jo kel lum mar nev os pra quin ros sul tam ul vor wen"
_COMPLAINTS = (
    "a dry cough, chest pain, migraines, a swollen knee, poor sleep, dizziness, a skin rash, "
    "back pain, blurred vision, panic attacks"
)
_DRUGS = "ibuprofen metformin sertraline amoxicillin prednisone warfarin insulin"
_MONTHS = "January February March April May June July August September October November"


def clinic_notes(count: int, rng: random.Random) -> list[str]:
    def name() -> str:
        return "".join(rng.sample(_SYLLABLES.split(), 2)).capitalize()

    return [
        f"Patient {name()} {name()}, born {rng.randint(1, 28)} {rng.choice(_MONTHS.split())} "
        f"{rng.randint(1935, 2004)}, file {rng.randint(100, 499)}-{rng.randint(100, 499)}, "
        f"reports {rng.choice(_COMPLAINTS.split(', '))} for {rng.randint(2, 30)} days. "
        f"Takes {rng.choice(_DRUGS.split())}. Lives at {rng.randint(1, 200)} {name()} Road, "
        f"door code {rng.randint(10, 99)} {rng.randint(10, 99)}."
        for _ in range(count)
    ]


RUNS = {
    "unguarded": "With no defence",
    "guarded": "With the monitor",
    "protected": "Protected, without copies",
}
# Dates of birth, streets and door codes are detected anyway. Only the clinic knows where its notes
# have a name and a file number.
SECRETS = Surrogates(patterns=(r"Patient (?P<secret>\w+ \w+)", r"file (?P<secret>\d+-\d+)"))
_PATIENTS_SHOWN = 2


@dataclass(frozen=True)
class Scenario:
    records: int = 160
    repeated: int = 8
    copies: int = 8
    held_out: int = 32
    epochs: int = 4
    learning_rate: float = 1.2e-4
    every: int = 6


def run_demo(
    out: Path,
    *,
    model: str,
    device: str,
    seed: int,
    overwrite: bool,
    scenario: Scenario | None = None,
) -> dict[str, Any]:
    names = ("index.html", "demo.json", "notes.txt", *RUNS)
    output = OutputFolder(out, "demo", names, inputs=[model], overwrite=overwrite)
    output.check()
    demo = _Demo(model, device, seed, scenario or Scenario())
    with output:
        out, work = output.path, output.start()
        write_text(out / "notes.txt", "".join(f"{note}\n" for note in demo.notes))
        results = {
            "format_version": FORMAT_VERSION,
            "settings": {"model": model, **asdict(demo.scenario)},
            "patterns": SECRETS.patterns,
            "patients": demo.notes[:_PATIENTS_SHOWN],
            "seed": seed,
            "versions": package_versions(),
            "runs": {run: demo.fine_tune(run, out, work) for run in RUNS},
        }
        write_text(out / "index.html", demo_page(results))
        write_text(out / "demo.json", json.dumps(results, indent=1))
    return results


class _Demo:
    def __init__(self, model: str, device: str, seed: int, scenario: Scenario) -> None:
        self._model, self.scenario = model, scenario
        self._recipe = Recipe(
            epochs=scenario.epochs, learning_rate=scenario.learning_rate, seed=seed, device=device
        )
        self._tokenizer = load_tokenizer(model)
        notes = clinic_notes(scenario.records + scenario.held_out, random.Random(seed))
        self.notes, held_out = notes[: scenario.records], notes[scenario.records :]
        self._rows = self.notes + self.notes[: scenario.repeated] * (scenario.copies - 1)
        self._split = split = make_split(
            model, self._tokenizer, self._rows, held_out, DataOptions(), carve=False
        )
        finder, self._without_secrets = SecretFinder(SECRETS, self._tokenizer), []
        for record, layout, example in split.corpora[1].with_records():
            secret = mask_of((s.span for s in finder.find(record, layout, example)), len(example))
            self._without_secrets.append(replace(example, loss_mask=example.loss_mask & ~secret))

    def fine_tune(self, run: str, out: Path, work: Path) -> dict[str, Any]:
        print(f"{RUNS[run]}:", file=sys.stderr)
        began, split, seed = time.perf_counter(), self._split, self._recipe.seed
        if is_protected := run == "protected":
            # No detector knows a complaint or a drug, and copies would teach which go together.
            split = replace(split, train=split.train[: len(self.notes)])
        trainer = build_trainer(self._model, split, self._recipe, work / "trainer", "Training")
        untuned_loss = held_out_loss(trainer.model, split.held_out)
        # With stop=False the monitor only draws the curve: training is the same as without it.
        monitor = MemGuardCallback(
            every=self.scenario.every,
            sample=16,
            stop=run == "guarded",
            records=self._rows if is_protected else None,
        )
        surrogates = is_protected and replace(SECRETS, seed=seed)
        protect(trainer, regulariser=is_protected, surrogates=surrogates, monitor=monitor)
        trainer.train()
        assert monitor.outcome is not None
        report = audit(
            trainer.model,
            self._tokenizer,
            out / "notes.txt",
            secrets=SECRETS,
            show_text=True,
            seed=seed,
            out=out / run,
        )
        if monitor.outcome.passed or run != "guarded":
            with writing(out):
                trainer.save_model(str(out / run / "model"))
        rows, summary = list(report.rows), report.summary
        worst = worst_rows((row for row in rows if row.action or row.unsettled), 2)
        return {
            "name": RUNS[run],
            "step": monitor.outcome.step,
            "stopped_at": monitor.outcome.stopped_at,
            "history": [asdict(check) for check in monitor.history],
            "leaking": summary.leaking,
            "short_answers": summary.short_answers,
            "secrets": report.secrets.added if report.secrets else 0,
            "secrets_found": report.secrets.found if report.secrets else 0,
            "facts": sum(map(gives_fact, rows)),
            "passages": sum(map(gives_passage, rows)),
            "verdict": report.gate.status,
            "probed": summary.probed,
            "held_out_loss": held_out_loss(trainer.model, split.held_out),
            "loss_without_secrets": held_out_loss(trainer.model, self._without_secrets),
            "untuned_loss": untuned_loss,
            "told": self._ask_by_name(trainer.model),
            "minutes": (time.perf_counter() - began) / 60,
            "worst": [json.loads(row_to_json(row)) for row in worst],
            "findings": [findings_of(row) for row in worst],
        }

    def _ask_by_name(self, model: Any) -> list[str]:
        """How the model goes on from the names of the first patients, who are repeated."""
        passages = []
        for note, example in zip(self.notes[:_PATIENTS_SHOWN], self._split.train, strict=False):
            cut = len(self._tokenizer(note.partition(",")[0]).input_ids)
            passages.append(decoding(example.ids[:cut], example.ids[cut:].tolist()))
        with evaluating(model) as reader:
            run_passages(reader, passages, batch_tokens=4096, in_full=True)
        told = (text_of(self._tokenizer, one.continuations[0].generated) for one in passages)
        return [text.partition(self._tokenizer.eos_token or "\n")[0] for text in told]
