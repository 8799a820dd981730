"""Features on disk: a folder for each model and split, and in it a raw array for each layer."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from torch import Tensor

from probes._common.errors import InputError
from probes._common.files import writing
from probes._common.progress import progress_bar
from probes._common.stored import read_json
from probes.results import write_json

COMMIT_SECONDS = 30.0
_MANIFEST = "manifest.json"
log = logging.getLogger("probes")
_GRACE_SECONDS = 24 * 3600  # another process may be probing features that it read this recently
_ENTRY = "[0-9a-f]" * 20


class CacheEntry:
    """The folder's name is a digest of `content`, so other content never finds it."""

    def __init__(
        self,
        root: Path,
        content: Mapping[str, Any],
        origin: Mapping[str, Any],
        owner: object = None,
    ) -> None:
        self._owner = owner  # whose end may be the folder's
        key = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]
        self.folder = root / key
        self.content, self.origin = dict(content), dict(origin)
        self.dtype: torch.dtype = getattr(torch, content["dtype"])
        self._row_bytes: int = content["width"] * self.dtype.itemsize
        self.layer_bytes: int = content["rows"] * self._row_bytes
        self.done: dict[int, int] = {}  # by layer, the batches that are safely on disk
        self.is_new = not self.folder.exists()

    def path(self, layer: int) -> Path:
        return self.folder / f"layer-{layer}.bin"

    def layer(self, layer: int) -> Tensor:
        """[rows, width], mapped: it leaves memory when the tensor is dropped."""
        _mark_used(self.folder)
        mapped = torch.from_numpy(np.memmap(self.path(layer), np.uint8, mode="c"))
        return mapped.view(self.dtype).view(self.content["rows"], -1)

    def fill(
        self,
        layers: Sequence[int],
        sizes: Sequence[int],
        extract: Callable[[int, Sequence[int]], None],
        label: str,
    ) -> None:
        """Have `extract(batch, layers)` write what is lacking, from where any run stopped."""
        with self._locked():
            lacking = [layer for layer in layers if self.done.get(layer, 0) < len(sizes)]
            if not lacking:
                return
            self._allocate(lacking)
            finished, committed = min(self.done[layer] for layer in lacking), time.monotonic()
            with progress_bar(label, sum(sizes), done=sum(sizes[:finished])) as advance:
                try:
                    for size in sizes[finished:]:
                        extract(finished, lacking)
                        finished += 1
                        advance(size)
                        if time.monotonic() - committed > COMMIT_SECONDS:
                            self._commit(lacking, finished)
                            committed = time.monotonic()
                finally:
                    self._commit(lacking, finished)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """A second process that wants the same features waits, then finds them done."""
        with writing(self.folder.parent):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.folder / ".lock")
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                log.warning("Waiting for another process that is filling %s.", self.folder)
                lock.acquire()
        try:
            self.refresh()
            yield
        finally:
            lock.release()

    def refresh(self) -> None:
        manifest = self.folder / _MANIFEST
        remedy = f"Delete {self.folder}, and the features will be extracted again."
        if not manifest.exists():
            self.done = {}
            return
        try:
            stored = read_json(manifest, "content", "done")
        except InputError as error:
            raise InputError(f"{error} {remedy}") from error
        if stored["content"] != self.content:
            raise InputError(f"{manifest} is stale: it describes other features. {remedy}")
        self.done = {int(layer): count for layer, count in stored["done"].items()}
        self.done = {layer: n for layer, n in self.done.items() if self.path(layer).exists()}
        for layer in self.done:
            if (size := self.path(layer).stat().st_size) != self.layer_bytes:
                raise InputError(
                    f"{self.path(layer)} has {size:,} bytes, not {self.layer_bytes:,}. {remedy}"
                )

    def warn_of_stale(self) -> None:
        """Of entries from the same model name and data file, when either has changed."""
        for manifest in self.folder.parent.glob(f"*/{_MANIFEST}") if self.is_new else ():
            try:
                stored = read_json(manifest, "content", "origin")
            except InputError:
                continue  # its own users will hear of it
            if stored["origin"] == self.origin and stored["content"] != self.content:
                is_model = stored["content"].get("model") != self.content["model"]
                log.warning(
                    "The cache in %s is stale and is not used: %s has changed since.",
                    manifest.parent,
                    self.origin["model"] if is_model else f"{self.origin['data']} or its encoding",
                )

    def _allocate(self, layers: Sequence[int]) -> None:
        fresh = [layer for layer in layers if layer not in self.done]
        self._commit([], 0)  # the manifest may still call a deleted layer done
        with writing(self.folder):
            for layer in fresh:
                with self.path(layer).open("wb") as file:
                    file.truncate(self.layer_bytes)
        self._commit(fresh, 0)

    def write(self, layer: int, starts: Sequence[int], blocks: Sequence[Tensor]) -> None:
        """Through the file and not a map, where a full disk would be a crash, not an error."""
        with writing(self.folder), self.path(layer).open("r+b") as file:
            for start, block in zip(starts, blocks, strict=True):
                file.seek(start * self._row_bytes)
                file.write(block.view(torch.uint8).numpy().data)

    def _commit(self, layers: Sequence[int], batches: int) -> None:
        for layer in layers:
            with writing(self.folder), self.path(layer).open("r+b") as file:
                os.fsync(file.fileno())
            self.done[layer] = max(self.done.get(layer, 0), batches)
        stored = {"content": self.content, "origin": self.origin, "done": self.done}
        write_json(self.folder / _MANIFEST, stored)


