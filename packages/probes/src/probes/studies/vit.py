"""`vision`: a vision transformer's attention maps, and each layer's few-shot accuracy."""

import hashlib
import inspect
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from probes._common.devices import resolve_device
from probes._common.errors import InputError, check_at_least, first_line
from probes._common.files import PathLike
from probes.features import loading, models
from probes.features.cache import CacheEntry, reserve
from probes.features.options import FeatureSettings
from probes.methods.rows import Rows, take
from probes.metrics import Ints, accuracy
from probes.readers.corpora import overlap_remedy
from probes.readers.images import Images, find_images, read_image
from probes.results import MODEL, Result, ResultBuilder, distinct

DRAWS = 5  # of the labelled images
_SHARE = 0.2  # of each class for drawing labelled images from, and as much again for dev
_PIXEL_SIZE = 32
TEMPERATURE = 0.1
_BATCH_TOKENS = 2048
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class VisionTask:
    shots: Sequence[int]
    show: int
    layer: int | None
    mass: float
    size: int | None
    keep_overlap: bool

    def __post_init__(self) -> None:
        check_at_least(1, shots=min(self.shots, default=0))
        check_at_least(1, show=self.show, size=1 if self.size is None else self.size)
        if not 0 < self.mass <= 1:
            raise InputError(f"mass must be above 0 and at most 1, not {self.mass}.")


