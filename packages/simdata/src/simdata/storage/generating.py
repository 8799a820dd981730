"""Filling a folder with shards: in parallel, resumably, and from several jobs at once."""

import os
import re
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from simdata._common import files
from simdata._common.errors import InputError, check_at_least
from simdata._common.output import LOCK, OutputFolder, locked
from simdata._common.progress import progress_bar
from simdata._common.stored import to_json
from simdata.clip import Clip
from simdata.simulator import SPLITS, Simulator
from simdata.storage.manifest import MANIFEST, Manifest, Shard
from simdata.storage.shards import ShardError, encode, open_shard, write_shard
from simdata.system import System

_TRIAL_CLIPS = 2
_TURN_SECONDS = 30
_SHARD_FILE = re.compile(rf"({'|'.join(SPLITS)})-[0-9]{{5}}\.(h5|jsonl)")


@dataclass(frozen=True)
class Generated:
    """What one call did, in clips."""

    folder: Path
    splits: dict[str, int]
    written: int
    kept: int
    repaired: tuple[str, ...]  # damaged shards that were made again
    seconds: float


def generate(
    simulator: Simulator | System | str,
    out: str | Path,
    *,
    clips: int = 1000,
    ood_clips: int | None = None,
    workers: int | None = None,
    shard: tuple[int, int] | None = None,
    shard_clips: int | None = None,
    overwrite: bool = False,
) -> Generated:
    """Write `clips`, split 80/10/10, and `ood_clips` (a tenth as many by default) on top.

    Finished shards are kept, so the same call resumes. `shard=(i, n)` does job i of n, from 0.
    `workers` defaults to every core that the process may use.
    """
    began, folder = time.monotonic(), Path(out).expanduser()
    simulator = simulator if isinstance(simulator, Simulator) else Simulator(simulator)
    job, jobs = _checked_job(shard, overwrite)
    check_at_least(1, workers=1 if workers is None else workers)
    # Trying clips first leaves no folder behind when the settings are unstable.
    trials = [simulator.clip(index) for index in range(_TRIAL_CLIPS)]
    labelled = trials[0].labels is not None
    manifest = Manifest.plan(
        simulator, clips=clips, ood_clips=ood_clips, shard_clips=shard_clips, labelled=labelled
    )
    if "ood" in manifest.facts["splits"]:
        simulator.clip(0, "ood")
    mine, fingerprint = manifest.shards()[job::jobs], manifest.fingerprint
    with ExitStack() as held:
        with ExitStack() as starting:
            if jobs == 1:
                output = held.enter_context(_output(folder, simulator, overwrite))
            else:
                # The jobs of an array take turns to start, and then each holds only its own part.
                starting.enter_context(locked(folder, wait=_TURN_SECONDS))
                for part in set(folder.glob(f"{LOCK}-*")) - set(folder.glob(f"{LOCK}-*-of-{jobs}")):
                    starting.enter_context(locked(folder, part.name))
                held.enter_context(locked(folder, f"{LOCK}-{job}-of-{jobs}"))
                output = _output(folder, simulator, overwrite)
                output.check()
            if not (resuming := not overwrite and _holds(folder, manifest)):
                _check_space(folder, trials, sum(one.clips for one in mine))
                output.move_aside()
                files.write_text(folder / MANIFEST, to_json(manifest.facts))
        todo = [one for one in mine if not (resuming and _is_whole(folder, one, fingerprint))]
        repaired = tuple(one.file for one in todo if resuming and (folder / one.file).exists())
        written = sum(one.clips for one in todo)
        if resuming:
            _check_space(folder, trials, written)
        del trials
        kept = sum(one.clips for one in mine) - written
        _write_all(simulator, folder, fingerprint, todo, workers, kept)
    splits = manifest.facts["splits"]
    return Generated(folder, splits, written, kept, repaired, time.monotonic() - began)


def _checked_job(shard: tuple[int, int] | None, overwrite: bool) -> tuple[int, int]:
    job, jobs = shard or (0, 1)
    if not 0 <= job < jobs:
        raise InputError(f"--shard {job}/{jobs}: jobs count from 0, so I must be 0 to N-1.")
    if overwrite and jobs > 1:
        raise InputError("--overwrite cannot go with --shard: jobs would undo each other's work.")
    return job, jobs


def _output(folder: Path, simulator: Simulator, overwrite: bool) -> OutputFolder:
    shards = [path.name for path in folder.glob("*") if _SHARD_FILE.fullmatch(path.name)]
    return OutputFolder(
        folder,
        "generate",
        [*shards, MANIFEST],
        inputs=simulator.description()["settings"].values(),
        overwrite=overwrite or (folder / MANIFEST).exists(),
    )


def _holds(folder: Path, manifest: Manifest) -> bool:
    """Whether the folder already holds this data set, in whole or in part."""
    if not (folder / MANIFEST).exists():
        return False
    if changes := manifest.changes_from(Manifest.read(folder)):
        raise InputError(
            f"{folder} holds a data set with other settings: {'; '.join(changes)}. Use those "
            "settings to resume it, choose another --out, or pass --overwrite to move it aside."
        )
    return True


def _is_whole(folder: Path, shard: Shard, fingerprint: str) -> bool:
    try:
        open_shard(folder, shard, fingerprint).close()
    except ShardError:
        return False
    return True


def _check_space(folder: Path, trials: Sequence[Clip], clips: int) -> None:
    """A guess from two clips: it refuses only what is well over, and writing catches the rest."""
    sizes = [len(encode(trials[:n], Shard("the set", "", 0, n), "")[0]) for n in (1, len(trials))]
    needed = (sizes[1] - sizes[0]) // (len(trials) - 1) * clips
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed > 1.5 * (free := shutil.disk_usage(nearest).free):
        raise InputError(
            f"{folder} needs about {needed / 1e6:,.0f} MB more, and its disk has "
            f"{free / 1e6:,.0f} MB free. Free some space, or ask for fewer or smaller clips."
        )


def _write_all(
    simulator: Simulator,
    folder: Path,
    fingerprint: str,
    shards: Sequence[Shard],
    workers: int | None,
    kept: int,
) -> None:
    import joblib

    run = joblib.Parallel(
        n_jobs=max(1, min(workers or joblib.cpu_count(), len(shards))),
        return_as="generator_unordered",
        batch_size=1,
        initializer=_die_with,
        initargs=(os.getpid(),),
    )
    task, place = joblib.delayed(_write_one), folder.absolute()
    with progress_bar("Clips", kept + sum(shard.clips for shard in shards), done=kept) as advance:
        for count in run(task(simulator, place, fingerprint, shard) for shard in shards):
            advance(count)


def _write_one(simulator: Simulator, folder: Path, fingerprint: str, shard: Shard) -> int:
    indices = range(shard.start, shard.start + shard.clips)
    write_shard(folder, shard, fingerprint, (simulator.clip(i, shard.split) for i in indices))
    return shard.clips


def _die_with(parent: int) -> None:
    """Or workers would outlive a `kill -9`."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.getppid() == parent:
        threading.Thread(target=watch, daemon=True).start()
    elif os.name == "posix":
        os._exit(1)
