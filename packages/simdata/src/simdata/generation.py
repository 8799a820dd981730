"""Writing a data set: in parallel, resumably, and from several jobs at once."""

import json
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simdata import __version__, storage
from simdata._common import files
from simdata._common.errors import InputError, check_at_least
from simdata._common.output import LOCK, OutputFolder, locked
from simdata._common.progress import progress_bar
from simdata._common.stored import FORMAT_VERSION, to_json
from simdata.clip import SPLITS, Clip
from simdata.simulator import Simulator
from simdata.storage import MANIFEST, MOST_SHARDS, Shard
from simdata.system import System

_MOST_SHARD_BYTES = 256 * 2**20  # a shard is built in memory
_MOST_SHARD_CLIPS = 1000
_USUAL_SHARDS = 50  # enough for the workers to finish together
_TURN_SECONDS = 30
_SHARD_FILE = re.compile(rf"({'|'.join(SPLITS)})-[0-9]{{5}}\.(h5|jsonl)")


@dataclass(frozen=True)
class Generated:
    """What one call of `generate` did.

    Attributes:
        folder: The data set's folder.
        splits: The clips in each split of the whole set.
        written: The clips that this call made.
        kept: The clips that it found finished.
        repaired: The names of damaged shards that it made again.
        seconds: How long it took.
    """

    folder: Path
    splits: dict[str, int]
    written: int
    kept: int
    repaired: tuple[str, ...]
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
    """Write a data set. Finished shards are kept, so the same call resumes it.

    Args:
        simulator: What makes the clips. A system, or its name, gets `Simulator`'s defaults.
        out: The folder to write to.
        clips: How many clips to split 80/10/10 into train, val and test.
        ood_clips: How many more to draw from the held-out ranges. The default is a tenth.
        workers: How many processes to use. The default is one for each core.
        shard: (i, n) to be job i of n, from 0, in a job array that shares `out`.
        shard_clips: The clips in one file. The default gives about 50 files.
        overwrite: Move an earlier data set in `out` to `earlier/`.

    Returns:
        How many clips were written and kept.

    Raises:
        InputError: If the simulation is unstable, the disk is full, or `out` holds something else.
    """
    began, folder = time.monotonic(), Path(out).expanduser()
    simulator = simulator if isinstance(simulator, Simulator) else Simulator(simulator)
    job, jobs = shard or (0, 1)
    if not 0 <= job < jobs:
        raise InputError(f"--shard {job}/{jobs}: jobs count from 0, so I must be 0 to N-1.")
    if overwrite and jobs > 1:
        raise InputError("--overwrite cannot go with --shard: jobs would undo each other's work.")
    check_at_least(1, workers=1 if workers is None else workers)
    # Trying clips first leaves no folder behind when the settings are unstable.
    samples = [simulator.clip(0), simulator.clip(1)]
    manifest = _plan(simulator, clips, ood_clips, shard_clips, samples[0].labels is not None)
    if "ood" in manifest["splits"]:
        simulator.clip(0, "ood")
    mine = storage.list_shards(folder.absolute(), manifest)[job::jobs]
    total = sum(one.clips for one in mine)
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
            if resuming := not overwrite and (folder / MANIFEST).exists():
                _check_same_settings(folder, manifest)
            else:
                _check_space(folder, samples, total)
                output.move_aside()
                files.write_text(folder / MANIFEST, to_json(manifest))
        todo = [one for one in mine if not (resuming and _is_whole(one))]
        repaired = tuple(one.path.name for one in todo if resuming and one.path.exists())
        written = sum(one.clips for one in todo)
        if resuming:
            _check_space(folder, samples, written)
        del samples
        _write_all(simulator, todo, workers, kept := total - written)
    return Generated(folder, manifest["splits"], written, kept, repaired, time.monotonic() - began)


