"""Reading a data set."""

import bisect
import operator
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

from simdata._common.errors import InputError, check_at_least
from simdata.clip import Clip
from simdata.storage.manifest import Manifest
from simdata.storage.shards import ShardReader, open_shard

_MOST_OPEN = 128


class ClipDataset:
    """One split of a data set. A torch `DataLoader` takes it as it is, with any workers.

    An item is a dict of arrays under their names in a shard, with `attributes`, `parameters` and
    `errors` as dicts within it. With `window`, the items are every run of that many frames that
    starts at a multiple of `stride`.
    """

    def __init__(
        self,
        folder: str | Path,
        split: str = "train",
        *,
        window: int | None = None,
        stride: int = 1,
    ) -> None:
        folder = Path(folder).expanduser()
        self.folder, self.split = folder.absolute(), split
        manifest = Manifest.read(folder)
        self.info = manifest.facts
        frames: int = self.info["frames"]
        self.window, self.stride = frames if window is None else window, stride
        check_at_least(1, window=self.window, stride=stride)
        if self.window > frames:
            raise InputError(f"A window of {window} frames is longer than the clips' {frames}.")
        self._windows = (frames - self.window) // stride + 1
        self._shards, self._fingerprint = manifest.shards(split), manifest.fingerprint
        self._starts = [shard.start for shard in self._shards]
        self._readers: OrderedDict[int, ShardReader] = OrderedDict()
        self._process = os.getpid()
        for shard in self._shards:
            open_shard(self.folder, shard, self._fingerprint).close()

    @property
    def clips(self) -> int:
        return int(self.info["splits"][self.split])

    def __len__(self) -> int:
        return self.clips * self._windows

    def __getitem__(self, item: int) -> dict[str, Any]:
        index, place = divmod(range(len(self))[operator.index(item)], self._windows)
        reader, row = self._find(index)
        start = place * self.stride
        return reader.read(row, slice(start, start + self.window)) | {"clip": index, "start": start}

    def clip(self, index: int) -> Clip:
        """A whole clip, with its labels."""
        reader, row = self._find(range(self.clips)[index])
        return Clip(**reader.read(row), labels=reader.labels(row))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_readers": OrderedDict()}

    def _find(self, index: int) -> tuple[ShardReader, int]:
        if self._process != os.getpid():  # HDF5's handles must not cross a fork
            self._readers, self._process = OrderedDict(), os.getpid()
        number = bisect.bisect(self._starts, index) - 1
        shard = self._shards[number]
        if number not in self._readers:
            self._readers[number] = ShardReader(self.folder, shard, self._fingerprint)
            if len(self._readers) > _MOST_OPEN:
                self._readers.popitem(last=False)
        self._readers.move_to_end(number)
        return self._readers[number], index - shard.start
