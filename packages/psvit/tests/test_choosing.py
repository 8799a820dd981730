"""The preset that `train` chooses, and the stencil that two of them have."""

import json

import numpy as np
import psvit_kit as kit
import pytest
import torch

import psvit
from psvit import InputError, PSViT, PSViTConfig, checkpoint, choosing
from psvit.data.sources import open_source


def discs(count, length=50, size=32, is_dark=False):
    """(T, 1, H, W) bytes: each disc circles in a corner of its own."""
    paths = (kit.circling(n, 0.2, length) + 16 * np.array(divmod(n, 2)) for n in range(count))
    frames = sum(kit.spot(path, size) for path in paths)
    return (255 * (1 - frames if is_dark else frames)).astype(np.uint8)


def footage(length=50):
    """A patch of texture slides over a still one."""
    still, moving = np.random.default_rng(0).integers(60, 200, (2, 1, 32, 32), np.uint8)
    frames = np.stack([still] * length)
    frames[:, :, :8] = [np.roll(moving[:, :8], time, axis=2) for time in range(length)]
    return frames


def pulsing(clip):
    return (clip * (0.6 + 0.4 * np.cos(np.arange(len(clip)) / 3))[:, None, None, None]).astype(
        np.uint8
    )


def wrapping():
    return np.stack([np.roll(discs(1, 1)[0], time, axis=2) for time in range(30)])


def walled(row):
    clip = discs(1, 14)
    clip[:, :, row, 4:28] = 255
    return clip


def panning(speed):
    return np.stack([np.roll(footage(1)[0], speed * time, axis=2) for time in range(20)])


