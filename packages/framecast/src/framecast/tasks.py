"""What a task is, its baselines, and the seven that are built in."""

import dataclasses
import hashlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from framecast._common.errors import InputError, check_choice, unknown
from framecast._common.plugins import import_file
from framecast.codecs import AnswerCodec, Codec, Find
from framecast.codecs.audio import Audio
from framecast.codecs.boxes import SEARCH, Boxes, from_first_box
from framecast.codecs.image import Image
from framecast.codecs.labels import Label, Labels, find_tesseract
from framecast.codecs.text import Text, tokenize
from framecast.codecs.video import Colours, Video, to_grey
from framecast.metrics import Accuracy, ColourScores, MeanIoU, Metrics, MultiLabel

_NOT_SETTINGS = {"field", "vocabulary", "is_open", "most_labels", "first_only", "grey", "reader"}
_LEAST_ASKED = 5


@dataclass(frozen=True)
class Example:
    """One record of a data set.

    Attributes:
        fields: Its values, by the names of the task's columns.
        place: Where it came from, such as a file and a line, for messages.
        split: `train`, `val` or `test`, if the data has splits of its own.
        group: Examples of one group, such as a speaker's, stay on one side of a split.
    """

    fields: Mapping[str, Any]
    place: str = ""
    split: str | None = None
    group: str | None = None


class Baseline(ABC):
    """A way to answer without a model. Its scores are reported beside the model's.

    Attributes:
        name: What reports call it.
        remembers_examples: Whether what it learns reveals its training examples, and so must stay
            out of an export. What the baseline of your own task learns always stays out.
    """

    name: ClassVar[str]
    remembers_examples: ClassVar[bool] = False

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> Any:
        """Return what `guess` needs. It is stored with the run, so it must suit JSON.

        Args:
            examples: The training examples.
            truths: The true answer of each.
        """
        return None

    @abstractmethod
    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        """Return an answer, in the form that the answer codec decodes.

        Args:
            learnt: What `learn` returned.
            example: The example to answer.
            truth: Its true answer. Use only what is also an input, such as a tracker's first box.
        """


def _commonest(counts: Counter[Any]) -> Any:
    return min(counts, key=lambda answer: (-counts[answer], answer))


class Majority(Baseline):
    name = "the commonest answer"

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> Any:
        return _commonest(Counter(truths))

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return tuple(learnt) if isinstance(learnt, list) else learnt


class EveryLabel(Baseline):
    """No constant answer has a higher macro F1: a label that is left out scores 0."""

    name = "the best constant answer"

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> list[str]:
        return sorted({label for labels in truths for label in labels})

    def guess(self, learnt: Any, example: Example, truth: Any) -> tuple[str, ...]:
        return tuple(learnt)


class QuestionAlone(Baseline):
    """The commonest answer to the question's longest prefix that was asked often enough."""

    name = "a guess from the question alone"
    remembers_examples = True

    def learn(self, examples: Sequence[Example], truths: Iterable[Any]) -> dict[str, str]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for example, truth in zip(examples, truths, strict=True):
            for prefix in self._prefixes(example):
                counts[prefix][truth] += 1
        least = min(_LEAST_ASKED, len(examples))
        return {key: _commonest(seen) for key, seen in counts.items() if seen.total() >= least}

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return [learnt[key] for key in self._prefixes(example) if key in learnt][-1]

    def _prefixes(self, example: Example) -> Iterator[str]:
        digest = hashlib.blake2b(digest_size=5)
        for word in ["", *tokenize(example.fields["question"].lower())]:
            digest.update(word.encode(errors="replace") + b" ")
            yield digest.hexdigest()


class StillBox(Baseline):
    name = "the first box held still"

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return np.broadcast_to(truth[0], truth.shape)


class GreyInput(Baseline):
    name = "the grey input"

    def guess(self, learnt: Any, example: Example, truth: Any) -> Any:
        return to_grey(truth)


