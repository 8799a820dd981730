"""Running a model on the user's own inputs, for its answers or for its attention maps."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import psvit
from framecast._common.errors import InputError, note
from framecast._common.progress import with_progress
from framecast._common.text import read_text
from framecast.checkpoint import Checkpoint
from framecast.codecs import AnswerCodec, Array, Codec, Frames
from framecast.codecs.text import Text
from framecast.confidence import Calibration
from framecast.dataset import ClipDataset, checked_encode, clip_of
from framecast.generate import as_input, drawings, generate_frames, locate
from framecast.readers import Data, ReadOptions, read_inputs
from framecast.readers.files import FileFinder
from framecast.splits import Hasher
from framecast.tasks import (
    TASKS,
    Example,
    Task,
    TaskLike,
    columns_of,
    parse_inputs_of,
    search_of,
    with_reader,
)
from framecast.tracking.windows import first_views, follow

_MEDIA = frozenset().union(*(task.inputs[0].suffixes for task in TASKS.values()))


class Answers(list[Any]):
    """What `predict` returns: a list with an answer for each input.

    Attributes:
        confidence: For each, the chance that the model's answer is right. It is None for boxes and
            frames, and for a model that has no calibration.
        records: Where each came from, such as a file and a line.
    """

    confidence: list[float | None]
    records: list[str]


@dataclass(frozen=True)
class Query:
    task: Task
    example: Example
    shown: Mapping[str, Any]  # its `id` and its inputs, as the user wrote them


def parse_inputs(
    checkpoint: Checkpoint, inputs: Sequence[Any], task: TaskLike | None, reader: str
) -> list[Query]:
    if not inputs:
        raise InputError("Give a sentence, an image, a recording or a video.")
    found, rest = list[Query](), list(inputs)
    while rest:
        chosen = with_reader(checkpoint.task(task or _task_for(checkpoint, rest[0])), reader)
        columns = columns_of(chosen.inputs)
        if len(rest) < len(columns):
            raise InputError(f"{chosen.name} takes {' and '.join(columns)}, in that order.")
        row, rest = dict(zip(columns, rest, strict=False)), rest[len(columns) :]
        shown, place = dict(row), f"Input {len(found) + 1}"
        for codec in chosen.inputs:
            if not codec.suffixes and codec.field in row:
                row[codec.field] = _content(row[codec.field], codec, chosen.name)
        fields = parse_inputs_of(chosen, row, FileFinder(Path()))
        found.append(Query(chosen, Example(fields, place), shown))
    return found


def read_queries(
    checkpoint: Checkpoint, data: Data, task: TaskLike | None, reader: str, options: ReadOptions
) -> list[Query]:
    chosen = with_reader(checkpoint.task(task or checkpoint.task_trained_on(data)), reader)
    options = replace(options, remembered=checkpoint.records[chosen.name].columns)
    return [Query(chosen, *pair) for pair in read_inputs(chosen, data, options)]


def checked(queries: Sequence[Query]) -> list[tuple[list[int], ClipDataset]]:
    """Each task's places among the queries, and its clips. None is answered before all pass."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, query in enumerate(queries):
        places[query.task.name].append(place)
    found = []
    for own in places.values():
        examples = [queries[place].example for place in own]
        clips = ClipDataset(queries[own[0]].task, examples, Hasher(), has_answers=False)
        for change, count in clips.changes.items():
            note(f"{count:,} of {len(clips):,} inputs: {change}.")
        found.append((own, clips))
    return found


