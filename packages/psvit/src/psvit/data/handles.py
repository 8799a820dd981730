"""Open HDF5 arrays, which are kept because opening costs more than reading a window."""

import functools
import os
from pathlib import Path
from typing import Any

import h5py


def open_file(path: Path, **options: int | None) -> h5py.File:
    """Without a lock, which some file systems lack, unless this process already holds one."""
    try:
        return h5py.File(path, "r", locking=False, **options)
    except OSError as error:
        if "locking flag" not in str(error):
            raise
        return h5py.File(path, "r", **options)


# macOS lets a process open 256 files.
@functools.lru_cache(maxsize=128)
def _open(path: Path, name: str, chunks: int | None, process: int, modified: int) -> Any:
    return open_file(path, rdcc_nslots=chunks)[name]


def kept_open(path: Path, name: str, chunks: int | None = None) -> Any:
    """Open handles are kept, but never cross a fork or outlive their file.

    Each caches at most `chunks` chunks, or else up to 8 MiB of them.
    """
    return _open(path, name, chunks, os.getpid(), os.stat(path).st_mtime_ns)


def close_files() -> None:
    """HDF5 answers for an open file from memory, whatever has since happened on disk."""
    _open.cache_clear()