@dataclass(frozen=True)
class Task:
    """How examples become clips: the inputs' frames, a frame that shows `|`, and the answer's.

    Attributes:
        name: What runs and reports call it.
        inputs: A codec for each input, in the order that the model sees them.
        answer: The codec that draws the answer and reads it back.
        metrics: How answers are scored. By default, accuracy and macro F1.
        baseline: What the model is compared with. By default, the commonest answer.
        reader: Reads the data's path into examples, in place of the built-in readers.
        tiny: Settings that this task changes in the `tiny` preset.
    """

    name: str
    inputs: Sequence[Codec]
    answer: AnswerCodec
    metrics: Metrics = field(default_factory=Accuracy)
    baseline: Baseline = field(default_factory=Majority)
    reader: Callable[[Path], Iterable[Example]] | None = None
    tiny: Mapping[str, Any] = field(default_factory=dict)

    @property
    def codecs(self) -> list[Codec]:
        """The input codecs, and then the answer's."""
        return [*self.inputs, self.answer]

    @property
    def columns(self) -> list[str]:
        """The columns that a table must have."""
        return columns_of(self.codecs)

    @property
    def most_frames(self) -> int:
        """The length of the longest clip, with its separator."""
        return 1 + sum(codec.most_frames for codec in self.codecs)


TaskLike = str | Path | Task

CONVOLUTIONAL: dict[str, Any] = {"patch_size": 32, "stem_filters": 24, "stem_depth": 2}
CONVOLUTIONAL |= {"global_layers": 1, "batch_size": 64, "learning_rate": 3e-3}
_WORDS = CONVOLUTIONAL | {"words": 64, "lower": True}
# What happens in a scene matters more than where, and filters learn it once for all places.
_EVENTS = {"patch_size": 64, "stem_filters": 24, "stem_frames": 2, "batch_size": 16}
# With many small heads, it learns sooner to match a word to a thing in the scene.
_QUESTIONS = {"patch_size": 64, "stem_filters": 32, "heads": 12, "head_dim": 8}
# The stem shows each patch all that it needs, so a short window spares the prompt's frames.
_REDRAWING = {"global_layers": 1, "space_positions": "rotary", "batch_size": 1, "validations": 2}
WHOLE_FRAMES = _REDRAWING | {"patch_size": 8, "stem_overlap": 4, "heads": 2, "ffn_dim": 256}
WHOLE_FRAMES |= {"context": 2, "learning_rate": 0.015}
# The stem sees the three windows at once, and then the separator.
_BOXES = CONVOLUTIONAL | {"search": SEARCH, "stem_frames": 4, "context": 1, "stem_filters": 32}
_BOXES |= {"steps": 4000, "batch_size": 32, "learning_rate": 4e-3, "validations": 4}
# A large patch sums a grey's level with its area, and cannot tell a colour by it.
_COLOURS = _REDRAWING | {"patch_size": 2, "width": 16, "heads": 1, "head_dim": 8, "ffn_dim": 64}
_COLOURS |= {"layout": "LS+LT", "order": "joint", "context": 1, "learning_rate": 0.02}
_BUILT_IN = (
    Task("text-classification", [Text("text")], Label("label"), tiny=_WORDS),
    Task("image-classification", [Image("image")], Label("label"), tiny=CONVOLUTIONAL),
    Task("audio-classification", [Audio("audio")], Label("label"), tiny=CONVOLUTIONAL),
    Task(
        "video-classification",
        [Video("video")],
        Labels("labels"),
        MultiLabel(),
        EveryLabel(),
        tiny=_EVENTS,
    ),
    Task(
        "video-qa",
        [Video("video", frames=4), Text("question", words=16)],
        Label("answer", is_open=True),
        baseline=QuestionAlone(),
        tiny=_QUESTIONS | {"learning_rate": 3e-3},
    ),
    Task(
        "tracking",
        [Boxes("video", first_only=True)],
        Boxes("video"),
        MeanIoU(),
        StillBox(),
        tiny=_BOXES,
    ),
    Task(
        "colorization",
        [Colours("video", grey=True)],
        Colours("video"),
        ColourScores(),
        GreyInput(),
        tiny=_COLOURS,
    ),
)
TASKS: Mapping[str, Task] = MappingProxyType({task.name: task for task in _BUILT_IN})


