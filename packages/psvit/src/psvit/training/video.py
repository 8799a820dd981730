"""`train`: from the user's clips to a run."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from psvit import storage
from psvit._common.devices import resolve_device
from psvit._common.errors import note, unknown
from psvit._common.output import check_apart
from psvit.data import examples, splitting
from psvit.data.clips import Clip, Data
from psvit.data.framing import Framing, as_floats, usual_size
from psvit.data.sources import Source, open_source, source_name
from psvit.model.config import PSViTConfig
from psvit.model.network import PSViT
from psvit.reports.pictures import film_strips
from psvit.rollouts import Trials
from psvit.scoring.summary import Summary
from psvit.training.batches import Examples
from psvit.training.recipe import Recipe
from psvit.training.trainer import Run, Validation, fit

_VALIDATION_STEPS, _VALIDATION_TOKENS = 50, 1536
_SAMPLE_EXAMPLES = 32
_EPOCH_FRAMES = 100  # an epoch takes a window from each clip, or from each such part of a long one
_NARROW, _LONGEST_SIDES = 128, (64, 128)


def train(
    data: Source,
    out: str | Path,
    *,
    preset: str = "tiny",
    validation: Source | None = None,
    init: str | Path | None = None,
    size: int | tuple[int, int] | None = None,
    fps: float | None = None,
    axes: str | None = None,
    grey: bool = False,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Train on a path, an array, or a `Dataset` of clips. The same call resumes a stopped run.

    `settings` are any fields of `PSViTConfig` and `Recipe`, such as `minutes=20` or `context=8`.
    """
    check_apart(Path(out).expanduser(), (data, validation, init))
    shape, training = _divided(settings | ({} if size is None else {"image_size": size}))
    recipe = Recipe.preset(preset, **training)
    parent = None if init is None else storage.model_folder(init)
    trained = None if parent is None else storage.load(parent)
    found = open_source(data, fps=fps, axes=axes)
    fps = next((clip.fps for clip in found.clips() if clip.fps), fps)
    if validation is not None:
        given = found.splits.get("train") or found.clips()
        held_out = open_source(validation, fps=fps, axes=axes)
        found.splits = {"train": given, "val": held_out.splits.get("val") or held_out.clips()}
    base = trained.config if trained else PSViTConfig.preset(preset)
    config = _config_for(found, base, shape | ({"channels": 1} if grey else {}), bool(trained))
    framing, digests = Framing.of(config), splitting.Digests()
    framing.check(found.clips(), may_drop_colour=grey or "channels" in shape)
    splits = splitting.for_training(found, config.context + 1, digests)
    if validation is not None:
        seen = set(map(digests.of_clip, splits["train"]))
        if count := sum(digests.of_clip(clip) in seen for clip in splits["val"]):
            note(
                f"{count:,} validation clips are in the training data too, so scores will flatter."
            )
    earlier = None if parent is None else storage.read_run(parent).get("split", {})
    source, long_source, is_slow = _examples(found, splits["train"], config, recipe)
    trials = _trials(splits["val"], config)
    sample = torch.cat(
        [as_floats(framing.read(clip, 0, config.context + 1)) for clip in _spread(splits["train"])]
    )
    if found.is_sequential or recipe.workers is None:
        helps = not found.is_sequential and (is_slow or resolve_device(device).type != "cpu")
        recipe = dataclasses.replace(recipe, workers=min(4, (os.cpu_count() or 1) // 2) * helps)
    inputs = {"data": digests.of_data(found), "fps": fps, "axes": axes, "init": _hash(trained)}
    if rest := splitting.unsampled_digest(found):
        inputs["content of the large files"] = rest
    return fit(
        _new_model(config, recipe.seed, sample, trained, init),
        source,
        out,
        recipe=recipe,
        long_examples=long_source,
        validate=functools.partial(_validated, trials),
        inputs=inputs,
        facts={"data": source_name(data), "split": splitting.record(splits, digests, earlier)},
        epoch=None
        if found.endless
        else sum(math.ceil(c.length / _EPOCH_FRAMES) for c in splits["train"]),
        device=device,
        overwrite=overwrite,
    )


def _divided(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    names = [[field.name for field in dataclasses.fields(kind)] for kind in (PSViTConfig, Recipe)]
    for name in settings:
        if name not in names[0] + names[1]:
            raise unknown("setting", name, names[0] + names[1])
    return [{k: v for k, v in settings.items() if k in group} for group in names]


def _config_for(
    data: Data, base: PSViTConfig, given: Mapping[str, Any], is_trained: bool
) -> PSViTConfig:
    """Frame size, channels and the kind of output come from the data, unless they are given."""
    clips = data.clips()
    is_fields = clips[0].is_fields
    channels = clips[0].shape[0] if is_fields else max(clip.shape[0] for clip in clips)
    found: dict[str, Any] = {"channels": channels, "output": "linear" if is_fields else "sigmoid"}
    if is_trained:
        found = {"channels": max(channels, base.channels)} if not is_fields else {}
    cut = {name: given.get(name, getattr(base, name)) for name in ("patch_size", "merges")}
    # Other values are refused by the config, in its own words.
    is_valid = all(isinstance(value, int) and 0 <= value <= 4096 for value in cut.values())
    step = max(1, cut["patch_size"] << cut["merges"]) if is_valid else 1
    longest = max(_LONGEST_SIDES[base.width > _NARROW], *(base.size if is_trained else (0,)))
    found["image_size"] = usual_size(clips, step=step, longest=longest, square=data.is_square)
    return dataclasses.replace(base, **{**found, **given})


def _examples(
    data: Data, clips: Sequence[Clip], config: PSViTConfig, recipe: Recipe
) -> tuple[Examples, Examples, bool]:
    """Those of usual steps and of self-fed ones, and whether they are slow to read."""
    framing, is_rotary = Framing.of(config), config.time_positions == "rotary"
    extras = recipe.extra_frames, recipe.rollout_frames
    usual, long = (config.context + 1 + extra * is_rotary for extra in extras)
    if data.endless:
        make, most = data.endless, min(clip.length for clip in clips)
        usual, long = min(usual, most), min(long, most)
        return (
            functools.partial(examples.endless, make, framing, usual, recipe.seed),
            functools.partial(examples.endless, make, framing, long, recipe.seed),
            False,
        )
    windows = examples.Windows(clips, framing, usual, recipe.seed)
    return windows, windows.of_length(long), windows.is_slow


def _spread(clips: Sequence[Clip]) -> Iterable[Clip]:
    return clips[:: max(1, len(clips) // _SAMPLE_EXAMPLES)]


def _trials(clips: Sequence[Clip], config: PSViTConfig) -> Trials:
    rows, columns = config.grid()
    trials = Trials.cut(clips, config.context, _VALIDATION_STEPS, quiet=True)
    return trials.at_most(max(16, _VALIDATION_TOKENS // (rows * columns)))


def _validated(trials: Trials, model: PSViT) -> Validation:
    """The mean divergence where there are true positions, or else the rollout's error."""
    summary = Summary(trials.context, is_fields=model.config.output == "linear", full=False)
    picture = None
    for truth, predicted, tracks in trials.rolled_out(model):
        summary.add(truth, predicted, tracks)
        if picture is None:
            strips = film_strips(truth[:4], predicted[:4], model.config.output == "linear")
            picture = torch.from_numpy(strips).permute(2, 0, 1) / 255
    metrics = summary.metrics()
    figures = {"l1": float(np.mean(metrics["l1"]))}
    if "lost" in metrics:
        figures |= {
            "median_divergence": metrics["divergence"]["model"][-1],
            "lost": metrics["lost"],
        }
    return Validation(float(np.mean(list(summary.errors().values()))), figures, picture)


def _new_model(
    config: PSViTConfig, seed: int, sample: torch.Tensor, trained: PSViT | None, init: object
) -> PSViT:
    if trained is not None:
        model = storage.adapted(trained, config, init)
        if config.output == "linear":  # other fields come in other units
            model.scale_to(sample)
        return model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = PSViT(config)
    model.adapt_to(sample)
    return model


def _hash(model: PSViT | None) -> str | None:
    if model is None:
        return None
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()
