"""From a task and its data to checked clips, split three ways, and the sampler that orders them."""

import functools
import hashlib
import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from framecast._common.errors import InputError
from framecast._common.progress import with_progress
from framecast.codecs import SIDE, Array, Codec, Frames, as_rgb
from framecast.codecs.text import draw_word
from framecast.codecs.video import Segment, ShardClip
from framecast.frame_cache import FrameCache
from framecast.readers import BadRecords, Data, ReadOptions, data_name, read_examples
from framecast.splits import FullHasher, Hasher, SplitRecord, hash_examples, split_for_training
from framecast.tasks import Example, Task, fitted, search_of
from framecast.tracking.pairs import Pairs
from framecast.tracking.windows import draw_mask

_FRAME = (3, SIDE, SIDE)
# Clips of like length share a batch, within a pool of this many, so that little is padding.
_POOL_BATCHES = 64
# Lengths this far apart still mix: a batch of one exact length may hold one kind of question only.
_LENGTH_SLACK = 1.3
_MOST_TURNS = 3
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class TaskData:
    task: Task  # with its vocabulary
    name: str  # of the data
    options: ReadOptions
    splits: dict[str, "ClipDataset"]
    record: SplitRecord
    digest: str  # of the examples that train and validate, with large media only sampled

    def full_digest(self) -> str:
        """Of every byte of those examples."""
        hasher, digest = FullHasher(), hashlib.sha256()
        examples = [*self.splits["train"].examples, *self.splits["val"].examples]
        for example in with_progress("Hashing", examples):
            digest.update(hasher.of([example.fields[c.field] for c in self.task.codecs]))
        return digest.hexdigest()

    def sizes(self) -> dict[str, int]:
        return {name: len(clips) for name, clips in self.splits.items()}

    def changes(self) -> dict[str, dict[str, int]]:
        """For each kind of change, such as truncation, how many examples of each split have it."""
        kinds = sum((clips.changes for clips in self.splits.values()), Counter[str]())
        return {kind: {name: c.changes[kind] for name, c in self.splits.items()} for kind in kinds}


def load_data(task: Task, data: Data, options: ReadOptions, seed: int) -> TaskData:
    """Read, split and check the data, and fit the task's codecs to it."""
    hasher, bad = Hasher(), BadRecords()
    items = hash_examples(task, read_examples(task, data, options), hasher)
    parts, record = split_for_training(task, items, seed)
    examples = {name: [item.example for item in part] for name, part in parts.items()}
    answers = {tuple(task.answer.classes(e.fields[task.answer.field])) for e in examples["train"]}
    if len(answers) == 1 and (only := answers.pop()):
        raise InputError(
            f"Every training example in {data_name(data)} has the label {', '.join(only)!r}. Give "
            "a folder with a subfolder for each class, or the table that holds the labels."
        )
    task, digest = fitted(task, examples["train"]), hashlib.sha256()
    splits = {name: ClipDataset(task, part, hasher, bad) for name, part in examples.items()}
    bad.raise_any()
    for name in ("train", "val"):
        for item in parts[name]:
            answer = hasher.of(item.example.fields[task.answer.field])
            digest.update(name.encode() + item.key + answer)
    return TaskData(task, data_name(data), options, splits, record, digest.hexdigest())


class ClipDataset:
    """Examples as clips, rendered on demand. Slow codecs' frames are cached in a temporary file.

    Making it checks every example. The errors go to `bad` if it is given, and else are raised.
    """

    def __init__(
        self,
        task: Task,
        examples: Sequence[Example],
        hasher: Hasher,
        bad: BadRecords | None = None,
        *,
        has_answers: bool = True,
    ) -> None:
        self.task, self.examples, self.search = task, examples, search_of(task)
        self.changes: Counter[str] = Counter()
        self.lengths = np.ones((len(examples), 2), int)  # of the prompt, and of the answer
        self._cache = FrameCache(_FRAME)
        self._offsets = np.full((len(examples), len(task.codecs), 2), -1)  # offset and frames
        known: dict[object, tuple[int, int, list[str]]] = {}
        errors = bad or BadRecords()
        for index, example in enumerate(with_progress("Checking", examples)):
            with errors.at(example.place):
                changes = set()
                for number, codec in enumerate(task.codecs if has_answers else task.inputs):
                    value = example.fields[codec.field]
                    key = number, _cache_key(value, hasher) if codec.is_slow else None
                    if key not in known or not codec.is_slow:
                        known[key] = self._check(codec, value)
                    self._offsets[index, number] = known[key][:2]
                    changes.update(known[key][2])
                self.changes.update(changes)
        if bad is None:
            errors.raise_any()
        self.lengths[:, 0] += self._offsets[:, :-1, 1].sum(axis=1)
        self.lengths[:, 1] = self._offsets[:, -1, 1]

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def is_slow(self) -> bool:
        """Whether some of training's frames did not fit their file."""
        return self._pairs.is_slow if self.search else self._cache.is_full

    def value(self, index: int) -> Any:
        """Of the answer's field."""
        return self.examples[index].fields[self.task.answer.field]

    def prompt(self, index: int) -> Frames:
        return clip_of([self.frames(index, number) for number in range(len(self.task.inputs))])

    def answer(self, index: int) -> Frames:
        return self.frames(index, -1)

    def truth(self, index: int) -> Any:
        return self.task.answer.truth(self.value(index), self.answer(index))

    def training_clip(self, index: int, rng: np.random.Generator) -> tuple[dict[str, Frames], int]:
        """The augmented clip, and what is `shown` in its place, if that differs.

        Also the length of its prompt.
        """
        if self.search:
            views, box = self._pairs(index, rng)
            return {"frames": clip_of([views], draw_mask(box))}, len(views) + 1
        inputs, codec, answer = enumerate(self.task.inputs), self.task.answer, self.answer(index)
        varied = [one.varied(self.frames(index, number), rng) for number, one in inputs]
        frames = clip_of(varied, answer)
        prompt = frames[: -len(answer)]
        shown = codec.shown(self.value(index), prompt, answer, rng)
        changed = {} if shown is answer else {"shown": _joined(prompt, shown)}
        return {"frames": frames, **changed}, len(prompt)

    def frames(self, index: int, number: int) -> Frames:
        """Of the task's codec of this number."""
        codec, cached = self.task.codecs[number], self._cache.get(*self._offsets[index, number])
        return codec.encode(self.examples[index].fields[codec.field]) if cached is None else cached

    @functools.cached_property
    def _pairs(self) -> Pairs:
        return Pairs([self.value(index) for index in range(len(self))], self.task.answer)

    def _check(self, codec: Codec, value: Any) -> tuple[int, int, list[str]]:
        frames = checked_encode(codec, value)
        offset = self._cache.put(frames) if codec.is_slow else -1
        return offset, len(frames), list(codec.changes(value))


