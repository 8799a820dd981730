"""The folder that a command writes to: checked early, locked, and never emptied."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from memguard._common.errors import InputError
from memguard.files import writing

WORK = ".unfinished"
_LOCK = "lock"
_EARLIER = "earlier"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def check_folder(folder: Path, *, overwrite: bool) -> None:
    """Raise now whatever would go wrong later, and leave nothing behind."""
    with writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        names = set(os.listdir(folder)) - _CLUTTER if folder.exists() else set()
    if names and WORK not in names and not overwrite:
        raise InputError(
            f"{folder} is not empty. Choose another --out, or pass --overwrite, "
            f"which moves earlier results to {folder / _EARLIER}."
        )


@contextmanager
def claimed(folder: Path, job: str, results: Sequence[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield a private folder for the work of `job`, which stays there until the block ends well.

    Earlier `results` move aside first, so that a run that fails cannot pass them off as its own.
    Those made in the private folder then take their place, in order, and the rest is removed.
    """
    check_folder(folder, overwrite=overwrite)
    work = folder / WORK
    lock = FileLock(work / _LOCK)
    # Without it, what lies there is the rest of a removal that was cut short.
    mark = work / f"{job}.job"
    with writing(folder):
        work.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"{folder} is in use by another run. Choose another --out.") from None
    try:
        with writing(folder):
            if overwrite or not mark.exists():
                _discard(work, overwrite=overwrite)
            _move_aside(folder, [folder / name for name in results if (folder / name).exists()])
            mark.touch()
        yield work
        with writing(folder):
            for name in (name for name in results if (work / name).exists()):
                (work / name).rename(folder / name)
            mark.unlink()
    finally:
        lock.release()
    shutil.rmtree(work, ignore_errors=True)


def _discard(work: Path, *, overwrite: bool) -> None:
    for mark in work.glob("*.job"):
        if not overwrite:
            raise InputError(
                f"{work.parent} holds an unfinished `memguard {mark.stem}`. Choose another --out, "
                "or pass --overwrite, which discards that."
            )
        mark.unlink()
    for stale in work.iterdir():
        if stale.is_dir():
            shutil.rmtree(stale)
        elif stale.name != _LOCK:
            stale.unlink()


def _move_aside(folder: Path, results: list[Path]) -> None:
    if results:
        places = (folder / _EARLIER / str(number) for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir(parents=True)
        for result in results:
            result.rename(place / result.name)
