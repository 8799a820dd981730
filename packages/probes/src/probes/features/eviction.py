"""Keeping the cache within its limit, by deleting what has gone unused the longest."""

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from probes._common.errors import InputError

LIMIT_VARIABLE, DEFAULT_GB = "PROBES_CACHE_GB", "50"
# Another process may be probing features that it has read this recently.
GRACE_SECONDS = 24 * 3600
_ENTRY = "[0-9a-f]" * 20
log = logging.getLogger("probes")


class _Stored(NamedTuple):
    last_used: float
    size: int
    folder: Path


def mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # it is not made yet, or is another user's
        os.utime(folder)


def make_room(root: Path, needed: int) -> None:
    """For `needed` more bytes, under the limit and on the disk, as far as old entries allow."""
    stored = sorted(_stored(root))
    over_limit = sum(entry.size for entry in stored) + needed - _limit()
    old = [entry for entry in stored if entry.last_used < time.time() - GRACE_SECONDS]
    over_disk = needed - shutil.disk_usage(root).free
    if over_disk > sum(entry.size for entry in old):
        return  # the run will be refused whatever is deleted
    excess = max(over_limit, over_disk)
    for entry in old:
        if excess <= 0:
            return
        log.info("Deleting the least recently used features, in %s.", entry.folder)
        shutil.rmtree(entry.folder, ignore_errors=True)
        excess -= entry.size


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_GB
    with contextlib.suppress(ValueError):
        if (limit := float(text) * 1e9) >= 0:
            return limit
    raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, or inf, not {text!r}.")


def _stored(root: Path) -> list[_Stored]:
    """Only the cache's own folders, with any that a killed sweep left: --cache may hold others."""
    found = []
    for folder in (*root.glob(_ENTRY), *root.glob(f"sweep-*/{_ENTRY}")):
        with contextlib.suppress(OSError):  # another process has just deleted it
            if size := sum(layer.stat().st_size for layer in folder.glob("layer-*.bin")):
                found.append(_Stored(folder.stat().st_mtime, size, folder))
    return found
