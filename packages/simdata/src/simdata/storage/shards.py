"""One shard: an HDF5 file of clips, and their labels beside it."""

import io
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib

from simdata._common.errors import InputError
from simdata._common.files import write_bytes
from simdata._common.stored import FORMAT_VERSION
from simdata.arrays import Array
from simdata.clip import GROUPS, TRACKS, Clip
from simdata.storage.manifest import Shard

# A chunk holds frames of one clip. Reading a short window then inflates little else.
_CHUNK_BYTES = 2**18


def encode(clips: Iterable[Clip], shard: Shard, fingerprint: str) -> tuple[memoryview, bytes]:
    """The shard and its labels. HDF5 cannot be trusted with a full disk, so it writes to memory."""
    buffer, truth, lines = io.BytesIO(), defaultdict(list), []
    with h5py.File(buffer, "w") as file:
        for row, clip in enumerate(clips):
            arrays = clip.arrays()
            _write_frames(file, shard.clips, row, arrays.pop("frames"))
            for name, array in arrays.items():
                truth[name].append(array)
            if clip.labels is not None:
                lines.append(json.dumps({"index": shard.start + row, **clip.labels}) + "\n")
        for name, rows in truth.items():
            if len(rows) != shard.clips or len({row.shape for row in rows}) > 1:
                raise InputError(
                    f"The clips of {shard.file} differ in the shape of their {name}. A system "
                    "whose number of bodies varies must define most_bodies."
                )
            array = np.array(rows)
            layout = {"chunks": (1, *array.shape[1:])} if array.ndim > 2 else {}
            options = {"fletcher32": True, **layout} if array.size else {}
            file.create_dataset(name, data=array, **options)
        labels = "".join(lines).encode()
        file.attrs.update(format_version=FORMAT_VERSION, start=shard.start)
        file.attrs.update(identity=np.bytes_(_identity(shard, fingerprint)))
        file.attrs.update(labels_bytes=len(labels), labels_crc32=zlib.crc32(labels))
    return buffer.getbuffer(), labels


def write_shard(folder: Path, shard: Shard, fingerprint: str, clips: Iterable[Clip]) -> None:
    data, labels = encode(clips, shard, fingerprint)
    if labels:
        write_bytes(folder / shard.labels_file, labels)
    write_bytes(folder / shard.file, data)


def _write_frames(file: h5py.File, clips: int, row: int, frames: Array) -> None:
    """ISA-L writes the stream that HDF5's own gzip filter reads, several times faster."""
    shuffled = frames.itemsize > 1
    pieces = -(-frames.nbytes // _CHUNK_BYTES)
    length = -(-len(frames) // pieces)
    if row == 0:
        shape, chunks = (clips, *frames.shape), (1, length, *frames.shape[1:])
        file.create_dataset(
            "frames", shape, frames.dtype, chunks=chunks, compression="gzip", shuffle=shuffled
        )
    dataset = file["frames"].id
    for start in range(0, len(frames), length):
        chunk = frames[start : start + length]
        if len(chunk) < length:
            filler = np.zeros((length - len(chunk), *chunk.shape[1:]), chunk.dtype)
            chunk = np.concatenate([chunk, filler])
        data = chunk.reshape(-1).view(np.uint8).reshape(-1, chunk.itemsize).T
        compressed = isal_zlib.compress(np.ascontiguousarray(data).data, 1)
        dataset.write_direct_chunk((row, start, 0, 0, 0), compressed)


def _identity(shard: Shard, fingerprint: str) -> str:
    return f"{fingerprint}/{shard.split}/{shard.start}+{shard.clips}"


class ShardError(InputError):
    """A shard is missing, damaged or another data set's."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise ShardError(
            f"{path} is missing. Run the same `simdata generate` command again to make it."
        ) from error
    except PermissionError as error:
        raise InputError(f"{path}: you may not read it.") from error
    except (OSError, KeyError, RuntimeError) as error:
        cause = "truncated" if "truncated" in str(error) else "damaged"
        raise ShardError(
            f"{path} is {cause}. Delete it and run the same `simdata generate` command again."
        ) from error


def open_shard(folder: Path, shard: Shard, fingerprint: str) -> h5py.File:
    """Finds a missing, truncated or misplaced file. Damage within one shows when it is read."""
    path, labels = folder / shard.file, folder / shard.labels_file
    with reading(path):
        # Shards never change, and many cluster file systems have no locks.
        file = h5py.File(path, "r", locking=False)
        identity, labels_bytes = file.attrs["identity"].decode(), file.attrs["labels_bytes"]
    if identity != _identity(shard, fingerprint):
        raise InputError(
            f"{path} does not belong here: it was renamed or made with other settings. "
            "Move it away and run the same `simdata generate` command again."
        )
    with reading(labels):
        if labels_bytes and labels.stat().st_size < labels_bytes:
            raise OSError("truncated")
    return file


def _label_lines(folder: Path, shard: Shard, file: h5py.File) -> list[str]:
    if not file.attrs["labels_bytes"]:
        return []
    path = folder / shard.labels_file
    with reading(path):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        lines = [line + "\n" for line in text.splitlines() if line.strip()]
        if zlib.crc32("".join(lines).encode()) != file.attrs["labels_crc32"]:
            raise OSError("wrong checksum")
    return lines


class ShardReader:
    """An open shard. Looking arrays up once makes a read several times faster."""

    def __init__(self, folder: Path, shard: Shard, fingerprint: str) -> None:
        self.folder, self.shard, self.path = folder, shard, folder / shard.file
        self.file = file = open_shard(folder, shard, fingerprint)
        self._lines: list[str] | None = None
        with reading(self.path):
            names = [
                name for name in ("frames", *TRACKS, "state") if name == "frames" or name in file
            ]
            self._by_frame = {name: file[name] for name in names}
            self._static = file["static"][:]
            self.groups = {
                group: {name: array[:] for name, array in file.get(group, {}).items()}
                for group in GROUPS
            }

    def read(self, row: int, frames: slice = slice(None)) -> dict[str, Any]:
        with reading(self.path):
            item = {name: array[row, frames] for name, array in self._by_frame.items()}
        item["static"] = self._static[row].copy()
        for group, arrays in self.groups.items():
            item[group] = {name: array[row].copy() for name, array in arrays.items()}
        return item

    def labels(self, row: int) -> dict[str, Any] | None:
        if self._lines is None:
            self._lines = _label_lines(self.folder, self.shard, self.file)
        if not self._lines:
            return None
        return {key: value for key, value in json.loads(self._lines[row]).items() if key != "index"}
