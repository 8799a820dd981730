"""MNIST's idx files, plain or compressed."""

import functools
import math
from pathlib import Path

import numpy as np

from simdata._common.errors import InputError
from simdata._common.text import read_bytes
from simdata.arrays import Array

_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path, dimensions: int) -> Array:
    try:
        return _read(path, dimensions, path.stat().st_mtime_ns)
    except OSError as error:
        raise InputError(
            f"{path}: cannot read it ({error.strerror}). Give an MNIST idx file."
        ) from error


def write_idx(path: Path, array: Array) -> None:
    header = _UNSIGNED_BYTES + bytes([array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(header + array.astype(np.uint8).tobytes())


@functools.lru_cache(maxsize=4)
def _read(path: Path, dimensions: int, modified: int) -> Array:
    data = read_bytes(path)
    start = 4 + 4 * dimensions
    if data[:4] != _UNSIGNED_BYTES + bytes([dimensions]) or len(data) < start:
        kind = "images" if dimensions == 3 else "labels"
        raise InputError(
            f"{path} is not an idx file of {kind}, such as train-{kind}-idx{dimensions}-ubyte.gz."
        )
    shape = np.frombuffer(data[4:start], ">u4").tolist()
    if 0 in shape:
        raise InputError(f"{path} holds nothing. Download it again.")
    if len(data) - start != math.prod(shape):
        raise InputError(
            f"{path} should hold {math.prod(shape):,} values, but holds {len(data) - start:,}. "
            "Download it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
