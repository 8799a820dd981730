"""`predict`: answers for the user's own inputs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import psvit
from framecast import runs
from framecast._common.errors import InputError, note
from framecast._common.text import read_text
from framecast.answering import generated
from framecast.clips import encoded, separator
from framecast.codecs.base import Codec, Frames
from framecast.codecs.text import Text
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
        row, rest = dict(zip(columns, rest, strict=False)), rest[len(columns) :]
        for codec in chosen.inputs:
            if not codec.suffixes and codec.field in row:
                row[codec.field] = _content(row[codec.field], codec, chosen.name)
        found.append(Question(chosen, parsed(chosen.inputs, row, Finder(Path()))))
        for codec in chosen.inputs:
            for change in codec.changes(found[-1].fields[codec.field]):
                note(f"Input {len(found)}: {change}.")
    return found


def _suffix(given: Any) -> str:
    return Path(given).suffix.lower() if isinstance(given, str | Path) else ""


def _is_path(given: Any) -> bool:
    """A plain word is not one, though a folder here may have its name."""
    if not isinstance(given, str):
        return isinstance(given, Path)
    return bool(_suffix(given) or os.sep in given) and os.path.exists(given)


def _content(given: Any, codec: Codec, task: str) -> Any:
    """For a codec that reads no files: a file's name must not be answered for in its place."""
    is_text, suffix = isinstance(codec, Text), _suffix(given)
    if _is_path(given):
        if is_text and suffix == ".txt":
            return read_text(Path(given))
        if is_text or suffix in _MEDIA:
            way = ": the words themselves, or a .txt file" * is_text
            raise InputError(f"{given} is a file or folder, and {task} takes {codec.field}{way}.")
    elif is_text and suffix in {*_MEDIA, ".txt"}:
        note(f"There is no file {given!r:.80}, so it is taken as the {codec.field} itself.")
    return given


def _fitting(trained: runs.Trained, given: Any) -> str | None:
    """Of several tasks, the only one that takes such an input."""
    suffix, fitting = _suffix(given), []
    is_words = isinstance(given, str) and suffix not in _MEDIA and not _is_path(given)
    is_text = is_words or suffix == ".txt"
    for name in filter(trained.is_built_in, trained.tasks):
        suffixes = TASKS[name].inputs[0].suffixes
        fitting += [name] if suffix in suffixes or (is_text and not suffixes) else []
    return fitting[0] if len(fitting) == 1 else None
