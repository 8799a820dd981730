"""dataset.json: what a data set holds. It is written first and never changes."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from simdata import __version__
from simdata._common.errors import InputError, check_at_least, unknown
from simdata._common.stored import FORMAT_VERSION, check_format
from simdata.ranges import check_held_out
from simdata.simulator import SPLITS, Simulator

MANIFEST = "dataset.json"
# A shard is built in memory.
MOST_SHARD_BYTES = 256 * 2**20
_MOST_SHARD_CLIPS = 1000
_MOST_SHARDS = 99_999
# Enough for the workers to finish together.
_USUAL_SHARDS = 50
_UNCOMPARED = ("versions", "shards")
# What readers rely on. Each shard vouches for the settings, through the fingerprint.
_NEEDED: Mapping[str, type | tuple[type, ...]] = {
    "system": str,
    "seed": int,
    "frames": int,
    "height": int,
    "width": int,
    "field_names": list,
    "ranges": dict,
    "ood_ranges": dict,
    "splits": dict,
    "tolerance": (int, float),
    "shards": list,
}


@dataclass(frozen=True)
class Shard:
    file: str
    split: str
    start: int
    clips: int

    @property
    def labels_file(self) -> str:
        return self.file.removesuffix(".h5") + ".jsonl"


@dataclass(frozen=True)
class Manifest:
    facts: Mapping[str, Any]

    @classmethod
    def plan(
        cls,
        simulator: Simulator,
        *,
        clips: int,
        ood_clips: int | None,
        shard_clips: int | None,
        labelled: bool,
    ) -> Self:
        check_at_least(1, clips=clips)
        tenth = max(1, (clips + 5) // 10) if clips >= 3 else 0
        if ood_clips is None:
            ood_clips = tenth if simulator.has_ood else 0
        check_at_least(0, ood_clips=ood_clips)
        if ood_clips:
            check_held_out(simulator.ranges)
        splits = {"train": clips - 2 * tenth, "val": tenth, "test": tenth, "ood": ood_clips}
        size = _shard_size(simulator, clips, shard_clips)
        if max(splits.values()) > size * _MOST_SHARDS:
            raise InputError(f"A split may have {_MOST_SHARDS:,} shards at most. Lower --clips.")
        system = simulator.system
        facts = {
            "format_version": FORMAT_VERSION,
            **simulator.description(),
            "splits": {split: int(count) for split, count in splits.items() if count},
            "shard_clips": int(size),
            "labelled": labelled,
            "tolerance": system.tolerance,
            "state_names": system.state_names,
            "attribute_names": dict(system.attribute_names),
            "versions": {"simdata": __version__},
            "shards": [asdict(shard) for shard in _cut(splits, size)],
        }
        return cls(json.loads(json.dumps(facts, default=str)))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            manifest = cls(json.loads(path.read_bytes()))
            check_format(manifest.facts, path)
            manifest._check_facts(path)
        except OSError as error:
            raise InputError(
                f"{folder} is not a data set: cannot read {MANIFEST} there ({error.strerror}). "
                "Give the --out folder of `simdata generate`."
            ) from error
        except InputError:
            raise
        except (ValueError, RecursionError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or is not simdata's ({error!r}).") from error
        return manifest

    def _check_facts(self, path: Path) -> None:
        remedy = "Make the set again with `simdata generate --overwrite`."
        for key, kind in _NEEDED.items():
            if not isinstance(self.facts.get(key), kind):
                raise InputError(f"{path} is damaged: {key} is missing or malformed. {remedy}")
        splits, size = self.facts["splits"], self.facts["shard_clips"]
        if not (
            all(type(count) is int and count > 0 for count in (size, *splits.values()))
            and splits.keys() <= set(SPLITS)
            and max(splits.values()) <= size * _MOST_SHARDS
            and self.shards() == _cut(splits, size)
        ):
            raise InputError(f"{path} is damaged: its shards do not match its splits. {remedy}")

    def shards(self, split: str | None = None) -> list[Shard]:
        if split is not None and split not in self.facts["splits"]:
            raise unknown("split", split, self.facts["splits"])
        return [
            Shard(entry["file"], entry["split"], entry["start"], entry["clips"])
            for entry in self.facts["shards"]
            if split in (None, entry["split"])
        ]

    @property
    def fingerprint(self) -> str:
        """Ties each shard to the settings that made it."""
        keys = ("system", "seed", "frames", "channels", "height", "width", "dtype")
        facts = [self.facts.get(key) for key in (*keys, "settings", "ranges", "ood_ranges")]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def changes_from(self, stored: Self) -> list[str]:
        if self.facts["system"] != stored.facts.get("system"):
            return [f"system was {stored.facts.get('system')}, now {self.facts['system']}"]
        compared = {key: value for key, value in self.facts.items() if key not in _UNCOMPARED}
        return list(_changes(compared, {key: stored.facts.get(key) for key in compared}))


def _cut(splits: Mapping[str, int], size: int) -> list[Shard]:
    return [
        Shard(f"{split}-{number:05d}.h5", split, start, min(size, splits[split] - start))
        for split in SPLITS
        for number, start in enumerate(range(0, splits.get(split, 0), size))
    ]


def _changes(new: Mapping[str, Any], old: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**new, **old}:
        now, was = new.get(key), old.get(key)
        if isinstance(now, dict) and isinstance(was, dict):
            yield from _changes(now, was, f"{prefix}{key}.")
        elif now != was:
            yield f"{prefix}{key} was {json.dumps(was)}, now {json.dumps(now)}"


def _shard_size(simulator: Simulator, clips: int, asked: int | None) -> int:
    # The ground truth counts too: in tiny frames it outweighs the pixels.
    bodies = simulator.system.most_bodies(simulator.ranges) or 4
    most = max(1, MOST_SHARD_BYTES // (simulator.clip_bytes + 128 * simulator.frames * bodies))
    if asked is None:
        return min(max(math.ceil(clips / _USUAL_SHARDS), 4), _MOST_SHARD_CLIPS, most)
    check_at_least(1, shard_clips=asked)
    if asked > most:
        raise InputError(
            f"A shard may hold {MOST_SHARD_BYTES // 2**20} MiB before compression, which is "
            f"{most:,} of these clips. Lower --shard-clips."
        )
    return asked