def vision(
    run: ResultBuilder, name: PathLike, options: FeatureSettings, place: PathLike, task: VisionTask
) -> Result:
    images, keep_overlap = find_images(Path(place)), task.keep_overlap
    digest = images.digest()
    shots = _usable_shots(run, images, task.shots)
    split = _split(run, images, max(shots), keep_overlap=keep_overlap) if shots else None
    model = VisionModel(name, task.size, options)
    layer = model.depth if task.layer is None else task.layer
    if not 1 <= layer <= model.depth:
        raise InputError(f"{model.name} has attention in layers 1 to {model.depth}, not {layer}.")
    shown = distinct(images.paths[i * len(images.paths) // task.show] for i in range(task.show))
    weights = torch.stack([model.maps(path, layer) for path in shown])
    run.arrays["maps"], run.arrays["masks"] = weights.numpy(), mass_mask(weights, task.mass).numpy()
    run.arrays["images"] = np.stack([read_image(path, model.size) for path in shown])
    run.details["shown"] = [path.relative_to(images.root).as_posix() for path in shown]
    if split:
        entry = model.class_tokens(images, digest)
        _score(run, split, {n: entry.layer(n) for n in range(1, model.depth + 1)}, shots)
    run.notes += model.notes
    if images.ignored:
        run.notes.append(f"{images.ignored:,} files are not images, and are left out.")
    # The seed, the shots and the copies that are left out decide which images are test's.
    overlap = split.overlap["test"] if split else 0
    digest += f"-{run.seed}-{max(shots, default=0)}"
    digest += f"-{overlap}" if overlap and not keep_overlap else ""
    sizes = {"images": len(images.paths), "overlap": overlap}
    run.data["test"] = {"path": str(place), **sizes, "digest": digest}
    run.settings |= {"shots": shots, "layer": layer, "mass": task.mass, "size": model.size}
    weights_digest, dtype = models.weights_digest(model.module), models.dtype_name(model.dtype)
    return run.build(model.name, weights=weights_digest, dtype=dtype)


class VisionModel:
    """A vision transformer with a class token."""

    def __init__(self, model: PathLike, size: int | None, options: FeatureSettings) -> None:
        self.name, self._options = os.fspath(model), options
        self.device = resolve_device(options.device, float64=True)
        self.dtype = models.resolve_dtype(options.dtype, self.device)
        whole = loading.load(transformers.AutoConfig, self.name, "config")
        self._config = config = getattr(whole, "vision_config", whole)
        patch = getattr(config, "patch_size", None)
        is_other = hasattr(config, "depths") or config.model_type == "vit_mae"
        if is_other or not isinstance(patch, int):
            raise InputError(f"{self.name} is not a plain vision transformer, as ViT and DINO are.")
        self.notes: list[str] = []
        self._processing: dict[str, Any] = _IMAGENET | self._preprocessor()
        own = self._processing.get("crop_size") or self._processing.get("size") or config.image_size
        self.size: int = size or (min(filter(None, own.values())) if isinstance(own, dict) else own)
        if self.size < patch or self.size % patch:
            raise InputError(f"--size must be a multiple of {patch}, the patch of {self.name}.")
        self.side: int = self.size // patch
        self.depth: int = config.num_hidden_layers

    def _preprocessor(self) -> dict[str, Any]:
        place, revision = loading.split_revision(self.name)
        read = transformers.ImageProcessingMixin.get_image_processor_dict
        try:
            found = read(place, revision=revision)
        except OSError:
            self.notes.append(f"{self.name} has no preprocessor config, so ImageNet's is used.")
            return {}
        return {key: value for key, value in found[0].items() if value is not None}

    @cached_property
    def module(self) -> Any:
        with torch.random.fork_rng([]):
            model = loading.load_weights(
                transformers.AutoModel, self.name, dtype=self.dtype, attn_implementation="eager"
            )
        return getattr(model, "vision_model", model).to(self.device).eval()

    @torch.no_grad()
    def _run(self, paths: Sequence[Path], **wanted: bool) -> Any:
        pixels = torch.from_numpy(np.stack([read_image(path, self.size) for path in paths])) / 255
        if self._processing.get("do_normalize", True):
            mean, deviation = (torch.tensor(self._processing[key]) for key in _IMAGENET)
            pixels = (pixels - mean) / deviation
        can_resize = "interpolate_pos_encoding" in inspect.signature(self.module.forward).parameters
        if can_resize and self.size != self._config.image_size:
            wanted["interpolate_pos_encoding"] = True
        try:
            out = self.module(pixels.permute(0, 3, 1, 2).to(self.device, self.dtype), **wanted)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{self.name} fails on {self.size} px: {first_line(error)}") from error
        if out.last_hidden_state.shape[1] <= self.side**2:
            raise InputError(f"{self.name} has no class token, so it has no map to draw.")
        models.check_finite(out.last_hidden_state, self.name, "at its last layer")
        return out

    def maps(self, path: Path, layer: int) -> Tensor:
        """[heads, side, side]: from the class token to the patches, which follow any registers."""
        weights: Tensor = self._run([path], output_attentions=True).attentions[layer - 1]
        return weights[0, :, 0, -(self.side**2) :].reshape(-1, self.side, self.side).float().cpu()

    def class_tokens(self, images: Images, digest: str) -> CacheEntry:
        """A row for each image, at layers 1 to `depth`, after the model's final norm."""
        step, dtype = max(1, _BATCH_TOKENS // self.side**2), models.dtype_name(self.dtype)
        content = {
            "model": models.digest_with_config(self._config, models.weights_digest(self.module)),
            "images": digest,
            "rows": len(images.paths),
            "width": self._config.hidden_size,
            "colours": [self._processing.get(key) for key in (*_IMAGENET, "do_normalize")],
        }
        shared = {"size": str(self.size), "dtype": dtype}
        origin = {"model": self.name, "data": str(images.root.resolve())}
        entry = CacheEntry(self._options.cache_folder, content | shared, origin | shared)
        norms = (getattr(self.module, own, None) for own in ("layernorm", "post_layernorm", "norm"))
        norm = next(filter(None, norms), torch.nn.Identity())
        batches = [images.paths[at : at + step] for at in range(0, len(images.paths), step)]

        @torch.no_grad()
        def extract(number: int, lacking: Sequence[int]) -> None:
            states = self._run(batches[number], output_hidden_states=True).hidden_states
            for layer in lacking:
                entry.write(layer, [number * step], [norm(states[layer][:, 0]).cpu().contiguous()])

        layers = range(1, self.depth + 1)
        reserve([entry], layers, self.name)
        entry.fill(layers, [len(batch) for batch in batches], extract, "Extracting")
        return entry


def mass_mask(maps: Tensor, share: float) -> Tensor:
    """DINO's mask (Caron et al. 2021): the fewest patches that hold `share` of a map's mass."""
    weights, order = maps.flatten(-2).sort(descending=True, stable=True)
    before = weights.cumsum(-1) - weights
    kept = before < share * weights.sum(-1, keepdim=True)
    return torch.zeros_like(kept).scatter(-1, order, kept).view(maps.shape)


def _usable_shots(run: ResultBuilder, images: Images, shots: Sequence[int]) -> list[int]:
    counts = Counter(images.labels or ())
    if len(counts) < 2:
        run.notes.append("Only maps are drawn. For accuracy, put each class in its own folder.")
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
        run.notes.append(f"{problem} Left out: {', '.join(map(str, too_many))} shots.")
    return usable


@dataclass(frozen=True)
class _Split:
    """Of the images, by their places in the folder."""

    labels: Tensor
    pixels: Tensor
    pools: list[Ints]  # by class, to draw the labelled images from
    dev: Tensor
    test: Tensor
    overlap: dict[str, int]  # of dev and test: their copies of an image in an earlier part
    random: np.random.Generator


def _split(run: ResultBuilder, images: Images, most_shots: int, *, keep_overlap: bool) -> _Split:
    labels = torch.from_numpy(np.unique(np.array(images.labels), return_inverse=True)[1])
    random = np.random.default_rng(run.seed)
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
            run.notes.append(
                f"{overlap[name]:,} of {len(part):,} {name} images are copies of one in an earlier "
                f"split (the first: {first}). {overlap_remedy(keep=keep_overlap)}"
            )
        parts.append(torch.from_numpy(part if keep_overlap else part[~is_copy]))
    dev, test = parts
    run.notes.append(f"{len(dev):,} images choose the layer, and {len(test):,} others are scored.")
    pixels = (torch.from_numpy(thumbnails).flatten(1).short() - 128).to(torch.int8)
    return _Split(labels, pixels, pools, dev, test, overlap, random)


def _score(run: ResultBuilder, split: _Split, layers: dict[int, Tensor], shots: list[int]) -> None:
    labels, dev, test = split.labels, split.dev, split.test
    gold, each = labels[test].numpy(), np.arange(len(test))
    for count in shots:
        name = f"{count}-shot"
        draws = ([split.random.permutation(p)[:count] for p in split.pools] for _ in range(DRAWS))
        supports = [torch.from_numpy(np.concatenate(draw)) for draw in draws]
        on_dev = {
            layer: float((_predict(rows, labels, supports, dev) == labels[dev].numpy()).mean())
            for layer, rows in layers.items()
        }
        best = max(layers, key=on_dev.__getitem__)
        for layer, rows in layers.items():
            predicted = _predict(rows, labels, supports, test)
            spread = float((predicted == gold).mean(1).std(ddof=1))
            fields = {"layer": layer, "spread": spread, "dev": on_dev[layer]}
            counts = accuracy(predicted, gold, each)
            run.add(name, "accuracy", MODEL, counts, selected=layer == best, **fields)
        commonest = np.full((1, len(test)), int(labels[dev].bincount().argmax()))
        by_pixels = _predict(split.pixels, labels, supports, test)
        for condition, predicted in (("majority", commonest), ("pixels", by_pixels)):
            run.add(name, "accuracy", condition, accuracy(predicted, gold, each))


def _predict(rows: Tensor, labels: Tensor, supports: list[Tensor], queries: Tensor) -> Ints:
    return torch.stack([soft_neighbours(rows, labels, own, queries) for own in supports]).numpy()


def soft_neighbours(rows: Rows, labels: Tensor, support: Tensor, queries: Tensor) -> Tensor:
    """PAWS's classifier (Assran et al. 2021): the support votes, by a softmax over cosines."""
    anchors = functional.normalize(take(rows, support).float(), dim=1)
    votes = functional.one_hot(labels[support]).float()
    blocks = (functional.normalize(take(rows, part).float(), dim=1) for part in queries.split(2048))
    return torch.cat(
        [((own @ anchors.T / TEMPERATURE).softmax(1) @ votes).argmax(1) for own in blocks]
    )
