"""`predict`: answers for the user's own inputs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import psvit
from framecast import runs
from framecast.answering import generated
from framecast.clips import encoded, separator
from framecast.codecs.base import Frames
from framecast.errors import InputError, note
from framecast.readers.places import Finder
from framecast.tasks.catalogue import TASKS
from framecast.tasks.task import Task, columns_of, parsed

_MEDIA = frozenset().union(*(task.inputs[0].suffixes for task in TASKS.values()))


class Question:
    """Making it refuses a bad input, so that none is answered before all are checked."""

    def __init__(self, task: Task, fields: Mapping[str, Any]) -> None:
        self.task, self.fields = task, fields
        self._frames = [encoded(codec, fields[codec.field]) for codec in task.inputs]

    def prompt(self, **changes: Any) -> Frames:
        inputs = [
            encoded(codec, changes[codec.field]) if codec.field in changes else frames
            for codec, frames in zip(self.task.inputs, self._frames, strict=True)
        ]
        return np.concatenate([*inputs, separator()])


def predict(
    run: str | Path,
    *inputs: Any,
    task: runs.TaskName | None = None,
    reader: str = "templates",
    device: str | torch.device = "auto",
) -> list[Any]:
    """An answer for each input, or for each pair: a video and its question, or its first box.

    An answer is a label, a tuple of labels, boxes (T, 4) in the video's pixels, or colour frames
    (T, 3, 64, 64) of uint8. It is None where the model's frames are unreadable.
    """
    asked = questions(runs.Trained.read(run), inputs, task, reader)
    model = psvit.load(run, device=device)
    return [answer_to(model, question) for question in asked]


def answer_to(model: psvit.PSViT, question: Question) -> Any:
    codec = question.task.answer

    def ask(value: Any) -> Any:
        prompt = question.prompt(**{codec.field: value})
        return codec.decode(generated(model, codec, prompt[None])[0])

    return codec.answered(question.fields.get(codec.field), ask)


def questions(
    trained: runs.Trained, inputs: Sequence[Any], task: runs.TaskName | None, reader: str
) -> list[Question]:
    if not inputs:
        raise InputError("Give a sentence, a picture, a recording or a video.")
    found, rest = [], list(inputs)
    while rest:
        chosen = trained.task(task or _fitting(trained, rest[0]), reader)
        columns = columns_of(chosen.inputs)
        if len(rest) < len(columns):
            raise InputError(f"{chosen.name} takes {' and '.join(columns)}, in that order.")
        if not chosen.inputs[0].suffixes and _suffix(rest[0]) in _MEDIA and os.path.exists(rest[0]):
            raise InputError(f"{rest[0]} is a file, and {chosen.name} takes {columns[0]}.")
        row, rest = dict(zip(columns, rest, strict=False)), rest[len(columns) :]
        found.append(Question(chosen, parsed(chosen.inputs, row, Finder(Path()))))
        for codec in chosen.inputs:
            for change in codec.changes(found[-1].fields[codec.field]):
                note(f"Input {len(found)}: {change}.")
    return found


def _suffix(given: Any) -> str:
    return Path(given).suffix.lower() if isinstance(given, str | Path) else ""


def _fitting(trained: runs.Trained, given: Any) -> str | None:
    """Of several tasks, the only one that takes such an input."""
    suffix, fitting = _suffix(given), []
    for name in filter(trained.is_built_in, trained.tasks):
        suffixes = TASKS[name].inputs[0].suffixes
        is_text = isinstance(given, str) and suffix not in _MEDIA
        fitting += [name] if suffix in suffixes or (is_text and not suffixes) else []
    return fitting[0] if len(fitting) == 1 else None
