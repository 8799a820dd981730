"""Where does a vision transformer look, and which layers group images by class?"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from probes._common.errors import InputError, check_at_least
from probes._common.files import PathLike
from probes._common.output import optional_folder
from probes.features import loading
from probes.features.options import Dtype, Extraction
from probes.features.viewer import Viewer
from probes.method import scoring
from probes.method.neighbours import mass_mask, soft_neighbours
from probes.readers.images import Images, find_images, read_image
from probes.readers.overlap import fate
from probes.reports.publishing import publish
from probes.results import MODEL, RESULT_FILES, Result
from probes.studies.ledger import Ledger

DRAWS = 5  # of the labelled images
_SHARE = 0.2  # of each class for drawing labelled images from, and as much again for dev
_PIXEL_SIZE = 32


def vision(
    model: PathLike,
    images: PathLike,
    *,
    out: PathLike | None = None,
    shots: Sequence[int] = (1, 5, 10),
    show: int = 6,
    layer: int | None = None,
    mass: float = 0.6,
    size: int | None = None,
    dtype: Dtype = "auto",
    cache: PathLike | None = None,
    keep_overlap: bool = False,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Result:
    """Draw each head's map at `layer`, the last by default, over `show` images.

    With a folder for each class, also score every layer with `shots` labelled images a class.
    """
    options = Extraction.of({"dtype": dtype, "cache": cache, "device": device})
    check_at_least(1, shots=min(shots, default=0), show=show, size=1 if size is None else size)
    check_at_least(0, seed=seed)
    if not 0 < mass <= 1:
        raise InputError(f"mass must be above 0 and at most 1, not {mass}.")
    with optional_folder(
        out, "vision", RESULT_FILES, inputs=(model, images), overwrite=overwrite
    ) as folder:
        ledger, found = Ledger(seed), find_images(Path(images))
        digest = found.digest()
        usable = _usable_shots(ledger, found, shots)
        split = _split(ledger, found, max(usable), keep_overlap=keep_overlap) if usable else None
        viewer = Viewer(model, size, options)
        layer = viewer.depth if layer is None else layer
        if not 1 <= layer <= viewer.depth:
            raise InputError(
                f"{viewer.name} has attention in layers 1 to {viewer.depth}, not {layer}."
            )
        shown = [found.paths[i * len(found.paths) // show] for i in range(show)]
        shown = list(dict.fromkeys(shown))
        maps = torch.stack([viewer.maps(path, layer) for path in shown])
        ledger.arrays["maps"], ledger.arrays["masks"] = maps.numpy(), mass_mask(maps, mass).numpy()
        ledger.arrays["images"] = np.stack([read_image(path, viewer.size) for path in shown])
        ledger.details["shown"] = [path.relative_to(found.root).as_posix() for path in shown]
        if split:
            entry = viewer.class_tokens(found, digest)
            layers = {number: entry.layer(number) for number in range(1, viewer.depth + 1)}
            _score(ledger, split, layers, usable)
        ledger.notes += viewer.notes
        if found.ignored:
            ledger.notes.append(f"{found.ignored:,} files are not images, and are left out.")
        settings = {
            "shots": usable,
            "layer": layer,
            "mass": mass,
            "size": viewer.size,
            "keep_overlap": keep_overlap,
            "weights": loading.weights_digest(viewer.module),
            "dtype": loading.dtype_name(viewer.dtype),
        }
        # The seed, the shots and the copies that are left out decide which images are test's.
        overlap = split.overlap["test"] if split else 0
        digest += f"-{seed}-{max(usable, default=0)}" + f"-{overlap}" * (
            overlap and not keep_overlap
        )
        sizes = {"images": len(found.paths), "overlap": overlap}
        data = {"test": {"path": str(images), **sizes, "digest": digest}}
        return publish(ledger.result("vision", viewer.name, data, settings), folder)


def _usable_shots(ledger: Ledger, images: Images, shots: Sequence[int]) -> list[int]:
    counts = Counter(images.labels or ())
    if len(counts) < 2:
        ledger.notes.append("Only maps are drawn. For accuracy, put each class in its own folder.")
        return []
    name, smallest = counts.most_common()[-1]
    usable = sorted({count for count in shots if count + 2 <= smallest})
    if too_many := sorted(set(shots) - set(usable)):
        problem = (
            f"{images.root / name} has {smallest} images, too few for {too_many[0]} labelled, "
            "one for dev and one for test."
        )
        if not usable:
            raise InputError(f"{problem} Add images, or lower --shots.")
        ledger.notes.append(f"{problem} Left out: {', '.join(map(str, too_many))} shots.")
    return usable


@dataclass(frozen=True)
class _Split:
    """Of the images, by their places in the folder."""

    labels: Tensor
    pixels: Tensor
    pools: list[scoring.Ints]  # by class, to draw the labelled images from
    dev: Tensor
    test: Tensor
    overlap: dict[str, int]  # of dev and test: their copies of an image in an earlier part
    random: np.random.Generator


def _split(ledger: Ledger, images: Images, most_shots: int, *, keep_overlap: bool) -> _Split:
    labels = torch.from_numpy(np.unique(np.array(images.labels), return_inverse=True)[1])
    random = np.random.default_rng(ledger.seed)
    pools, held_out = [], []
    for label in labels.unique():
        members = random.permutation(np.flatnonzero(labels == label))
        pool, rest = np.split(members, [max(most_shots, int(_SHARE * len(members)))])
        pools.append(pool)
        held_out.append(np.split(rest, [max(1, min(len(rest) // 2, int(_SHARE * len(members))))]))
    thumbnails = np.stack([read_image(path, _PIXEL_SIZE) for path in images.paths])
    # By pixels, since a copy may have another name, format or metadata.
    keys = [hashlib.sha256(own.tobytes()).digest() for own in thumbnails]
    seen = {keys[place] for place in np.concatenate(pools)}
    parts, overlap = [], {}
    for name, by_class in zip(("dev", "test"), zip(*held_out, strict=True), strict=True):
        part = np.concatenate(by_class)
        is_copy = np.array([keys[place] in seen for place in part])
        seen.update(keys[place] for place in part)
        overlap[name] = int(is_copy.sum())
        if is_copy.all() and not keep_overlap:
            raise InputError(
                f"{images.root}: every {name} image is a copy of one that is labelled or chooses "
                "the layer, so no score would be held out. Add other images."
            )
        if is_copy.any():
            first = images.paths[part[is_copy].min()].relative_to(images.root)
            ledger.notes.append(
                f"{overlap[name]:,} of {len(part):,} {name} images are copies of one in an earlier "
                f"split (the first: {first}). {fate(keep=keep_overlap)}"
            )
        parts.append(torch.from_numpy(part if keep_overlap else part[~is_copy]))
    dev, test = parts
    ledger.notes.append(
        f"{len(dev):,} images choose the layer, and {len(test):,} others are scored."
    )
    pixels = (torch.from_numpy(thumbnails).flatten(1).short() - 128).to(torch.int8)
    return _Split(labels, pixels, pools, dev, test, overlap, random)


def _score(ledger: Ledger, split: _Split, layers: dict[int, Tensor], shots: list[int]) -> None:
    labels, dev, test, random = split.labels, split.dev, split.test, split.random
    gold, each = labels[test].numpy(), np.arange(len(test))
    for count in shots:
        name = f"{count}-shot"
        draws = (
            np.concatenate([random.permutation(p)[:count] for p in split.pools])
            for _ in range(DRAWS)
        )
        supports = [torch.from_numpy(draw) for draw in draws]
        on_dev = {
            n: _predict(rows, labels, supports, dev) == labels[dev].numpy()
            for n, rows in layers.items()
        }
        best = max(layers, key=lambda number: on_dev[number].mean())
        for number, rows in layers.items():
            predicted = _predict(rows, labels, supports, test)
            ledger.add(
                name,
                "accuracy",
                MODEL,
                scoring.accuracy(predicted, gold, each),
                layer=number,
                spread=float((predicted == gold).mean(1).std(ddof=1)),
                dev=float(on_dev[number].mean()),
                selected=number == best,
            )
        commonest = np.full((1, len(test)), int(labels[dev].bincount().argmax()))
        by_pixels = _predict(split.pixels, labels, supports, test)
        for condition, predicted in (("majority", commonest), ("pixels", by_pixels)):
            ledger.add(name, "accuracy", condition, scoring.accuracy(predicted, gold, each))


def _predict(rows: Tensor, labels: Tensor, supports: list[Tensor], queries: Tensor) -> scoring.Ints:
    return torch.stack([soft_neighbours(rows, labels, own, queries) for own in supports]).numpy()
