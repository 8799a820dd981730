"""Running a model on the user's own inputs, for its answers or for its attention maps."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import psvit
from framecast._common.errors import InputError, note
from framecast._common.text import read_text
from framecast.checkpoint import Checkpoint
from framecast.codecs import AnswerCodec, Array, Codec, Frames
from framecast.codecs.text import Text
from framecast.dataset import checked_encode, clip_of
from framecast.generate import generate_frames
from framecast.readers.files import FileFinder
from framecast.tasks import TASKS, Task, TaskLike, columns_of, parse_row, with_reader

_MEDIA = frozenset().union(*(task.inputs[0].suffixes for task in TASKS.values()))


class Query:
    """One input. Making it refuses a bad one, so that none is answered before all are checked."""

    def __init__(self, task: Task, fields: Mapping[str, Any]) -> None:
        self.task, self.fields = task, fields
        self._frames = [checked_encode(codec, fields[codec.field]) for codec in task.inputs]

    def prompt(self, **changes: Any) -> Frames:
        inputs = [
            checked_encode(codec, changes[codec.field]) if codec.field in changes else frames
            for codec, frames in zip(self.task.inputs, self._frames, strict=True)
        ]
        return clip_of(inputs)


def parse_inputs(
    checkpoint: Checkpoint, inputs: Sequence[Any], task: TaskLike | None, reader: str
) -> list[Query]:
    if not inputs:
        raise InputError("Give a sentence, an image, a recording or a video.")
    found, rest = [], list(inputs)
    while rest:
        chosen = with_reader(checkpoint.task(task or _task_for(checkpoint, rest[0])), reader)
        columns = columns_of(chosen.inputs)
        if len(rest) < len(columns):
            raise InputError(f"{chosen.name} takes {' and '.join(columns)}, in that order.")
        row, rest = dict(zip(columns, rest, strict=False)), rest[len(columns) :]
        for codec in chosen.inputs:
            if not codec.suffixes and codec.field in row:
                row[codec.field] = _content(row[codec.field], codec, chosen.name)
        found.append(Query(chosen, parse_row(chosen.inputs, row, FileFinder(Path()))))
        for codec in chosen.inputs:
            for change in codec.changes(found[-1].fields[codec.field]):
                note(f"Input {len(found)}: {change}.")
    return found


def _task_for(checkpoint: Checkpoint, given: Any) -> str | None:
    """Of several tasks, the only one that takes such an input."""
    suffix = _suffix(given)
    is_words = isinstance(given, str) and suffix not in _MEDIA and not _is_path(given)
    is_text = is_words or suffix == ".txt"
    takes = {name: TASKS[name].inputs[0].suffixes for name in checkpoint.built_in}
    fitting = [name for name, own in takes.items() if suffix in own or (is_text and not own)]
    return fitting[0] if len(fitting) == 1 else None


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


def _suffix(given: Any) -> str:
    return Path(given).suffix.lower() if isinstance(given, str | Path) else ""


def _is_path(given: Any) -> bool:
    """A plain word is not one, though a folder here may have its name."""
    if not isinstance(given, str):
        return isinstance(given, Path)
    return bool(_suffix(given) or os.sep in given) and os.path.exists(given)


def answer_query(model: psvit.PSViT, query: Query) -> Any:
    codec = query.task.answer

    def ask(value: Any) -> Any:
        prompt = query.prompt(**{codec.field: value})
        return codec.decode(generate_frames(model, codec, prompt[None])[0])

    return codec.answered(query.fields.get(codec.field), ask)


@torch.no_grad()
def attention_maps(model: psvit.PSViT, query: Query) -> dict[str, Any]:
    """By layer, averaged over heads and queries."""
    task, prompt = query.task, query.prompt()[None]
    weights = model.trace(torch.from_numpy(prompt).to(model.mean.device) / 255).attention
    spatial, temporal = {}, {}
    for name, found in weights.items():
        layer, _, span = name.rpartition(".")
        by_patch, by_frame = _marginals(found[0].float().cpu(), span)
        if by_patch is not None:
            patches = by_patch.shape[1] - model.config.registers
            side = math.isqrt(patches)
            spatial[layer] = by_patch[:, :patches].reshape(-1, side, side).tolist()
        if by_frame is not None:
            temporal[layer] = by_frame.tolist()
    answer = task.answer.decode(generate_frames(model, task.answer, prompt)[0])
    captions = (codec.describe(query.fields[codec.field]) for codec in task.inputs)
    return {
        "task": task.name,
        "input": ": ".join(filter(None, captions)),
        "answer": describe_answer(task.answer, answer),
        "spatial": spatial,
        "temporal": temporal,
    }


def _marginals(weights: torch.Tensor, span: str) -> tuple[Array | None, Array | None]:
    """(frames, tokens) and (frames,), from whichever of psvit's three kinds of attention."""
    if span == "space":
        return weights.mean(dim=(1, 2)).numpy(), None
    if weights.ndim == 4:
        return None, weights[:, :, -1].mean(dim=(0, 1)).numpy()
    last = np.asarray(weights[:, -1].mean(dim=(0, 1)))
    by_frame = last.sum(axis=1)
    return last / np.maximum(by_frame[:, None], 1e-12) if span == "joint" else None, by_frame


def describe_answer(codec: AnswerCodec, answer: Any) -> str:
    if answer is None:
        return "unreadable"
    return "" if isinstance(answer, np.ndarray) else codec.describe(answer)