@pytest.mark.parametrize(
    ("clips", "given", "expected", "sprites"),
    [
        ([discs(1, 20)], {}, "sprites", 1),
        ([discs(2, 14, is_dark=True)], {"context": 8}, "sprites", 2),
        ([walled(20)] * 8, {}, "sprites", 1),
        ([walled(row) for row in range(20, 28)], {}, "tiny", 0),
        ([discs(1, 14) + discs(1, 14)[::-1, :, ::-1] // 6], {}, "tiny", 0),
        ([wrapping()], {}, "tiny", 0),
        ([discs(1)], {"loss": "mse"}, "object", 0),
        ([discs(2)], {"window": 20}, "tiny", 0),
        ([pulsing(discs(1))], {}, "object", 0),
        ([pulsing(discs(1, length=20))], {}, "tiny", 0),
        ([discs(1, size=48)], {"loss": "mse"}, "tiny", 0),
        ([discs(1)], {"width": 16}, "tiny", 0),
        ([footage(14)], {}, "video", 0),
        ([footage()], {"width": 16}, "video", 0),
        ([footage()], {"pixel_skip": True}, "tiny", 0),
        ([discs(1) + np.float32(280)], {}, "fields", 0),
        ([panning(2)], {}, "video", 0),
        ([panning(4)], {}, "tiny", 0),
        ([panning(4)], {"stencil_radius": 4}, "video", 0),
    ],
)
def test_the_data_chooses_the_preset(monkeypatch, clips, given, expected, sprites):
    monkeypatch.setattr(choosing, "_SAMPLE_CLIPS", 8)
    data, training = open_source(clips), {"loss": given.pop("loss")} if "loss" in given else {}
    output = "linear" if data.clips()[0].is_fields else "sigmoid"
    shape = {"image_size": clips[0].shape[2:], "channels": 1, "output": output} | given
    config = PSViTConfig.preset("tiny", **shape)
    preset, chosen = choosing.suited(data, data.clips(), config, given, training)
    assert (preset, chosen) == (expected, PSViTConfig.preset(expected, **shape, sprites=sprites))
    assert choosing.preset_of(chosen) == ("object" if "window" in given else expected)


def test_one_long_clip_is_sampled_all_along():
    windows = choosing.sample_windows(open_source([discs(1, 400, 8)]).clips(), 10)
    counts = np.histogram([window.start for window in windows], 4, (0, 390))[0]
    assert counts.sum() == len(windows)
    assert counts.min() >= 6


def test_a_run_goes_on_with_the_preset_that_it_began_with(tmp_path):
    data, options = [footage(20)[..., :16, :16]], kit.QUICK | {"steps": 1}
    psvit.train(data, tmp_path, preset="tiny", **options)
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["preset"], stored["model"]["stencil_filters"]  # as version 0.2 wrote it
    (tmp_path / "run.json").write_text(json.dumps(stored))
    psvit.train(data, tmp_path, **options)
    assert not psvit.load(tmp_path).stencil
    with pytest.raises(InputError, match="stencil_filters was 0, now 4"):
        psvit.train(data, tmp_path, **options, stencil_filters=4)
    psvit.train(data, tmp_path, **options, overwrite=True)
    assert psvit.read_run(tmp_path)["preset"] == "video"
    assert psvit.load(tmp_path).stencil


def test_the_video_preset_starts_as_a_copy_and_never_changes_what_is_still():
    torch.manual_seed(0)
    model = PSViT(PSViTConfig.preset("video", image_size=32, channels=1))
    clip = torch.from_numpy(footage(4))[None] / 255
    moved = (model.rollout(clip, 1)[0, 0] - clip[0, -1]).abs()
    assert moved[:, :8].mean() > 1e-3
    assert moved[:, 8 + model.config.stencil_radius :].max() < 1e-6
    model.adapt_to(clip)
    torch.testing.assert_close(model.rollout(clip, 3), clip[:, -1:].expand(-1, 3, -1, -1, -1))


def test_a_grey_stencil_carried_to_colour_draws_the_same_frames(tmp_path):
    model = kit.plain_model(stencil_filters=4, stem_frames=3)
    model.scale_to(clips := kit.frames(model, 4))
    coloured = checkpoint.adapted(
        model, kit.plain_model(stencil_filters=4, stem_frames=3, channels=3).config, tmp_path
    )
    expected = model(clips).expand(-1, -1, 3, -1, -1)
    torch.testing.assert_close(coloured(clips.expand_as(expected)), expected, atol=1e-4, rtol=0)


def test_a_wall_that_holds_a_field_fixed_mirrors_it_with_the_opposite_sign():
    y, x = ((torch.arange(side) + 0.5) / side * 2 * torch.pi for side in (16, 24))
    shapes = torch.stack([y.sin()[:, None] * x.cos(), y.cos()[:, None] * x.sin()])
    model = kit.model(output="linear", stencil_filters=2)
    model.scale_to(280 + torch.arange(5.0).cos()[:, None, None, None] * shapes)
    assert model.stencil.mirror[..., 0, 0].tolist() == [[-1, 1], [1, -1]]


def test_a_damped_rollout_keeps_a_shrinking_share_of_each_change():
    model = kit.plain_model(stencil_filters=4, stem_frames=2)
    context = 0.5 + kit.frames(model, 3) / 100
    free = model.rollout(context, 4).diff(dim=1, prepend=context[:, -1:])
    model.stencil.damping.fill_(0.5)
    kept = model.rollout(context, 4).diff(dim=1, prepend=context[:, -1:])
    shares = torch.tensor([1, 0.5, 0.25, 0.125])[:, None, None, None]
    torch.testing.assert_close(kept, free * shares, atol=1e-6, rtol=0)
    assert free[:, -1].abs().max() > 1e-4


@pytest.mark.parametrize(
    ("stops", "damping", "is_damped"),
    [(True, True, True), (False, True, False), (True, False, False)],
)
def test_validation_damps_rollouts_only_where_the_motion_stops(tmp_path, stops, damping, is_damped):
    texture = np.random.default_rng(0).integers(20, 120, (1, 1, 8, 8))
    times = np.arange(12)[:, None, None, None]
    brightening, held_out = (
        [(texture + 8 * times.clip(max=last)).astype(np.uint8)] for last in (12, 2 if stops else 12)
    )
    options = kit.QUICK | {"steps": 20, "self_feeding": 0.0, "learning_rate": 0.003}
    psvit.train(brightening, tmp_path, validation=held_out, damping=damping, **options)
    assert (psvit.load(tmp_path).stencil.damping < 1) == is_damped
