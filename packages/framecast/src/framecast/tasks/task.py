"""A task: input codecs, an answer codec, metrics and a baseline."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framecast._common.errors import InputError
from framecast.codecs.base import AnswerCodec, Codec, Find
from framecast.example import Example
from framecast.tasks.baselines import Baseline, Majority
from framecast.tasks.metrics import Accuracy, Metrics

_NOT_SETTINGS = {"field", "vocabulary", "is_open", "most_labels", "first_only", "grey", "reader"}


@dataclass(frozen=True)
class Task:
    """A clip is the inputs' frames in order, a frame that shows `|`, and the answer's frames."""

    name: str
    inputs: Sequence[Codec]
    answer: AnswerCodec
    metrics: Metrics = field(default_factory=Accuracy)
    baseline: Baseline = field(default_factory=Majority)
    reader: Callable[[Path], Iterable[Example]] | None = None  # in place of the built-in ones
    tiny: Mapping[str, Any] = field(default_factory=dict)  # its changes to the `tiny` preset

    @property
    def codecs(self) -> list[Codec]:
        return [*self.inputs, self.answer]

    @property
    def columns(self) -> list[str]:
        return columns_of(self.codecs)

    @property
    def most_frames(self) -> int:
        return 1 + sum(codec.most_frames for codec in self.codecs)


def settings_of(task: Task) -> set[str]:
    return {f.name for codec in task.codecs for f in dataclasses.fields(codec)} - _NOT_SETTINGS


def configured(task: Task, settings: Mapping[str, Any]) -> Task:
    """Each setting goes to every codec that has one of its name."""
    return _with(task, [_configured(codec, settings) for codec in task.codecs])


def fitted(task: Task, examples: Sequence[Example]) -> Task:
    return _with(task, [c.fitted([e.fields[c.field] for e in examples]) for c in task.codecs])


def _with(task: Task, codecs: Sequence[Any]) -> Task:
    return replace(task, inputs=tuple(codecs[:-1]), answer=codecs[-1])


def restored(task: Task, stored: Sequence[Mapping[str, Any]]) -> Task:
    """From each codec's dataclass fields, as a run keeps them."""
    try:
        pairs = zip(task.codecs, stored, strict=True)
        return _with(task, [replace(codec, **_tupled(values)) for codec, values in pairs])
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The task {task.name} has other codecs than it was trained with ({error})."
        ) from error


def columns_of(codecs: Iterable[Codec]) -> list[str]:
    return list(dict.fromkeys(name for codec in codecs for name in codec.columns))


def parsed(codecs: Sequence[Codec], row: Mapping[str, Any], find: Find) -> dict[str, Any]:
    """Each field's value. Where two codecs share a field, the first parses it."""
    values: dict[str, Any] = {}
    for codec in codecs:
        if missing := [name for name in codec.columns if name not in row]:
            raise InputError(f"the record has no {missing[0]}.")
        if codec.field not in values:
            values[codec.field] = codec.parse([row[name] for name in codec.columns], find)
    return values


def _tupled(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}


def _configured(codec: Codec, settings: Mapping[str, Any]) -> Codec:
    own = {f.name: settings[f.name] for f in dataclasses.fields(codec) if f.name in settings}
    for name, value in own.items():
        kind = type(getattr(codec, name))
        if kind is bool and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        low, high = (1000, 96_000) if name == "rate" else (1, 1000)
        is_counted = name in ("rate", "words", "frames")
        if is_counted and not (type(value) is int and low <= value <= high):
            raise InputError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    return replace(codec, **_tupled(own))