class Sampler:
    """Training example n, which depends on the seed and n alone. Tasks take turns, a batch each."""

    def __init__(
        self,
        sets: Sequence[ClipDataset],
        batch_size: int,
        seed: int,
        *,
        whole_loss: bool,
        turns: Sequence[int] = (),
    ) -> None:
        """`turns` has each task's number of batches in a round. By default it is one."""
        self._turns = turns or [1] * len(sets)
        # A task's turns are spread evenly over the round.
        slots = [
            ((n + 0.5) / own, task, n) for task, own in enumerate(self._turns) for n in range(own)
        ]
        self._round = [(task, n) for _, task, n in sorted(slots)]
        self._sets, self._batch_size, self._seed = sets, batch_size, seed
        self._whole_loss = whole_loss
        self._epochs: dict[int, tuple[int, Array]] = {}

    def __call__(self, number: int) -> dict[str, torch.Tensor]:
        step, row = divmod(number, self._batch_size)
        rounds, slot = divmod(step, len(self._round))
        task, nth = self._round[slot]
        clips, turn = self._sets[task], rounds * self._turns[task] + nth
        epoch, batch = divmod(turn, math.ceil(len(clips) / self._batch_size))
        index = int(self._batches(task, epoch)[batch, row])
        clip, prompt = clips.training_clip(index, np.random.default_rng([self._seed, number]))
        mask = np.zeros(len(clip["frames"]), np.float32)
        mask[1 if self._whole_loss else prompt :] = 1
        return {name: torch.from_numpy(x) for name, x in {**clip, "loss_mask": mask}.items()}

    def _batches(self, task: int, epoch: int) -> Array:
        if task not in self._epochs or self._epochs[task][0] != epoch:
            rng, size = np.random.default_rng([self._seed, task, epoch]), self._batch_size
            lengths = self._sets[task].lengths[:, 0]
            order = np.resize(rng.permutation(len(lengths)), size * math.ceil(len(lengths) / size))
            pools = np.arange(len(order)) // (size * _POOL_BATCHES)
            jittered = lengths[order] * rng.uniform(1, _LENGTH_SLACK, len(order))
            order = order[np.lexsort((jittered, pools))]
            self._epochs[task] = epoch, rng.permutation(order.reshape(-1, size))
        return self._epochs[task][1]


def balanced_turns(sets: Sequence[ClipDataset]) -> list[int]:
    """Each task's share of the frames grows as the square root of its examples.

    With equal turns, long texts would take most of the time, and crowd images out of the filters.
    """
    shares = np.array([len(clips) ** 0.5 / clips.lengths.sum(axis=1).mean() for clips in sets])
    return [min(round(share), _MOST_TURNS) for share in (shares / shares.min()).tolist()]


def checked_encode(codec: Codec, value: Any) -> Frames:
    frames = codec.encode(value)
    is_valid = frames.dtype == np.uint8 and frames.shape[1:] == _FRAME
    if not (is_valid and 0 < len(frames) <= codec.most_frames):
        raise InputError(
            f"{type(codec).__name__} must give uint8 of shape (1 to most_frames, 3, {SIDE}, "
            f"{SIDE}); got {frames.dtype} of shape {frames.shape}."
        )
    return frames


def clip_of(inputs: Sequence[Frames], *answer: Frames) -> Frames:
    """Without an answer it is a prompt: all that the model is given."""
    return _joined(*inputs, as_rgb(draw_word("|")[None]), *answer)


def _joined(*parts: Frames) -> Frames:
    # Left to choose, NumPy puts a grey frame's repeated channels innermost, and copies slowly.
    return np.concatenate(parts, out=np.empty((sum(map(len, parts)), *_FRAME), np.uint8))


def _cache_key(value: Any, hasher: Hasher) -> object:
    """With its path: a hash is of samples, in which different media may agree."""
    place = value.video if isinstance(value, Segment) else value
    return hasher.of(value), place if isinstance(place, Path | ShardClip) else None


def subsample(items: Sequence[_Item], count: int) -> list[_Item]:
    """One from each of `count` even stretches. A fixed stride could meet one label alone."""
    if count >= len(items):
        return list(items)
    rng, edges = random.Random(0), (i * len(items) // count for i in range(count + 1))
    return [items[a + int(rng.random() * (b - a))] for a, b in itertools.pairwise(edges)]
