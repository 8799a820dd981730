"""Reading a whole data set, to see that it is fit to train and test on."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from simdata._common.errors import InputError
from simdata._common.progress import progress_bar
from simdata.arrays import Array
from simdata.storage.manifest import Manifest
from simdata.storage.shards import ShardReader

_BINS = 24


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    counts: dict[str, list[int]]  # by split


@dataclass(frozen=True)
class CheckReport:
    folder: str
    dataset: Mapping[str, Any]  # dataset.json, without the list of shards
    shards: int
    broken: list[str]  # a message for each shard that is missing or damaged
    clips: dict[str, int]  # read whole, by split
    errors: dict[str, dict[str, float]]  # by law: median, worst
    histograms: dict[str, Histogram]
    overlaps: dict[str, int]  # clips with equal frames, by pair of splits
    findings: list[str]  # faults in the clips themselves

    @property
    def ok(self) -> bool:
        return not (self.broken or self.findings)


@dataclass
class _Split:
    digests: set[bytes] = field(default_factory=set)
    clips: int = 0
    columns: dict[tuple[str, str], list[Array]] = field(default_factory=lambda: defaultdict(list))

    def add(self, reader: ShardReader) -> None:
        rows = range(reader.shard.clips)
        digests = [hashlib.sha256(reader.read(row)["frames"]).digest()[:12] for row in rows]
        reader.labels(0)  # which tests their checksum
        self.digests.update(digests)
        self.clips += len(digests)
        for group in ("parameters", "errors"):
            for name, values in reader.groups[group].items():
                self.columns[group, name].append(values)


def examine(folder: Path) -> CheckReport:
    """Every array is read, which tests its checksums."""
    manifest = Manifest.read(folder)
    facts, shards, fingerprint = manifest.facts, manifest.shards(), manifest.fingerprint
    splits, broken = {name: _Split() for name in facts["splits"]}, []
    with progress_bar("Clips", sum(shard.clips for shard in shards)) as advance:
        for shard in shards:
            try:
                splits[shard.split].add(ShardReader(folder, shard, fingerprint))
            except InputError as error:
                broken.append(str(error))
            advance(shard.clips)
    parameters, errors = _columns(splits, "parameters"), {}
    for law, by_split in _columns(splits, "errors").items():
        values = np.concatenate(list(by_split.values()))
        errors[law] = {"median": float(np.median(values)), "worst": float(values.max())}
    overlaps = {
        f"{a} and {b}": len(splits[a].digests & splits[b].digests)
        for a, b in itertools.combinations(splits, 2)
    }
    findings = [
        f"{pair} share {count:,} of their clips." for pair, count in overlaps.items() if count
    ]
    findings += [
        f"The worst {law} error is {error['worst']:.2g}, over {facts['tolerance']:g}."
        for law, error in errors.items()
        if not error["worst"] <= facts["tolerance"]
    ]
    return CheckReport(
        folder=str(folder),
        dataset={key: value for key, value in facts.items() if key != "shards"},
        shards=len(shards),
        broken=broken,
        clips={name: split.clips for name, split in splits.items()},
        errors=errors,
        histograms={name: _histogram(by_split) for name, by_split in parameters.items()},
        overlaps=overlaps,
        findings=findings + list(_strays(parameters, facts)),
    )


def _columns(splits: Mapping[str, _Split], group: str) -> dict[str, dict[str, Array]]:
    columns: dict[str, dict[str, Array]] = defaultdict(dict)
    for split, seen in splits.items():
        for (kind, name), parts in seen.columns.items():
            if kind == group:
                columns[name][split] = np.concatenate(parts)
    return columns


def _histogram(by_split: Mapping[str, Array]) -> Histogram:
    values = np.concatenate(list(by_split.values()))
    if (values == values.round()).all() and np.ptp(values) < _BINS:
        edges = np.arange(values.min() - 0.5, values.max() + 1)
    else:
        edges = np.histogram_bin_edges(values, _BINS)
    counts = {split: np.histogram(part, edges)[0].tolist() for split, part in by_split.items()}
    return Histogram(edges.tolist(), counts)


def _strays(
    parameters: Mapping[str, Mapping[str, Array]], facts: Mapping[str, Any]
) -> Iterator[str]:
    for name, by_split in parameters.items():
        for split, values in by_split.items():
            ranges = facts["ranges"] | (facts["ood_ranges"] if split == "ood" else {})
            low, high = ranges.get(name, (-np.inf, np.inf))
            if count := np.count_nonzero(~((values >= low) & (values <= high))):
                yield f"{name} is outside {low:g}:{high:g} in {count:,} of the {split} clips."
