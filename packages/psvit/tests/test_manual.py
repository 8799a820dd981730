"""The sizes and counts that the manual states are those of the code."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from psvit import (
    PSViT,
    PSViTConfig,
    Recipe,
    choosing,
    evaluation,
    metrics,
    paths,
    prediction,
    scores,
    trainer,
    training,
)
from psvit.analysis import attention, probes, probing, steering
from psvit.config import at_level
from psvit.data import items, loader, overlap, sources, splitting, values

MANUAL = Path(__file__).parents[3] / "docs/psvit"
PRESETS = ("tiny", "hourglass", "small", "medium", "thesis")
CHOSEN = ("video", "fields", "sprites", "object")
pytestmark = pytest.mark.skipif(not MANUAL.exists(), reason="needs the repository's manual")


def text_of(page):
    return " ".join((MANUAL / f"{page}.md").read_text(encoding="utf-8").split())


def row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def blank_clips(count, length, size=(8, 8)):
    return sources.open_source([np.full((length, 1, *size), n, np.uint8) for n in range(count)])


@pytest.mark.parametrize("preset", PRESETS + CHOSEN)
def test_the_frame_size_that_each_preset_chooses(preset):
    config = training._config_for(blank_clips(1, 1, (720, 1280)), preset, None, {})
    step = config.patch_size << config.merges
    expected = row(max(config.size), step, "{}\u00d7{}".format(*config.size))
    assert re.search(rf"`{preset}`[^|]*{re.escape(expected)}", text_of("data"))


@pytest.mark.parametrize("preset", PRESETS[:4] + CHOSEN)
def test_the_shape_and_parameters_of_each_preset(preset):
    side, channels, colour = (32, 1, "grey") if preset in PRESETS[:2] + CHOSEN else (128, 3, "RGB")
    config = PSViTConfig.preset(preset, image_size=side, channels=channels)
    with torch.device("meta"):
        millions = sum(weight.numel() for weight in PSViT(config).parameters()) / 1e6
    shape = config.width, f"{config.heads} \u00d7 {config.head_dim}", f"{config.ffn_dim:,}"
    counts = config.merges, config.global_layers, config.registers
    size = f"{millions:.{2 if millions < 1 else 0}f}M", f"{side}\u00d7{side}, {colour}"
    assert row(f"`{preset}`", *shape, *counts, *size) in text_of("model")


def test_the_recipes():
    tiny, hourglass, small, medium, thesis = map(Recipe.preset, PRESETS)
    text = text_of("training")
    numbers = ("loss_power", "noise_share", "self_feeding", "self_feeding_from", "batch_size")
    for name in (*numbers, "extra_frames", "rollout_frames"):
        assert row(f"`{name}`", *(f"{getattr(x, name):g}" for x in (tiny, thesis))) in text
    for name in ("optimiser", "schedule", "noise"):
        assert row(f"`{name}`", *(f"`{getattr(x, name)}`" for x in (tiny, thesis))) in text
    assert (small, hourglass.batch_size) == (medium, hourglass.rollout_frames)
    for words in (
        f"`tiny` trains for {tiny.steps:,} steps, `hourglass` for {hourglass.steps:,}",
        f"`medium` for {small.steps:,}, and `thesis` for {thesis.epochs} epochs",
        f"`hourglass` has {hourglass.extra_frames} for `batch_size`, `extra_frames` and",
        f"batches of {small.batch_size} at a rate of {small.learning_rate}",
    ):
        assert words in text


def test_the_splits():
    text = text_of("data")
    by_clip = splitting.for_training(blank_clips(100, 2), 2, splitting.Hashes()).values()
    assert f"splits the clips {'/'.join(str(len(clips)) for clips in by_clip)} by" in text
    by_time = splitting.for_training(blank_clips(1, 100), 2, splitting.Hashes())
    (val,), (test,) = by_time["val"], by_time["test"]
    assert f"last {100 - test.start}% is for testing, and the {val.length}% before that" in text


TINY, HOURGLASS = map(PSViTConfig.preset, PRESETS[:2])
WIDTHS = " to ".join(str(at_level(HOURGLASS, level).width) for level in range(3))


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("data", f"so {TINY.context + 1} by default"),
        ("data", f"up to {sources._FEW_PICTURES} pictures"),
        ("data", f"fit in {loader._MOST_CACHED_BYTES / 2**30:g} GiB"),
        ("data", f"validate, up to {splitting._MOST_VAL_CLIPS}."),
        ("data", f"fewer than {splitting._FEW_CLIPS} clips"),
        ("data", f"Above {overlap._MANY_MARKS:,} training frames"),
        ("data", f"may then need {overlap._LONGEST_STRIDE - 1} more frames"),
        ("data", f"| {overlap._PIXEL_FRAMES} frames in a row |"),
        ("data", f"by over {values._MOST_ROUNDING:.0%} of its change"),
        ("model", f"widen from {WIDTHS} as"),
        ("model", f"`patch_size` ({TINY.patch_size})"),
        ("model", f"`context` ({TINY.context})"),
        ("model", f"`tiny` has {TINY.stem_frames} and {TINY.stem_overlap},"),
        ("model", f"presets have {HOURGLASS.stem_frames} and {HOURGLASS.stem_overlap}."),
        ("model", f"Over {choosing._TEXTURED_SHARE:.0%} of the pixels"),
        ("model", f"moves in {choosing._MOSTLY:.0%} of"),
        ("model", f"Up to {choosing._MOST_SPRITES} rigid"),
        ("objects", f"up to {choosing._SPRITE_FRAMES} frames"),
        ("objects", f"under {choosing._MOST_UNEXPLAINED:.0%} of"),
        ("objects", f"at most {choosing._MOST_MISDRAWN:.0%} of"),
        ("objects", f"One example in {paths._SHORT_EVERY} "),
        ("training", f"`sprites` | {Recipe.preset('sprites').steps:,} |"),
        ("training", f"from {choosing._LEAST_STEPS} to {Recipe.preset('video').steps:,}"),
        ("training", f"every {trainer._SAVE_SECONDS} seconds"),
        ("training", f"only the first {items._STREAM_HELD_OUT} clips"),
        ("evaluation", f"under {metrics._LEAST_MASS:.0%} of its mass"),
        ("evaluation", f"pixels of a {metrics._DIVERGENCE_SIDE} px frame"),
        ("evaluation", f"median is over {scores.HORIZON_PIXELS} px"),
        ("evaluation", f"predicts {evaluation._OPENSTL_FRAMES} frames from"),
        ("evaluation", f"rollouts of {evaluation._FVD_FRAMES} steps or more"),
        ("evaluation", f"fewer than {evaluation._FEW_CLIPS} clips"),
        ("prediction", f"up to {prediction._MOST_STEPS:,} steps"),
        ("data", f"fit in {loader._MOST_CACHED_FIELD_BYTES / 2**20:g} MiB"),
        ("fields", f"has {scores._LEAST_OF_A_SEASON} frames or more"),
        ("fields", f"About {scores._CLIMATE_FRAMES:,} frames"),
        ("analysis", f"frames at {probing._PIXEL_CELLS}\u00d7{probing._PIXEL_CELLS}"),
        ("analysis", f"More than {probing._WIDEST:,} are"),
        ("analysis", f"hidden layers of {probes._HIDDEN}."),
        ("analysis", f"over {attention._SHUFFLES} pairings"),
        ("analysis", f"over {2 * steering._STRETCH} predicted frames"),
        ("analysis", f"on {steering._STRETCH}-frame stretches"),
    ],
)
def test_other_counts(page, words):
    assert words in text_of(page)
