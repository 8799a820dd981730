"""`train`: from the user's clips to a run."""

import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from psvit import checkpoint, choosing
from psvit._common.devices import resolve_device, seeded
from psvit._common.errors import InputError, check_choice, note
from psvit._common.output import check_apart
from psvit._common.stored import weights_hash
from psvit.config import PSViTConfig, Recipe, check_names
from psvit.data import splitting
from psvit.data.alignment import aligned
from psvit.data.clips import Clip, Data, Transform, usual_size
from psvit.data.loader import training_examples
from psvit.data.settings import check_fields, framed, model_settings, tuned_settings
from psvit.data.sources import Source, open_source, source_name
from psvit.data.values import check_precision
from psvit.evaluation import Rollouts
from psvit.media import film_strips
from psvit.metrics import psnr, ssim
from psvit.model import PSViT
from psvit.parts.stencil import Stencil, damped
from psvit.paths import path_examples
from psvit.presets import PRESETS
from psvit.scores import Scores, mean_of
from psvit.trainer import Run, Validation, fit

_VALIDATION_STEPS, _VALIDATION_TOKENS = 50, 1536
_DAMPINGS = ((1.0, 0.0), *itertools.product((0.95, 0.85, 0.7, 0.5), (0.0, 0.25, 0.5)))
_SCORED_STRIDE = 3
_EPOCH_FRAMES = 100  # an epoch takes a window from each clip, or from each such part of a long one


