"""What a run knows of its tasks. It lies among psvit's facts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psvit
from framecast import splitting
from framecast._common.errors import InputError, unknown
from framecast._common.stored import FORMAT_VERSION, check_format
from framecast.codecs import tesseract
from framecast.codecs.labels import Label
from framecast.tasks.catalogue import TASKS, find_task
from framecast.tasks.task import Task, restored

KEY = "framecast"
_SHARED: Mapping[str, Any] = {
    "is_built_in": bool,
    "examples": dict,
    "codecs": list,
    "columns": dict,
    "group_by": str | None,
}
# These tell which examples trained the model, so an export has none of them.
_PRIVATE: Mapping[str, Any] = {"data": str, "baseline": object, "split": dict}
TaskName = str | Path | Task


@dataclass(frozen=True)
class Trained:
    source: str | Path
    run: Mapping[str, Any]
    tasks: Mapping[str, Mapping[str, Any]]

    @classmethod
    def read(cls, source: str | Path) -> "Trained":
        run = psvit.read_run(source)
        if KEY not in run:
            raise InputError(f"{source} has no tasks: train it with `framecast train --init`.")
        try:
            check_format(run[KEY], source)
            tasks = run[KEY].get("tasks", {})
            kinds = {**_SHARED, **({} if run.get("is_export") else _PRIVATE)}
            is_whole = tasks and all(_is_whole(name, x, kinds) for name, x in tasks.items())
        except InputError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError):
            is_whole = False
        if not is_whole:
            raise InputError(f"The run.json of {source} is damaged. Copy it again.")
        return cls(source, run, tasks)

    def task(self, given: TaskName | None, reader: str = "templates") -> Task:
        """With its vocabulary. A model's folder never says which file to run, so the user must."""
        if given is None and len(self.tasks) > 1:
            raise InputError(
                f"{self.source} has several tasks. Give --task: {', '.join(self.tasks)}."
            )
        given = next(iter(self.tasks)) if given is None else given
        if isinstance(given, str) and given in self.tasks and not self.is_built_in(given):
            raise InputError(f"{given} is not built in. Give the file that defines it with --task.")
        task = find_task(given)
        if task.name not in self.tasks:
            raise unknown(f"task in {self.source} called", task.name, self.tasks)
        return with_reader(restored(task, self.tasks[task.name]["codecs"]), reader)

    def is_built_in(self, name: str) -> bool:
        return name in TASKS and bool(self.tasks[name]["is_built_in"])

    def shareable(self) -> dict[str, Any]:
        """What an export keeps."""
        tasks = {}
        for name, facts in self.tasks.items():
            tasks[name] = {key: facts[key] for key in _SHARED}
            tasks[name]["splits_speakers"] = splits_speakers(facts)
            is_plain = self.is_built_in(name) and not TASKS[name].baseline.remembers_examples
            if is_plain and "baseline" in facts:
                tasks[name]["baseline"] = facts["baseline"]
        return {"format_version": FORMAT_VERSION, "tasks": tasks}

    def budget(self) -> dict[str, Any]:
        progress = self.run.get("progress", {})
        return {
            "parameters": self.run["parameters"],
            "steps": progress.get("step"),
            "minutes": progress["seconds"] / 60 if progress else None,
            "seed": self.run["recipe"]["seed"],
            "tasks": list(self.tasks),
        }


def splits_speakers(facts: Mapping[str, Any]) -> bool:
    """A run of 0.1.0 split spoken digits by recording, and that split stays its own."""
    return bool(facts.get("splits_speakers"))


def _is_whole(name: str, facts: Mapping[str, Any], kinds: Mapping[str, Any]) -> bool:
    if "split" in facts:
        splitting.check_record(facts["split"])
    usual = TASKS[name].codecs if facts["is_built_in"] and name in TASKS else []
    for codec, values in zip(usual, facts["codecs"], strict=False):
        # A name that the codec lacks is refused later, with the name.
        is_typed = all(_is_like(x, getattr(codec, key, x)) for key, x in values.items())
        has_words = not isinstance(codec, Label) or values["vocabulary"]
        if not (is_typed and has_words):
            return False
    return all(isinstance(facts[key], kind) for key, kind in kinds.items())


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, list) and all(isinstance(word, str) and word for word in value)
    if isinstance(default, int):
        return isinstance(value, int) and (isinstance(default, bool) or value > 0)
    return isinstance(value, type(default))


def with_reader(task: Task, reader: str) -> Task:
    if reader not in ("templates", "tesseract"):
        raise unknown("reader", reader, ("templates", "tesseract"))
    if reader == "templates":
        return task
    if not isinstance(task.answer, Label):
        raise InputError(f"{task.name} does not answer in words, so Tesseract has nothing to read.")
    tesseract.program()
    return replace(task, answer=replace(task.answer, reader="tesseract"))
