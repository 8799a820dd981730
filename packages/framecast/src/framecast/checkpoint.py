"""What a run or an export knows of its tasks. It is stored in psvit's run.json, under one key."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

import psvit
from framecast._common.errors import InputError, unknown
from framecast._common.stored import FORMAT_VERSION, check_format
from framecast.codecs.labels import Label
from framecast.confidence import Calibration
from framecast.dataset import TaskData
from framecast.linear import Linear
from framecast.readers import Data, data_name
from framecast.splits import SplitRecord
from framecast.tasks import TASKS, Task, TaskLike, find_task, is_built_in, with_codec_fields

_KEY = "framecast"
# These tell which examples trained the model, so an export leaves them out.
_PRIVATE = {"data", "baseline", "split"}


class TaskRecord(BaseModel, extra="forbid", strict=True):
    is_built_in: bool
    data: str | None = None
    examples: dict[str, int]
    codecs: list[dict[str, Any]]
    columns: dict[str, Any]
    group_by: str | None
    splits_speakers: bool = False  # a run of 0.1.0 split spoken digits by recording
    baseline: Any = None
    split: SplitRecord | None = None
    # These are added when training ends.
    linear: Linear | None = None
    calibration: Calibration | None = None

    @classmethod
    def of(cls, data: TaskData, split: SplitRecord) -> Self:
        task, train = data.task, data.splits["train"]
        return cls(
            is_built_in=is_built_in(task),
            data=data.name,
            examples=data.sizes(),
            codecs=[asdict(codec) for codec in task.codecs],
            columns=dict(data.options.columns),
            group_by=data.options.group_by,
            splits_speakers=data.options.splits_speakers,
            baseline=task.baseline.learn(train.examples, map(train.truth, range(len(train)))),
            split=split,
        )


def as_facts(records: Mapping[str, TaskRecord]) -> dict[str, Any]:
    """For psvit to store."""
    tasks = {name: record.model_dump(exclude_unset=True) for name, record in records.items()}
    return {_KEY: {"format_version": FORMAT_VERSION, "tasks": tasks}}


def read_records(run: Mapping[str, Any], source: object) -> dict[str, TaskRecord]:
    """From the content of a run.json. A model that psvit trained has none."""
    if _KEY not in run:
        return {}
    try:
        check_format(run[_KEY], source)
        records = {name: TaskRecord(**values) for name, values in run[_KEY]["tasks"].items()}
        if records and all(_is_valid(*pair, run.get("is_export")) for pair in records.items()):
            return records
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError):
        pass
    raise InputError(f"The run.json of {source} is damaged. Copy it again.")


def _is_valid(name: str, record: TaskRecord, is_export: object) -> bool:
    if record.calibration and len(record.calibration.detectors) != len(record.codecs) - 1:
        return False
    usual = TASKS[name].codecs if record.is_built_in and name in TASKS else []
    for codec, values in zip(usual, record.codecs, strict=False):
        # A name that the codec lacks is refused later, with the name.
        is_typed = all(_is_like(x, getattr(codec, key, x)) for key, x in values.items())
        if not is_typed or (isinstance(codec, Label) and not values["vocabulary"]):
            return False
    return bool(is_export or (record.split and record.model_fields_set >= _PRIVATE))


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, list) and all(isinstance(word, str) and word for word in value)
    if isinstance(default, int):
        return isinstance(value, int) and (isinstance(default, bool) or value > 0)
    if isinstance(default, float):
        return isinstance(value, int | float) and 0 <= value < math.inf
    return isinstance(value, type(default))


class Checkpoint:
    """A run, an export or a model on the hub, without its weights."""

    def __init__(self, source: str | Path) -> None:
        self.source, self._run = source, psvit.read_run(source)
        self.records = read_records(self._run, source)
        if not self.records:
            raise InputError(f"{source} has no tasks: train it with `framecast train --init`.")
        self.built_in = [n for n, x in self.records.items() if x.is_built_in and n in TASKS]

    def task(self, given: TaskLike | None) -> Task:
        """With its vocabulary. A model's folder never says which file to run, so the user must."""
        names = list(self.records)
        if given is None and len(names) > 1:
            raise InputError(f"{self.source} has several tasks. Give --task: {', '.join(names)}.")
        given = names[0] if given is None else given
        if given in names and given not in self.built_in:
            raise InputError(f"{given} is not built in. Give the file that defines it with --task.")
        task = find_task(given)
        if task.name not in names:
            raise unknown(f"task in {self.source} called", task.name, names)
        try:
            return with_codec_fields(task, self.records[task.name].codecs)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The task {task.name} has other codecs than it was trained with ({error})."
            ) from error

    def task_trained_on(self, data: Data) -> str | None:
        """Of several tasks, the one that was trained on data of this name."""
        names = [name for name, x in self.records.items() if x.data == data_name(data)]
        return names[0] if len(names) == 1 else None

    def linear_scores(self) -> dict[str, tuple[str, float]]:
        """By task, the name and the validation score of its plain classifier."""
        fitted = {task: x.linear for task, x in self.records.items() if x.linear}
        return {task: (x.name, x.validation or 0) for task, x in fitted.items()}

    def training(self) -> dict[str, Any]:
        progress = self._run.get("progress", {})
        return {
            "parameters": self._run["parameters"],
            "steps": progress.get("step"),
            "minutes": progress["seconds"] / 60 if progress else None,
            "seed": self._run["recipe"]["seed"],
            "tasks": list(self.records),
        }

    def shareable(self) -> dict[str, TaskRecord]:
        """What an export keeps."""
        records = {}
        for name, record in self.records.items():
            is_plain = name in self.built_in and not TASKS[name].baseline.remembers_examples
            private = _PRIVATE - {"baseline"} if is_plain else _PRIVATE
            shared = record.model_dump(exclude={*private, "linear"}, exclude_unset=True)
            shared["splits_speakers"] = record.splits_speakers
            records[name] = TaskRecord(**shared)
        return records