def _plan(
    simulator: Simulator, clips: int, ood_clips: int | None, shard_clips: int | None, labelled: bool
) -> dict[str, Any]:
    """The manifest, as it will read back from JSON."""
    check_at_least(1, clips=clips)
    tenth = max(1, (clips + 5) // 10) if clips >= 3 else 0
    if ood_clips is None:
        ood_clips = tenth if any(span.ood for span in simulator.ranges.values()) else 0
    check_at_least(0, ood_clips=ood_clips)
    counts = zip(SPLITS, (clips - 2 * tenth, tenth, tenth, ood_clips), strict=True)
    splits = {split: int(count) for split, count in counts if count}
    size = int(_shard_size(simulator, clips, shard_clips))
    if max(splits.values()) > size * MOST_SHARDS:
        raise InputError(f"A split may have {MOST_SHARDS:,} shards at most. Lower --clips.")
    manifest = {
        "format_version": FORMAT_VERSION,
        **simulator.description(),
        "splits": splits,
        "shard_clips": size,
        "labelled": labelled,
        "tolerance": simulator.system.tolerance,
        "state_names": simulator.system.state_names,
        "attribute_names": dict(simulator.system.attribute_names),
        "versions": {"simdata": __version__},
        "shards": storage.shard_entries(splits, size),
    }
    return dict(json.loads(json.dumps(manifest, default=str)))


def _shard_size(simulator: Simulator, clips: int, asked: int | None) -> int:
    # The ground truth counts too: in tiny frames it outweighs the pixels.
    bodies = simulator.system.most_bodies(simulator.ranges) or 4
    most = max(1, _MOST_SHARD_BYTES // (simulator.clip_bytes + 128 * simulator.frames * bodies))
    if asked is None:
        return min(max(math.ceil(clips / _USUAL_SHARDS), 4), _MOST_SHARD_CLIPS, most)
    check_at_least(1, shard_clips=asked)
    if asked > most:
        raise InputError(
            f"A shard may hold {_MOST_SHARD_BYTES // 2**20} MiB before compression, which is "
            f"{most:,} of these clips. Lower --shard-clips."
        )
    return asked


def _output(folder: Path, simulator: Simulator, overwrite: bool) -> OutputFolder:
    shards = [path.name for path in folder.glob("*") if _SHARD_FILE.fullmatch(path.name)]
    inputs = vars(simulator.system).values()
    overwrite = overwrite or (folder / MANIFEST).exists()
    return OutputFolder(folder, "generate", [*shards, MANIFEST], inputs=inputs, overwrite=overwrite)


def _check_same_settings(folder: Path, manifest: Mapping[str, Any]) -> None:
    stored = storage.read_manifest(folder)
    compared = [key for key in manifest if key not in ("versions", "shards")]
    keys = compared if manifest["system"] == stored["system"] else ["system"]
    changes = [line for key in keys for line in _changes(key, stored.get(key), manifest[key])]
    if changes:
        raise InputError(
            f"{folder} holds a data set with other settings: {'; '.join(changes)}. Use those "
            "settings to resume it, choose another --out, or pass --overwrite to move it aside."
        )


def _changes(name: str, was: Any, now: Any) -> Iterator[str]:
    if isinstance(now, dict) and isinstance(was, dict):
        for key in now | was:
            yield from _changes(f"{name}.{key}", was.get(key), now.get(key))
    elif now != was:
        yield f"{name} was {json.dumps(was)}, now {json.dumps(now)}"


def _is_whole(shard: Shard) -> bool:
    try:
        storage.open_shard(shard).close()
    except storage.ShardError:
        return False
    return True


def _check_space(folder: Path, samples: Sequence[Clip], clips: int) -> None:
    """A guess from two clips: it refuses only what is well over, and writing catches the rest."""
    one, two = (storage.encode_shard(Shard(folder, "", 0, n, ""), samples[:n])[0] for n in (1, 2))
    needed = (len(two) - len(one)) * clips
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed > 1.5 * (free := shutil.disk_usage(nearest).free):
        raise InputError(
            f"{folder} needs about {needed / 1e6:,.0f} MB more, and its disk has "
            f"{free / 1e6:,.0f} MB free. Free some space, or ask for fewer or smaller clips."
        )


def _write_all(simulator: Simulator, shards: list[Shard], workers: int | None, kept: int) -> None:
    import joblib

    run = joblib.Parallel(
        n_jobs=max(1, min(workers or joblib.cpu_count(), len(shards))),
        return_as="generator_unordered",
        batch_size=1,
        initializer=_die_with,
        initargs=(os.getpid(),),
    )
    with progress_bar("Clips", kept + sum(shard.clips for shard in shards), done=kept) as advance:
        for count in run(joblib.delayed(_write_one)(simulator, shard) for shard in shards):
            advance(count)


def _write_one(simulator: Simulator, shard: Shard) -> int:
    indices = range(shard.start, shard.start + shard.clips)
    storage.write_shard(shard, (simulator.clip(index, shard.split) for index in indices))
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
