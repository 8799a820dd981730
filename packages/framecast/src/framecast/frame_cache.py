"""Frames that are slow to decode, kept in a temporary file."""

import math
import os
import shutil
import tempfile
from typing import IO, Any

import numpy as np

from framecast.codecs import Frames

MOST_CACHED_BYTES = 4 * 2**30


class FrameCache:
    """Frames of one shape. Those that it lacks must be rendered again."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.is_full, self._shape = False, shape
        self._file: IO[bytes] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_file": None}

    def put(self, frames: Frames) -> int:
        """Their offset, or -1 past the limit."""
        if self.is_full:
            return -1
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            # At most half of what was free, since the run may need the same disk.
            limit = min(MOST_CACHED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free)
            if offset < limit and self._file.write(frames.tobytes()) == frames.size:
                return offset
        except OSError:
            pass
        self.is_full = True
        return -1

    def get(self, offset: int, count: int, skip: int = 0) -> Frames | None:
        if offset < 0 or self._file is None:
            return None
        size = math.prod(self._shape)
        if hasattr(os, "pread"):  # forked workers share one position in the file
            stored = os.pread(self._file.fileno(), count * size, offset + skip * size)
        else:
            self._file.seek(offset + skip * size)
            stored = self._file.read(count * size)
        return np.frombuffer(stored, np.uint8).reshape(count, *self._shape)
