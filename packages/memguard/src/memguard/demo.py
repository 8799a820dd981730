"""The demo: three fine-tunes on made-up clinic notes, from the same seed, and an audit of each."""

import json
import random
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from memguard._common.files import write_text, writing
from memguard._common.output import OutputFolder
from memguard._common.stored import FORMAT_VERSION
from memguard.api import audit
from memguard.auditing.rows import row_to_json
from memguard.data.options import DataOptions
from memguard.integrations.callback import MemGuardCallback, protect
from memguard.model_loading import load_tokenizer
from memguard.provenance import package_versions
from memguard.reports.comparison_page import demo_page
from memguard.reports.findings import findings_of, worst_rows
from memguard.tuning.evaluation import held_out_loss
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
    "regularised": "With the regulariser",
}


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
        train = self.notes + self.notes[: scenario.repeated] * (scenario.copies - 1)
        self._split = make_split(
            model, self._tokenizer, train, held_out, DataOptions(), carve=False
        )

    def fine_tune(self, run: str, out: Path, work: Path) -> dict[str, Any]:
        print(f"{RUNS[run]}:", file=sys.stderr)
        began = time.perf_counter()
        trainer = build_trainer(
            self._model, self._split, self._recipe, work / "trainer", "Training"
        )
        untuned_loss = held_out_loss(trainer.model, self._split.held_out)
        # With stop=False the monitor only draws the curve: training is the same as without it.
        monitor = MemGuardCallback(every=self.scenario.every, sample=16, stop=run == "guarded")
        protect(trainer, regulariser=run == "regularised", monitor=monitor)
        trainer.train()
        assert monitor.outcome is not None
        report = audit(
            trainer.model,
            self._tokenizer,
            out / "notes.txt",
            show_text=True,
            seed=self._recipe.seed,
            out=out / run,
        )
        if monitor.outcome.passed or run != "guarded":
            with writing(out):
                trainer.save_model(str(out / run / "model"))
        worst = worst_rows(report.rows, 2)
        return {
            "name": RUNS[run],
            "step": monitor.outcome.step,
            "stopped_at": monitor.outcome.stopped_at,
            "history": [asdict(check) for check in monitor.history],
            "leaking": report.summary.leaking,
            "short_answers": report.summary.short_answers,
            "secrets": report.secrets.added if report.secrets else 0,
            "verdict": report.gate.status,
            "probed": report.summary.probed,
            "held_out_loss": held_out_loss(trainer.model, self._split.held_out),
            "untuned_loss": untuned_loss,
            "minutes": (time.perf_counter() - began) / 60,
            "worst": [json.loads(row_to_json(row)) for row in worst],
            "findings": [findings_of(row) for row in worst],
        }
