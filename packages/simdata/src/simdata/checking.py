"""Reading a whole data set, to see that it is fit to train and test on."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from simdata._common.errors import InputError
from simdata._common.progress import with_progress
from simdata.clip import Array
from simdata.storage import ShardReader, list_shards, read_manifest

_BINS = 24


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    counts: dict[str, list[int]]  # by split


@dataclass(frozen=True)
class CheckReport:
    """What `check` found.

    Attributes:
        folder: The data set's folder.
        dataset: Its `dataset.json`, without the list of shards.
        shards: How many shards it should have.
        broken: A message for each shard that is missing or damaged.
        clips: The clips that were read whole, by split.
        errors: The `median` and `worst` relative error, by conservation law.
        histograms: For each parameter, bin `edges`, and `counts` by split.
        overlaps: The clips with equal frames, by pair of splits.
        findings: A message for each fault in the clips themselves.
    """

    folder: str
    dataset: Mapping[str, Any]
    shards: int
    broken: list[str]
    clips: dict[str, int]
    errors: dict[str, dict[str, float]]
    histograms: dict[str, Histogram]
    overlaps: dict[str, int]
    findings: list[str]

    @property
    def ok(self) -> bool:
        """Whether no shard is broken and no fault was found."""
        return not (self.broken or self.findings)


def check_dataset(folder: Path) -> CheckReport:
    """Every array is read, which tests its checksums."""
    manifest = read_manifest(folder)
    shards, broken = list_shards(folder, manifest), []
    digests: dict[str, list[bytes]] = {split: [] for split in manifest["splits"]}
    laws: dict[str, list[Array]] = defaultdict(list)
    drawn: dict[str, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    total = sum(manifest["splits"].values())
    for shard in with_progress("Clips", shards, total, lambda shard: shard.clips):
        try:
            reader = ShardReader(shard)
            reader.labels(0)  # which tests their checksum
            videos = (reader.read(row)["frames"] for row in range(shard.clips))
            digests[shard.split] += [hashlib.sha256(video).digest()[:12] for video in videos]
            for law, values in reader.groups["errors"].items():
                laws[law].append(values)
            for name, values in reader.groups["parameters"].items():
                drawn[name][shard.split].append(values)
        except InputError as error:
            broken.append(str(error))
    parameters = {
        name: {split: np.concatenate(parts) for split, parts in by_split.items()}
        for name, by_split in drawn.items()
    }
    errors = {law: _median_and_worst(np.concatenate(parts)) for law, parts in laws.items()}
    overlaps = {
        f"{a} and {b}": len(set(digests[a]).intersection(digests[b]))
        for a, b in itertools.combinations(digests, 2)
    }
    return CheckReport(
        folder=str(folder),
        dataset={key: value for key, value in manifest.items() if key != "shards"},
        shards=len(shards),
        broken=broken,
        clips={split: len(found) for split, found in digests.items()},
        errors=errors,
        histograms={name: _histogram(by_split) for name, by_split in parameters.items()},
        overlaps=overlaps,
        findings=list(_findings(manifest, overlaps, errors, parameters)),
    )


def _median_and_worst(values: Array) -> dict[str, float]:
    return {"median": float(np.median(values)), "worst": float(values.max())}


def _histogram(by_split: Mapping[str, Array]) -> Histogram:
    values = np.concatenate(list(by_split.values()))
    if (values == values.round()).all() and np.ptp(values) < _BINS:
        edges = np.arange(values.min() - 0.5, values.max() + 1)
    else:
        edges = np.histogram_bin_edges(values, _BINS)
    counts = {split: np.histogram(part, edges)[0].tolist() for split, part in by_split.items()}
    return Histogram(edges.tolist(), counts)


def _findings(
    manifest: Mapping[str, Any],
    overlaps: Mapping[str, int],
    errors: Mapping[str, Mapping[str, float]],
    parameters: Mapping[str, Mapping[str, Array]],
) -> Iterator[str]:
    for pair, count in overlaps.items():
        if count:
            yield f"{pair} share {count:,} of their clips."
    for law, error in errors.items():
        if not error["worst"] <= manifest["tolerance"]:
            yield f"The worst {law} error is {error['worst']:.2g}, over {manifest['tolerance']:g}."
    for name, by_split in parameters.items():
        for split, values in by_split.items():
            ranges = manifest["ranges"] | (manifest["ood_ranges"] if split == "ood" else {})
            low, high = ranges.get(name, (-np.inf, np.inf))
            if outside := np.count_nonzero(~((values >= low) & (values <= high))):
                yield f"{name} is outside {low:g}:{high:g} in {outside:,} of the {split} clips."