def answer_queries(
    checkpoint: Checkpoint, queries: Sequence[Query], least: float, device: str | torch.device
) -> Answers:
    """An answer whose confidence is under `least` becomes None."""
    tasks = {query.task.name: query.task for query in queries}
    scales = {name: _calibration(checkpoint, x, is_needed=least > 0) for name, x in tasks.items()}
    groups, model = checked(queries), psvit.load(checkpoint.source, device=device)
    answers = Answers([None] * len(queries))
    answers.confidence = [None] * len(queries)
    answers.records = [query.example.place for query in queries]
    for places, clips in groups:
        found = _answer_all(model, clips, scales[clips.task.name])
        for place, (said, chance) in zip(places, found, strict=True):
            answers[place] = None if (chance or 0) < least else said
            answers.confidence[place] = chance
    if least:
        count = sum(said is None for said in answers)
        note(f"{count:,} of {len(answers):,} answers are under a confidence of {least:g}.")
    return answers


def _calibration(checkpoint: Checkpoint, task: Task, *, is_needed: bool) -> Calibration | None:
    if calibration := checkpoint.records[task.name].calibration:
        return calibration
    if task.metrics.is_right_or_wrong:
        why = (
            f"{checkpoint.source} has no confidences: its training was stopped, or was by version "
            "0.1.0. Give its `framecast train` command again to add them."
        )
    else:
        why = f"{task.name} has no confidences, as its answers are not plainly right or wrong."
    if is_needed:
        raise InputError(f"{why} Or leave out --min-confidence.")
    if task.metrics.is_right_or_wrong:
        note(why)
    return None


def _answer_all(
    model: psvit.PSViT, clips: ClipDataset, calibration: Calibration | None
) -> list[tuple[Any, float | None]]:
    """Each example's answer, and its confidence."""
    every = range(len(clips))
    answers, certainties = dict[int, Any](), dict[int, float | None]()
    if type(clips.task.answer).answered is AnswerCodec.answered:
        found = with_progress("Answering", drawings(model, clips, every), len(clips))
        for index, _, said, certainty in found:
            answers[index], certainties[index] = said, certainty
    else:
        for index in with_progress("Answering", every):
            answers[index], certainties[index] = _answer_in_parts(model, clips, index)
    if calibration is None:
        return [(answers[index], None) for index in every]
    chances = calibration.confidence(clips, [certainties[index] for index in every])
    return [(answers[index], float(chances[index])) for index in every]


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
            way = ": the words themselves, or a .txt file. A table needs --data" * is_text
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


def _answer_in_parts(
    model: psvit.PSViT, clips: ClipDataset, index: int
) -> tuple[Any, float | None]:
    """Where the model runs many times, as through a whole video. The least sure part counts."""
    task, fields, certainties = clips.task, clips.examples[index].fields, list[float]()
    if clips.search:
        video = clips.value(index)
        steps = follow([video], video.length, clips.search, functools.partial(locate, model))
        return np.vstack([np.full((video.start, 4), np.nan), *(boxes for boxes, _ in steps)]), None

    def ask(value: Any) -> Any:
        inputs = [
            checked_encode(x, value) if x.field == task.answer.field else clips.frames(index, n)
            for n, x in enumerate(task.inputs)
        ]
        frames = generate_frames(model, task.answer, clip_of(inputs)[None])
        certainties.extend(task.answer.certainties(frames))
        return task.answer.decode(frames[0])

    answer = task.answer.answered(fields.get(task.answer.field), ask)
    return answer, None if answer is None else min(certainties, default=None)


def first_prompt(query: Query) -> Frames:
    """What the model is given first. For a tracker in a window, that asks for the second box."""
    task, fields = query.task, query.example.fields
    if search := search_of(task):
        return clip_of([first_views(fields[task.answer.field], search)])
    return clip_of([checked_encode(codec, fields[codec.field]) for codec in task.inputs])


@torch.no_grad()
def attention_maps(model: psvit.PSViT, query: Query) -> dict[str, Any]:
    """By layer, averaged over heads and queries."""
    task, prompt = query.task, first_prompt(query)[None]
    weights = model.trace(as_input(model, prompt)).attention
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
    if search_of(task):
        answer = locate(model, prompt[:, :-1])
    else:
        answer = task.answer.decode(generate_frames(model, task.answer, prompt)[0])
    captions = (codec.describe(query.example.fields[codec.field]) for codec in task.inputs)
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
