"""A tuning run that can be stopped at any moment and resumed."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from probes._common.errors import InputError
from probes._common.files import writing
from probes._common.output import OutputFolder, move_aside
from probes._common.progress import progress_bar
from probes._common.stored import read_json
from probes.features import loading
from probes.method.tuning import Tuner
from probes.reports.publishing import write_report
from probes.results import RESULT_FILES, Result, write_json
from probes.studies.unfinished import is_same_job

SAVE_SECONDS = 300.0
_MODEL_FILES = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
TUNED_FILES = RESULT_FILES | _MODEL_FILES | {"checkpoints"}


class TuningRun:
    """Training in a hidden folder, whose model moves out only when it is finished."""

    def __init__(self, output: OutputFolder, tuner: Tuner, tokenizer: Any) -> None:
        self._output, self.folder = output, output.work
        self._tuner, self._tokenizer = tuner, tokenizer
        self.losses: list[float] = []
        self.accuracies: list[float] = []

    def begin(self, job: dict[str, Any], *, overwrite: bool) -> None:
        self._job, record = job, self.folder / "run.json"
        is_resumed = is_same_job(record, job, overwrite=overwrite)
        self._output.start(resume=is_resumed)
        if is_resumed:
            stored = read_json(record, "losses", "accuracies")
            self.losses, self.accuracies = stored["losses"], stored["accuracies"]
            self._tuner.restore(safetensors.torch.load_file(self._file("state", len(self.losses))))

    def train(
        self, epochs: int, checkpoints: int, dev: list[torch.Tensor], labels: torch.Tensor
    ) -> None:
        tuner, saved = self._tuner, time.monotonic()
        marks = {
            round(n * tuner.steps / checkpoints) for n in range(checkpoints + 1) if checkpoints
        }
        if 0 in marks and not self.losses:
            self._export("checkpoints/step-0")
        with progress_bar("Tuning", tuner.steps, done=len(self.losses)) as advance:
            for step in range(len(self.losses) + 1, tuner.steps + 1):
                self.losses.append(tuner.step(step - 1))
                if not math.isfinite(self.losses[-1]):
                    raise InputError(
                        f"The loss is not finite at step {step}. Lower --learning-rate."
                    )
                if step in marks:
                    self._export(f"checkpoints/step-{step}")
                if step % (tuner.steps // epochs) == 0:
                    self.accuracies.append(float((tuner.predict(dev) == labels).double().mean()))
                    if self.accuracies[-1] > max(self.accuracies[:-1], default=-1):
                        self._write(tuner.weights(), self._file("epoch", len(self.accuracies)))
                if time.monotonic() - saved > SAVE_SECONDS:
                    self._save()
                    saved = time.monotonic()
                advance(1)
        best = self._file("epoch", int(np.argmax(self.accuracies)) + 1)
        tuner.restore(safetensors.torch.load_file(best))

    def deliver(self, result: Result) -> None:
        """The checkpoints move last: a run that resumes cannot make the early ones again."""
        self._export(".")
        out, checkpoints = self._output.path, self.folder / "model" / "checkpoints"
        made = set(checkpoints.parent.iterdir()) - {checkpoints}
        # Some tokenizers have further files of their own.
        move_aside(out, [path.name for path in made if (out / path.name).exists()])
        for path in made:
            path.rename(out / path.name)
        write_report(result, out)
        if checkpoints.exists():
            checkpoints.rename(out / checkpoints.name)

    def _file(self, kind: str, number: int) -> Path:
        return self.folder / f"{kind}-{number}.safetensors"

    def _save(self) -> None:
        """The record names the state, so it is written after it, and the old state goes last."""
        state = self._file("state", len(self.losses))
        self._write(self._tuner.state(), state)
        record = {"job": self._job, "losses": self.losses, "accuracies": self.accuracies}
        write_json(self.folder / "run.json", record)
        for old in set(self.folder.glob("state-*")) - {state}:
            old.unlink()

    def _write(self, tensors: dict[str, torch.Tensor], path: Path) -> None:
        with writing(self.folder):
            safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, path)

    def _export(self, name: str) -> None:
        with writing(self.folder), loading.quiet():
            self._tuner.model.save_pretrained(self.folder / "model" / name)
            self._tokenizer.save_pretrained(self.folder / "model" / name)
