"""Knowing frames again in a clip that was cut from another, or joined to one, or has grown.

A mark is the hash of a few frames in a row. A frame that repeats the one before it is not counted,
since clips that have nothing to do with each other may both be blank or at rest.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import numpy as np

from psvit._common.progress import with_progress
from psvit.data.clips import Clip, channel_order, reading
from psvit.data.packing import narrowed

# Simple pictures recur by chance, and floats do not.
_PIXEL_FRAMES, _FIELD_FRAMES = 8, 2
# Long data keeps a mark for every few frames. Any 13 frames in a row still hold one.
_MANY_MARKS, _LONGEST_STRIDE = 2**16, 6
_DIGITS = 16


@dataclass(frozen=True)
class Marks:
    hashes: frozenset[str] = frozenset()
    stride: int = 1

    @staticmethod
    def of(clips: Sequence[Clip], fields: Sequence[str]) -> "Marks":
        """`fields` are the model's, so that other variables in a file change nothing."""
        if not (clips := [clip for clip in clips if can_be_marked(clip)]):
            return Marks()
        stride = min(math.ceil(sum(clip.length for clip in clips) / _MANY_MARKS), _LONGEST_STRIDE)
        each = (_marks(clip, fields)[0][::stride] for clip in with_progress("Hashing", clips))
        return Marks(frozenset(itertools.chain.from_iterable(each)), stride)

    @staticmethod
    def stored_in(record: Mapping[str, Any]) -> "Marks":
        text = record.get("marks", "")
        hashes = frozenset(text[at : at + _DIGITS] for at in range(0, len(text), _DIGITS))
        return Marks(hashes, record.get("stride", 1))

    def stored(self) -> dict[str, Any]:
        return {"marks": "".join(sorted(self.hashes)), "stride": self.stride}

    def __or__(self, other: "Marks") -> "Marks":
        return Marks(self.hashes | other.hashes, max(self.stride, other.stride))

    def unseen(self, clip: Clip, fields: Sequence[str]) -> list[Clip]:
        """The stretches of a clip that are not marked."""
        if not (self.hashes and can_be_marked(clip)):
            return [clip]
        (marks, repeats), slack = _marks(clip, fields), self.stride - 1
        is_seen = np.zeros(len(repeats), bool)
        for at in (at for at, mark in enumerate(marks) if mark in self.hashes):
            is_seen[max(0, at - slack) : at + _width(clip) + slack] = True
        edges = np.flatnonzero(np.diff(is_seen.repeat(repeats), prepend=True, append=True))
        spans = edges.reshape(-1, 2).tolist()
        return [replace(clip, start=clip.start + a, length=b - a) for a, b in spans]


def can_be_marked(clip: Clip) -> bool:
    """A video that is cut is encoded anew, and a simulator draws each split's clips apart."""
    return not (clip.fps or clip.is_simulated)


def _width(clip: Clip) -> int:
    return _FIELD_FRAMES if clip.is_fields else _PIXEL_FRAMES


def _marks(clip: Clip, fields: Sequence[str]) -> tuple[list[str], list[int]]:
    """The mark that begins at each frame, and how many times each frame stands in a row."""
    runs = [(key, len(list(run))) for key, run in itertools.groupby(_frames(clip, fields))]
    keys, width = [key for key, _ in runs], _width(clip)
    windows = (b"".join(keys[at : at + width]) for at in range(len(keys) - width + 1))
    return [sha256(window).hexdigest()[:_DIGITS] for window in windows], [n for _, n in runs]


def _frames(clip: Clip, fields: Sequence[str]) -> Iterator[bytes]:
    start, stop = clip.start, clip.start + clip.length
    if clip.is_decoded and len(clip.files) > 1:  # a file for each, far quicker to read than decode
        for path in clip.files[start:stop]:
            with reading(path):
                yield sha256(path.read_bytes()).digest()
        return
    names = clip.variables.names
    order = channel_order(fields if {*fields} <= {*names} else (), names)
    for block in clip.blocks(start, stop):
        frames = narrowed(block[:, order])
        if clip.is_fields:  # NaN has many spellings
            frames = np.where(np.isnan(frames), np.nan, frames)
        yield from (sha256(frame.tobytes()).digest() for frame in frames)
