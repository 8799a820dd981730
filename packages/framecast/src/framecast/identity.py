"""Naming examples by what they hold, so that a moved or renamed copy is the same example."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from framecast._common.errors import InputError
from framecast.codecs.footage import Excerpt, ShardClip
from framecast.codecs.text import words_of
from framecast.readers.places import listed, walk

KEY_BYTES = 8
_PIECE, _PIECES = 2**20, 16


def hashed(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
        digest.update(b"\0")
    return digest.digest()[:KEY_BYTES]


class Identities:
    def __init__(self) -> None:
        self._known: dict[Path | ShardClip, bytes] = {}
        self._videos: dict[int, tuple[Any, bytes]] = {}  # by id, and held so that it stays theirs

    def of(self, value: Any) -> bytes:
        if isinstance(value, str):
            return hashed(" ".join(words_of(value)))
        if isinstance(value, Path | ShardClip):
            if value not in self._known:
                self._known[value] = self._stored(value)
            return self._known[value]
        if isinstance(value, Excerpt):
            boxes = b"" if value.boxes is None else value.boxes[value.start :].tobytes()
            return hashed(self.of_video(value.video), str(value.start), boxes)
        if isinstance(value, bytes | memoryview):
            return hashed(value)
        if isinstance(value, tuple | list):
            return hashed(*map(self.of, value))
        if isinstance(value, Mapping):  # its repr would leave out the middle of a long array
            return self.of(sorted(value.items(), key=lambda item: str(item[0])))
        if isinstance(value, PIL.Image.Image) or hasattr(value, "__array__"):
            array = np.asarray(value)
            is_plain = array.dtype.kind in "uif" and array.flags.c_contiguous  # so needs no copy
            return hashed(str(array.shape), array.data if is_plain else array.tobytes())
        return hashed(repr(value))

    def of_video(self, video: Any) -> bytes:
        """Once for all the runs that it is cut into."""
        if id(video) not in self._videos:
            self._videos[id(video)] = video, self.of(video)
        return self._videos[id(video)][1]

    def _stored(self, place: Path | ShardClip) -> bytes:
        """A large file is sampled at 16 places, and a folder at 16 frames."""
        if isinstance(place, ShardClip):
            clip = Excerpt(place)
            return hashed(*(frame.tobytes() for frame in clip.read_whole([0, clip.length - 1])))
        if place.is_dir():
            frames = listed(place)
            return hashed(
                str(len(frames)), *map(self._stored, frames[:: 1 + len(frames) // _PIECES])
            )
        with _opened(place) as file:
            size, pieces = place.stat().st_size, []
            for offset in range(0, size, max(_PIECE, size // _PIECES)):
                file.seek(offset)
                pieces.append(file.read(_PIECE))
        return hashed(b"".join(pieces))


class Contents(Identities):
    """Of every byte, for a resume. Identities take samples, and pass over a text's spacing."""

    def of(self, value: Any) -> bytes:
        return hashed(value) if isinstance(value, str) else super().of(value)

    def _stored(self, place: Path | ShardClip) -> bytes:
        if isinstance(place, ShardClip):
            return hashed(self.of(place.path), str(place.row))
        if place.is_dir():
            return hashed(*(self._stored(path) for _, paths in walk(place) for path in paths))
        with _opened(place) as file:
            return hashed(hashlib.file_digest(file, "sha256").digest())


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}).") from error
