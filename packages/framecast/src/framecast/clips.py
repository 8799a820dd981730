"""Examples as clips, rendered when they are asked for."""

import functools
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from framecast._common.errors import InputError
from framecast._common.progress import progress_bar
from framecast.codecs import glyphs
from framecast.codecs.base import SIDE, Codec, Frames, as_rgb
from framecast.codecs.footage import Excerpt, ShardClip
from framecast.example import Example
from framecast.identity import Identities
from framecast.problems import Problems
from framecast.tasks.task import Task

MOST_KEPT_BYTES = 4 * 2**30
_FRAME = (3, SIDE, SIDE)


@functools.cache
def separator() -> Frames:
    return as_rgb(glyphs.drawn(glyphs.SEPARATOR)[None])


def encoded(codec: Codec, value: Any) -> Frames:
    frames = codec.encode(value)
    is_valid = frames.dtype == np.uint8 and frames.shape[1:] == _FRAME
    if not (is_valid and 0 < len(frames) <= codec.most_frames):
        raise InputError(
            f"{type(codec).__name__} must give uint8 of shape (1 to most_frames, 3, {SIDE}, "
            f"{SIDE}); got {frames.dtype} of shape {frames.shape}."
        )
    return frames


def _joined(*parts: Frames) -> Frames:
    # Left to choose, NumPy puts a grey frame's repeated channels innermost, and copies slowly.
    return np.concatenate(parts, out=np.empty((sum(map(len, parts)), *_FRAME), np.uint8))


def _key(value: Any, identities: Identities) -> object:
    """With its place: an identity is of samples, in which different media may agree."""
    place = value.video if isinstance(value, Excerpt) else value
    return identities.of(value), place if isinstance(place, Path | ShardClip) else None


class Clips:
    """Making it checks every example. Frames that are slow to make go to a temporary file."""

    def __init__(self, task: Task, examples: Sequence[Example], identities: Identities) -> None:
        self.task, self.examples = task, examples
        self.changes: Counter[str] = Counter()
        self.lengths = np.ones((len(examples), 2), int)  # of the prompt, and of the answer
        self.is_slow = False  # some frames did not fit the file
        self._file: IO[bytes] | None = None
        self._places = np.full((len(examples), len(task.codecs), 2), -1)  # offset and frames
        known: dict[object, tuple[int, int, list[str]]] = {}
        problems = Problems()
        with progress_bar("Checking", len(examples)) as advance:
            for index, example in enumerate(examples):
                with problems.at(example.place):
                    changes = set()
                    for number, codec in enumerate(task.codecs):
                        value = example.fields[codec.field]
                        key = number, _key(value, identities) if codec.is_slow else None
                        if key not in known or not codec.is_slow:
                            known[key] = self._checked(codec, value)
                        self._places[index, number] = known[key][:2]
                        changes.update(known[key][2])
                    self.changes.update(changes)
                advance(1)
        problems.raise_any()
        self.lengths[:, 0] += self._places[:, :-1, 1].sum(axis=1)
        self.lengths[:, 1] = self._places[:, -1, 1]

    def __len__(self) -> int:
        return len(self.examples)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_file": None}

    def prompt(self, index: int) -> Frames:
        """The inputs and the separator: all that the model is given."""
        inputs = [self._frames(index, number) for number in range(len(self.task.inputs))]
        return _joined(*inputs, separator())

    def answer(self, index: int) -> Frames:
        return self._frames(index, -1)

    def truth(self, index: int) -> Any:
        codec = self.task.answer
        return codec.truth(self.examples[index].fields[codec.field], self.answer(index))

    def whole(self, index: int, rng: np.random.Generator) -> dict[str, Frames]:
        """A training clip with its inputs varied, and what is `shown` instead, if that differs."""
        inputs, codec, answer = enumerate(self.task.inputs), self.task.answer, self.answer(index)
        varied = [one.varied(self._frames(index, number), rng) for number, one in inputs]
        frames = _joined(*varied, separator(), answer)
        prompt = frames[: -len(answer)]
        shown = codec.shown(self.examples[index].fields[codec.field], prompt, answer, rng)
        changed = {} if shown is answer else {"shown": _joined(prompt, shown)}
        return {"frames": frames, **changed}

    def _frames(self, index: int, number: int) -> Frames:
        offset, count = self._places[index, number].tolist()
        if offset < 0 or self._file is None:
            codec = self.task.codecs[number]
            return codec.encode(self.examples[index].fields[codec.field])
        size = count * 3 * SIDE * SIDE
        if hasattr(os, "pread"):  # forked workers share one position in the file
            stored = os.pread(self._file.fileno(), size, offset)
        else:
            self._file.seek(offset)
            stored = self._file.read(size)
        return np.frombuffer(stored, np.uint8).reshape(count, *_FRAME)

    def _checked(self, codec: Codec, value: Any) -> tuple[int, int, list[str]]:
        frames = encoded(codec, value)
        offset = self._kept(frames) if codec.is_slow and not self.is_slow else -1
        return offset, len(frames), list(codec.changes(value))

    def _kept(self, frames: Frames) -> int:
        """Its offset. Past the limit, frames are made again each time."""
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            # At most half of what was free, since the run may need the same disk.
            limit = min(MOST_KEPT_BYTES, shutil.disk_usage(tempfile.gettempdir()).free)
            if offset < limit and self._file.write(frames.tobytes()) == frames.size:
                return offset
        except OSError:
            pass
        self.is_slow = True
        return -1
