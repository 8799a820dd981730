"""A run's folder: its settings, its best model, and the state that it resumes from."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from psvit import storage
from psvit._common import files
from psvit._common.errors import InputError, note
from psvit._common.output import OutputFolder
from psvit.training.recipe import INCIDENTAL

_STATES = ("resume.safetensors", "resume-before.safetensors")
LOGS = "tensorboard"
_RESULTS = (storage.CONFIG, storage.WEIGHTS, storage.RUN, storage.HISTORY, LOGS, *_STATES)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float | None = None
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation


class RunFolder:
    def __init__(self, path: str | Path, *, overwrite: bool) -> None:
        self.path, self._overwrite = Path(path).expanduser(), overwrite
        may_use = overwrite or (self.path / storage.RUN).exists()
        self.output = OutputFolder(self.path, "train", _RESULTS, overwrite=may_use)

    def stored(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """The run that is here, if it is to be resumed."""
        if self._overwrite or not (self.path / storage.RUN).exists():
            return None
        stored = storage.read_settings(self.path)
        if stored.get("is_export"):
            raise InputError(
                f"{self.path} is an export, which cannot be resumed. To train it further, give it "
                "as --init, and choose another --out."
            )
        if changes := list(_changes(json.loads(json.dumps(settings)), stored)):
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. Use those to "
                "resume it, choose another --out, or pass --overwrite to move it aside."
            )
        return stored

    def start(self, facts: Mapping[str, Any]) -> None:
        self.output.move_aside()
        storage.write_json(self.path / storage.RUN, facts)

    def save_state(self, state: Mapping[str, Tensor], progress: Progress) -> None:
        """The state before is kept, in case a disk loses this one."""
        latest, before = (self.path / name for name in _STATES)
        with files.writing(self.path):
            if latest.exists():
                latest.replace(before)
        storage.write_tensors(latest, state, {"progress": json.dumps(asdict(progress))})

    def finish(self, progress: Progress) -> None:
        storage.write_json(self.path / storage.HISTORY, asdict(progress))
        (self.path / _STATES[1]).unlink(missing_ok=True)

    def finished(self) -> Progress | None:
        """A finished run needs no state, and its owner may have deleted that to save space."""
        if not all((self.path / name).exists() for name in (storage.HISTORY, storage.WEIGHTS)):
            return None
        stored = storage.read_history(self.path / storage.HISTORY)
        return Progress(**{name: stored[name] for name in asdict(Progress()) if name in stored})

    def read_state(self) -> tuple[dict[str, Tensor], Progress] | None:
        damage = None
        for path in (self.path / name for name in _STATES if (self.path / name).exists()):
            try:
                state, facts = storage.read_tensors(path)
            except InputError as error:
                damage = damage or error
                continue
            progress = Progress(**json.loads(facts["progress"]))
            if damage:
                note(f"{_STATES[0]} is damaged, so the run goes on from step {progress.step:,}.")
                (self.path / _STATES[0]).unlink(missing_ok=True)
            return state, progress
        if damage:
            raise InputError(f"{damage} Or pass --overwrite to start again.")
        return None


def _changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> Iterator[str]:
    for name, now in new.items():
        was = old.get(name, now)  # a setting that an older psvit did not have
        if isinstance(now, dict) and isinstance(was, dict):
            yield from _changes(now, was)
        elif now != was and name not in (*INCIDENTAL, "backend"):
            is_hash = isinstance(now, str) and len(now) == 64
            yield f"the {name} changed" if is_hash else f"{name} was {was}, now {now}"