def train(
    data: Source,
    out: str | Path,
    *,
    preset: str = "auto",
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
    """Train a model on clips, and return the run. The same call resumes a stopped one.

    Args:
        data: A file or folder, or an array, `Dataset` or iterable of clips (T, C, H, W).
        out: The run's folder.
        preset: `auto` chooses `fields`, `sprites`, `video`, `object` or `tiny` by the data. There
            are also `hourglass`, `small`, `medium` and `thesis`.
        validation: Held-out clips. By default they are split from `data`.
        init: A run, an export or a hub name to fine-tune. Its shape replaces the preset's.
        size: A side, or (height, width). By default the data's, scaled down if it is large.
        fps: Resample videos to this rate. By default their commonest.
        axes: The axes of an array, such as `NTHWC`. By default they are guessed.
        grey: Turn colour clips grey.
        device: Where to train. `auto` takes a GPU if there is one.
        overwrite: Move a run that is in `out` aside, and start again.
        **settings: Any fields of `PSViTConfig` and `Recipe`, such as `minutes=20` or `context=8`.

    Raises:
        InputError: If the data or a setting is bad, `out` holds another run, or the loss is NaN.
    """
    check_apart(Path(out).expanduser(), (data, validation, init))
    check_names(settings, "setting", PSViTConfig, Recipe)
    shape = {name: settings.pop(name) for name in settings.keys() & PSViTConfig.__annotations__}
    if size is not None:
        shape["image_size"] = size
    if grey:
        shape["channels"] = 1
    check_choice("preset", preset, ("auto", *PRESETS))
    begun = {} if overwrite else checkpoint.RunFolder(out, overwrite=False).settings()
    if preset == "auto" and begun:  # a run goes on as it began, whatever would be chosen now
        preset = begun.get("preset", "tiny")
    elif preset == "auto" and shape.get("sprites") and init is None:
        preset = "sprites"
    base = "tiny" if preset == "auto" else preset
    Recipe.preset(base, **settings)  # refuses a bad value before the data is read
    parent = None if init is None else checkpoint.model_folder(init)
    trained = None if parent is None else checkpoint.load(parent)

    if trained and preset != "auto" and (preset == "sprites") != bool(trained.config.sprites):
        raise InputError(f"The recipe of {preset} does not suit {init}. Leave --preset out.")

    found = open_source(data, fps=fps, axes=axes)
    fps = next((clip.fps for clip in found.clips() if clip.fps), fps)
    if validation is not None:
        held_out = open_source(validation, fps=fps, axes=axes)
        found.splits = {"train": found.clips("train"), "val": held_out.clips("val")}
    config = _config_for(found, base, trained, shape)
    if begun:  # of the settings that an earlier psvit did not have
        later = asdict(PSViTConfig()).keys() - begun["model"].keys() - shape.keys()
        config = replace(config, **{name: getattr(PSViTConfig, name) for name in later})
    Transform.of(config).check(found.clips(), may_drop_colour="channels" in shape)
    found = aligned(found, config.extent)
    check_fields(found.clips(), config)
    check_precision(found.clips(), config)
    hashes = splitting.Hashes()
    splits = splitting.for_training(found, config.context + 1, hashes)
    clips = splits["train"]
    if preset == "auto" and trained:
        preset = choosing.preset_of(config)
    elif preset == "auto":
        preset, config = choosing.suited(found, clips, config, shape, settings)
    elif config.sprites and "sprites" not in shape and not trained:
        count = begun.get("model", {}).get("sprites") or choosing.counted_sprites(clips, config)
        config = replace(config, sprites=count)
    if preset == "fields" and config.output == "linear" and not (trained or "stem_frames" in shape):
        count = begun["model"]["stem_frames"] if begun else choosing.frames_needed(clips, config)
        config = replace(config, stem_frames=count)
    recipe = choosing.recipe_for(preset, clips, settings)
    if "batch_size" not in settings:  # the preset's may be too small to divide
        parts = int(os.environ.get("WORLD_SIZE", "1")) * recipe.accumulation
        divisible = math.ceil(recipe.batch_size / parts) * parts
        recipe = replace(recipe, batch_size=begun.get("recipe", {}).get("batch_size", divisible))
    if validation is not None:
        seen = set(map(hashes.of_clip, clips))
        if count := sum(hashes.of_clip(clip) in seen for clip in splits["val"]):
            note(f"{count:,} validation clips are also training clips, so scores will be too good.")

    earlier = None if parent is None else checkpoint.read_run(parent).get("split", {})
    rollouts = Rollouts.cut(splits["val"], config.context, _VALIDATION_STEPS, quiet=True)
    patches = math.prod(config.size) // config.patch_size**2
    rollouts = rollouts.at_most(max(16, _VALIDATION_TOKENS // patches))
    model = _initial_model(config, recipe.seed, clips, trained, init)
    if config.sprites and not found.is_sequential:
        examples, long_examples = path_examples(model, clips, recipe)
        recipe, is_slow = replace(recipe, workers=0), False
    else:
        examples, long_examples, is_slow = training_examples(found, clips, config, recipe)
    if found.is_sequential or recipe.workers is None:
        helps = not found.is_sequential and (is_slow or resolve_device(device).type != "cpu")
        recipe = replace(recipe, workers=min(4, (os.cpu_count() or 1) // 2) * helps)

    inputs = {"data": hashes.of_data(found), "fps": fps, "axes": axes}
    inputs["init"] = weights_hash(trained) if trained else None
    if rest := splitting.hash_of_large_files(found):
        inputs["content of the large files"] = rest
    facts: dict[str, Any] = {"preset": preset, "data": source_name(data)}
    return fit(
        model,
        examples,
        out,
        recipe=recipe,
        long_examples=long_examples,
        validate=functools.partial(_validate, rollouts, may_damp=recipe.damping),
        inputs=inputs,
        facts=facts | {"split": splitting.record(splits, hashes, earlier, config.fields)},
        epoch=None if found.endless else sum(math.ceil(c.length / _EPOCH_FRAMES) for c in clips),
        device=device,
        overwrite=overwrite,
    )


def _config_for(
    data: Data, preset: str, trained: PSViT | None, given: Mapping[str, Any]
) -> PSViTConfig:
    """Frame size, channels and the kind of output come from the data, unless they are given."""
    clips, base = data.clips(), trained.config if trained else PSViTConfig.preset(preset)
    found, longest = model_settings(clips, given), 64 if base.width <= 128 else 128
    if trained:
        found = tuned_settings(base, clips)
        longest = max(longest, *base.size)
    patch, merges = (given.get(name, getattr(base, name)) for name in ("patch_size", "merges"))
    # Other values are refused by the config, in its own words.
    is_valid = all(isinstance(value, int) and 0 <= value <= 4096 for value in (patch, merges))
    step = max(1, patch << merges) if is_valid else 1
    found["image_size"] = usual_size(clips, step=step, longest=longest, square=data.is_square)
    return framed(replace(base, **{**found, **given}), data, given, is_new=not trained)


def _initial_model(
    config: PSViTConfig, seed: int, clips: Sequence[Clip], trained: PSViT | None, init: object
) -> PSViT:
    if config.sprites:
        sampled = choosing.sprite_windows(clips, config)
    else:
        sampled = choosing.sample_windows(clips, config.context + 1)
    sample = Transform.of(config).stack(sampled, 0, sampled[0].length)
    conditions = Transform.of(config).conditions(sampled, 0, config.context)
    if trained is not None:
        model = checkpoint.adapted(trained, config, init)
        if isinstance(model.stencil, Stencil):
            model.stencil.damping.fill_(1)
        if config.output == "linear":  # other fields come in other units
            model.scale_to(sample, **conditions)
        if model.sprites:  # and other clips have another background
            choosing.check_sprites(sample, config, init)
            model.sprites.fit(sample)
        return model
    with seeded(seed):
        model = PSViT(config)
    model.adapt_to(sample, **conditions)
    return model


def _best_damping(rollouts: Rollouts, model: PSViT) -> tuple[float, float]:
    """And fading, by the PSNR and the SSIM of the model's undamped rollouts, both in decibels."""
    totals = {choice: torch.zeros(3) for choice in _DAMPINGS}
    for truth, predicted, _ in rollouts.run(model):
        context, future = truth[:, : rollouts.context], truth[:, rollouts.context :: _SCORED_STRIDE]
        for choice, total in totals.items():
            frames = damped(context, predicted, *choice)[:, ::_SCORED_STRIDE]
            total[:2] += torch.stack([psnr(frames, future).sum(), (1 - ssim(frames, future)).sum()])
            total[2] += future.shape[:2].numel()

    def decibels(choice: tuple[float, float]) -> float:
        peak, unlike, count = totals[choice].tolist()
        return float(peak / count - 10 * math.log10(max(unlike / count, 1e-10)))

    return max(totals, key=decibels)


def _validate(rollouts: Rollouts, model: PSViT, *, may_damp: bool) -> Validation:
    """The mean divergence where there are true positions, or else the rollout's error."""
    is_fields, picture = model.config.output == "linear", None
    figures, config = {}, model.config
    if may_damp and isinstance(model.stencil, Stencil) and not config.actions:
        figures["damping"], figures["fading"] = _best_damping(rollouts, model)
        model.stencil.fading.fill_(figures["fading"])
        model.stencil.damping.fill_(figures["damping"])  # and so is saved with these weights
    scores = Scores(rollouts.context, is_fields=is_fields, full=False)
    for truth, predicted, tracks in rollouts.run(model):
        scores.add(truth, predicted, tracks)
        if picture is None:
            strips = film_strips(truth[:4], predicted[:4], is_fields)
            picture = torch.from_numpy(strips).permute(2, 0, 1) / 255
    metrics = scores.metrics()
    figures["l1"] = mean_of(metrics["l1"]) or 0.0
    if "lost" in metrics:
        figures["median_divergence"] = metrics["divergence"]["model"][-1]
        figures["lost"] = metrics["lost"]
    return Validation(float(np.mean(list(scores.errors().values()))), figures, picture)