def find_task(task: TaskLike) -> Task:
    """Takes a name, or FILE.py that defines one `Task`."""
    if isinstance(task, Task):
        return task
    if str(task).endswith(".py"):
        module = import_file(task)
        found = [value for value in vars(module).values() if isinstance(value, Task)]
        if len(found) != 1:
            problem = f"defines {len(found)} instances of framecast.Task. Define one."
            raise InputError(f"{module.__file__} {problem}")
        return found[0]
    name = str(task).lower().replace("_", "-")
    name = name.replace("colour", "color").replace("isation", "ization")
    if name not in TASKS:
        raise unknown("task", task, [*TASKS, "or your own FILE.py"])
    return TASKS[name]


def is_built_in(task: Task) -> bool:
    """Whether its name and settings are enough to make it again."""
    usual = TASKS.get(task.name, task)
    own, same = ([type(x) for x in (*t.codecs, t.metrics, t.baseline)] for t in (task, usual))
    return task.name in TASKS and own == same


def search_of(task: Task) -> float:
    """The side of its search window, in boxes, or 0 if it does not track in one."""
    return task.answer.search if isinstance(task.answer, Boxes) else 0


def columns_of(codecs: Iterable[Codec]) -> list[str]:
    return list(dict.fromkeys(name for codec in codecs for name in codec.columns))


def parse_row(codecs: Sequence[Codec], row: Mapping[str, Any], find: Find) -> dict[str, Any]:
    """Each field's value. Where two codecs share a field, the first parses it."""
    values: dict[str, Any] = {}
    for codec in codecs:
        if missing := [name for name in codec.columns if name not in row]:
            raise InputError(f"the record has no {missing[0]}.")
        if codec.field not in values:
            values[codec.field] = codec.parse([row[name] for name in codec.columns], find)
    return values


def parse_inputs_of(task: Task, row: Mapping[str, Any], find: Find) -> dict[str, Any]:
    """For `predict`, which has no answers."""
    values = parse_row(task.inputs, row, find)
    tracked = (codec.field for codec in task.inputs if isinstance(codec, Boxes))
    return values | {name: from_first_box(values[name]) for name in tracked}


def settings_of(task: Task) -> set[str]:
    return {f.name for codec in task.codecs for f in dataclasses.fields(codec)} - _NOT_SETTINGS


def with_settings(task: Task, settings: Mapping[str, Any]) -> Task:
    """Each setting goes to every codec that has one of its name."""
    return with_codec_fields(task, [_own_settings(codec, settings) for codec in task.codecs])


def _own_settings(codec: Codec, settings: Mapping[str, Any]) -> dict[str, Any]:
    own = {f.name: settings[f.name] for f in dataclasses.fields(codec) if f.name in settings}
    for name, value in own.items():
        if isinstance(getattr(codec, name), bool) and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        low, high = (1000, 96_000) if name == "rate" else (1, 1000)
        is_counted = name in ("rate", "words", "frames")
        if is_counted and not (type(value) is int and low <= value <= high):
            raise InputError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
        is_search = name == "search" and isinstance(codec, Boxes)
        if is_search and not (type(value) in (int, float) and (value == 0 or 1.5 <= value <= 8)):
            raise InputError(f"search must be from 1.5 to 8, or 0 for whole frames, not {value!r}.")
    return own


def with_codec_fields(task: Task, values: Sequence[Mapping[str, Any]]) -> Task:
    """`values` has the dataclass fields of each codec, as JSON holds them."""
    codecs = []
    for codec, own in zip(task.codecs, values, strict=True):
        tupled: dict[str, Any] = {k: tuple(x) if isinstance(x, list) else x for k, x in own.items()}
        codecs.append(replace(codec, **tupled))
    return _with_codecs(task, codecs)


def fitted(task: Task, examples: Sequence[Example]) -> Task:
    codecs = [codec.fitted([e.fields[codec.field] for e in examples]) for codec in task.codecs]
    return _with_codecs(task, codecs)


def _with_codecs(task: Task, codecs: Sequence[Any]) -> Task:
    return replace(task, inputs=tuple(codecs[:-1]), answer=codecs[-1])


def with_reader(task: Task, reader: str) -> Task:
    check_choice("reader", reader, ("templates", "tesseract"))
    if reader == "templates":
        return task
    if not isinstance(task.answer, Label):
        raise InputError(f"{task.name} does not answer in words, so Tesseract has nothing to read.")
    find_tesseract()
    return replace(task, answer=replace(task.answer, reader="tesseract"))
