"""Reading a data set, by clips or by windows of frames."""

import operator
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

from simdata._common.errors import InputError, check_at_least, check_choice
from simdata.clip import Clip
from simdata.storage import ShardReader, list_shards, open_shard, read_manifest

_MOST_OPEN = 128


class ClipDataset:
    """One split of a data set. A torch `DataLoader` takes it as it is, with any workers.

    An item is a dict with the attributes of a `Clip`, except `labels`. It also has `clip`, the
    clip's index, and `start`, the window's first frame. `info` holds `dataset.json`.

    Args:
        folder: Where `generate` wrote the data set.
        split: train, val, test or ood.
        window: Make each item this many consecutive frames. The default is a whole clip.
        stride: The frames from the start of one window to the next.

    Raises:
        InputError: If the split is not there, or one of its shards is missing or damaged.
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
        self.info = read_manifest(folder)
        check_choice("split", split, self.info["splits"])
        frames: int = self.info["frames"]
        self.window, self.stride = frames if window is None else window, stride
        check_at_least(1, window=self.window, stride=stride)
        if self.window > frames:
            raise InputError(f"A window of {window} frames is longer than the clips' {frames}.")
        self._windows = (frames - self.window) // stride + 1
        self._shards = [one for one in list_shards(self.folder, self.info) if one.split == split]
        self._readers: OrderedDict[int, ShardReader] = OrderedDict()
        self._process = os.getpid()
        for shard in self._shards:
            open_shard(shard).close()

    @property
    def clips(self) -> int:
        """The number of clips in the split."""
        return int(self.info["splits"][self.split])

    def __len__(self) -> int:
        return self.clips * self._windows

    def __getitem__(self, item: int) -> dict[str, Any]:
        index, place = divmod(range(len(self))[operator.index(item)], self._windows)
        reader, row = self._find(index)
        start = place * self.stride
        return reader.read(row, slice(start, start + self.window)) | {"clip": index, "start": start}

    def clip(self, index: int) -> Clip:
        """Return a whole clip, with its labels.

        Args:
            index: The clip's number in the split.
        """
        reader, row = self._find(range(self.clips)[index])
        return Clip(**reader.read(row), labels=reader.labels(row))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_readers": OrderedDict()}

    def _find(self, index: int) -> tuple[ShardReader, int]:
        if self._process != os.getpid():  # HDF5's handles must not cross a fork
            self._readers, self._process = OrderedDict(), os.getpid()
        number, row = divmod(index, self.info["shard_clips"])
        if number not in self._readers:
            self._readers[number] = ShardReader(self._shards[number])
            if len(self._readers) > _MOST_OPEN:
                self._readers.popitem(last=False)
        self._readers.move_to_end(number)
        return self._readers[number], row