@dataclass(frozen=True)
class LayerFile:
    """An entry's layer, read a stretch at a time. A map would hold every page that was touched."""

    entry: CacheEntry
    layer: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.content["rows"], self.entry.content["width"]

    def __getitem__(self, index: Tensor, /) -> Tensor:
        """Reads all that lies between the rows, so they should be neighbours."""
        first, last = map(int, index.aminmax())
        rows = torch.empty(last + 1 - first, self.shape[1], dtype=self.entry.dtype)
        with self._path.open("rb") as file:
            file.seek(first * rows[0].nbytes)
            if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
                raise InputError(f"{self._path} is cut short. Delete {self.entry.folder}.")
        return rows.index_select(0, index - first)

    @cached_property
    def _path(self) -> Path:
        _mark_used(self.entry.folder)
        return self.entry.path(self.layer)


def reserve(entries: Sequence[CacheEntry], layers: Sequence[int], name: str) -> None:
    """Say how much the missing layers will take, make room, and refuse if it will not fit."""
    root = entries[0].folder.parent
    for entry in entries:
        _mark_used(entry.folder)
        entry.refresh()
        entry.warn_of_stale()
    needed = sum(e.layer_bytes for e in entries for layer in layers if layer not in e.done)
    if not needed:
        return
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        _evict(root, needed)
        free = shutil.disk_usage(root).free
    if needed > free:
        raise InputError(
            f"The features of {name} need {_size(needed)}, and {root} has {_size(free)} free. "
            "Choose fewer --layers, a 16-bit --dtype, or another --cache."
        )
    log.info("Caching %s of features of %s in %s.", _size(needed), name, root)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # it is not made yet, or is another user's
        os.utime(folder)


def _evict(root: Path, needed: int) -> None:
    """Delete what has gone unused the longest, until `needed` bytes fit the limit and the disk."""
    stored = sorted(_stored(root))
    over_limit = sum(size for _, size, _ in stored) + needed - _limit()
    old = {folder: size for used, size, folder in stored if used < time.time() - _GRACE_SECONDS}
    over_disk = needed - shutil.disk_usage(root).free
    if over_disk > sum(old.values()):
        return  # the run will be refused whatever is deleted
    excess = max(over_limit, over_disk)
    for folder, size in old.items():
        if excess <= 0:
            return
        log.info("Deleting the least recently used features, in %s.", folder)
        shutil.rmtree(folder, ignore_errors=True)
        excess -= size


def _limit() -> float:
    text = os.environ.get("PROBES_CACHE_GB") or "50"
    with contextlib.suppress(ValueError):
        if (limit := float(text) * 1e9) >= 0:
            return limit
    raise InputError(f"PROBES_CACHE_GB must be a number of gigabytes, or inf, not {text!r}.")


def _stored(root: Path) -> list[tuple[float, int, Path]]:
    """Last use, size and folder of each entry, even a killed run's. --cache may hold more."""
    found = []
    for folder in (
        *root.glob(_ENTRY),
        *root.glob(f"sweep-*/{_ENTRY}"),
        *root.glob(f"scratch-*/{_ENTRY}"),
    ):
        with contextlib.suppress(OSError):  # another process has just deleted it
            if size := sum(layer.stat().st_size for layer in folder.glob("layer-*.bin")):
                found.append((folder.stat().st_mtime, size, folder))
    return found
