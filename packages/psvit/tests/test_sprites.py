"""Finding sprites, against the places that they were drawn at; and a model that moves them."""

import dataclasses

import numpy as np
import psvit_kit as kit
import pytest
import torch

import psvit
from psvit import InputError, PSViT, PSViTConfig, Recipe, checkpoint, choosing, trainer
from psvit.optim import learning_rate
from psvit.parts.motion import Course
from psvit.parts.sprites import Sprites

SMALL = {"width": 16, "heads": 1, "head_dim": 8, "ffn_dim": 16, "global_layers": 1, "context": 4}
QUICK = SMALL | {"preset": "sprites", "batch_size": 4, "extra_frames": 2, "rollout_frames": 4}


def floats(clips):
    return torch.tensor(np.array(clips), dtype=torch.float32)


def orbits(count, frames=16):
    """The (x, y) of a disc that circles, at a rate of its own in each clip."""
    starts, rates = np.random.default_rng(0).uniform((0, -0.4), (7, 0.4), (count, 2)).T
    return np.array([kit.circling(*pair, frames) for pair in zip(starts, rates, strict=True)])


def as_bytes(places):
    return (255 * np.array([kit.spot(path) for path in places])).round().astype(np.uint8)


def fitted(clips, count):
    shape = {"image_size": tuple(clips.shape[3:]), "channels": clips.shape[2], "sprites": count}
    sprites = Sprites(PSViTConfig.preset("sprites", **shape))
    return sprites, sprites.fit(clips)


def xy(scene):
    return scene.paths[..., :2].flip(-1).numpy() + 0.5


def untrained(clips, **changes):
    torch.manual_seed(0)
    shape = SMALL | {"image_size": 16, "channels": 1, "sprites": 2} | changes
    model = PSViT(PSViTConfig.preset("sprites", **shape)).eval()
    model.scale_to(clips)
    return model


def test_places_are_found_within_a_pixel_on_a_texture_and_where_an_object_rests():
    places = orbits(12)
    places[0] = places[0, 0]
    texture = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(0)) / 5 + 0.7
    cover = floats([kit.spot(path) for path in places])
    clips = texture * (1 - cover) + torch.tensor([0.6, 0, 0.1])[:, None, None] * cover
    sprites, scene = fitted(clips, 2)
    assert np.abs(xy(scene)[:, :, 0] - places).max() < 0.15
    assert not scene.paths[:, :, 1].any()
    assert sprites.unexplained(clips, scene).max() < 0.03
    assert sprites.unexplained(clips.roll(2, dims=3), scene).min() > 0.3


def test_twins_that_collide_keep_their_identities():
    gap = 2 + 0.8 * np.abs(np.arange(13.0) - 6.3)  # they touch, and are one blob
    y = np.linspace(6, 18, 13)
    left, right = (np.stack([12 + way * gap, y], axis=1) for way in (-1, 1))
    _, scene = fitted(floats([(kit.spot(left, 24) + kit.spot(right, 24)).clip(max=1)]), 2)
    found = xy(scene)[0][:, np.argsort(xy(scene)[0, 0, :, 0])]
    assert np.abs(found - np.stack([left, right], axis=1)).max() < 0.2


def test_shapes_that_pass_through_each_other_are_followed_from_where_they_are_apart():
    ring, cross = torch.ones(7, 7), torch.zeros(7, 7)
    ring[1:-1, 1:-1], cross[3], cross[:, 3] = 0, 1, 1
    clip, xs = torch.zeros(1, 8, 1, 32, 32), [(11 + 2 * t, 13 - t) for t in range(8)]
    for time, (first, second) in enumerate(xs):
        clip[0, time, 0, 2 * time : 2 * time + 7, first : first + 7] = ring
        clip[0, time, 0, 2 * time + 1 : 2 * time + 8, second : second + 7] += cross
    _, scene = fitted(clip.clamp(max=1), 2)
    np.testing.assert_allclose(xy(scene)[0, :, :, 0] - 3.5, xs, atol=0.05)


@pytest.mark.parametrize("follows", [True, False])
def test_what_follows_an_object_is_drawn_and_what_does_not_leaves_no_record(follows):
    places = orbits(32)
    shadows = floats([kit.spot(16 - path) for path in (places if follows else places[::-1])])
    clips = floats([kit.spot(path) for path in places]).maximum(0.25 * shadows)
    sprites, scene = fitted(clips, 1)
    assert bool(sprites.patterns.any()) == follows
    assert (sprites.unexplained(clips, scene).mean() < 0.04) == follows


def test_a_rollout_does_not_depend_on_its_batch_and_starts_as_a_causal_forward_ends():
    clips = floats([kit.spot(path) for path in orbits(8, 6)])
    clips[1] += clips[1].flip(2, 3)
    model = untrained(clips, actions=1)
    actions = torch.randn(8, 8, 1)
    together = model.rollout(clips, 3, actions=actions)
    torch.testing.assert_close(
        model.rollout(clips[:1], 3, actions=actions[:1]), together[:1], atol=1e-4, rtol=0
    )
    last = model(clips, actions=actions[:, :6])[:, -1]
    torch.testing.assert_close(last, together[:, 0], atol=1e-4, rtol=0)
    mixed = torch.cat([clips[:, :2], clips.flip(0)[:, 2:]], dim=1)
    ours, other = (model(x, actions=actions[:, :6]) for x in (clips, mixed))
    assert [x.equal(y) for x, y in zip(ours.unbind(1), other.unbind(1), strict=True)][1:3] == [1, 0]
    actions[:, 6] += 30  # which leads to the second new frame
    changed = (model.rollout(clips, 3, actions=actions) - together).abs().amax(dim=(0, 2, 3, 4))
    assert changed[0] == 0
    assert changed[1] > 1e-3
    assert model.rollout(clips[:, :1], 2, actions=actions[:, :2]).isfinite().all()
    assert model.rollout(clips, 0, actions=actions[:, :5]).shape[1] == 0


def test_what_feedback_changes_is_what_the_rollout_goes_on_from():
    clips, calls = floats([kit.spot(path) for path in orbits(8, 4)]), []
    model = untrained(clips)
    plain = model.rollout(clips, 3)
    assert model.rollout(clips, 3, feedback=lambda x: calls.append(x) or x).equal(plain)
    assert len(calls) == 2
    fed = model.rollout(clips, 2, feedback=lambda frame: frame.roll(2, dims=3))
    again = model.rollout(torch.cat([clips, plain[:, :1].roll(2, dims=4)], dim=1), 1)
    torch.testing.assert_close(fed, torch.cat([plain[:, :1], again], dim=1))
    assert not torch.allclose(again, plain[:, 1:2], atol=0.1)


def test_clips_that_the_sprites_do_not_explain_are_reported_once(caplog):
    clips = floats([kit.spot(path) for path in orbits(8, 4)])
    model = untrained(clips, sprites=1)
    model.rollout(clips, 1)
    assert not caplog.text
    for _ in range(2):
        model.rollout(clips + clips.flip(3, 4), 1)
    assert caplog.text.count("will be predicted badly") == 1


def test_a_model_carried_to_a_larger_frame_in_colour_moves_its_sprites_alike(tmp_path):
    places = orbits(8, 4)
    model = untrained(small := floats([kit.spot(path) for path in places]))
    config = dataclasses.replace(model.config, image_size=32, channels=3)
    carried = checkpoint.adapted(model, config, tmp_path)
    course = Course(model.sprites.find(small).paths, torch.full((8, 1), 3), 3)
    zoomed = course._replace(paths=course.paths * 31 / 15)
    torch.testing.assert_close(carried(zoomed)[:, :, 0], model(course)[:, :, 0] * 31 / 15)
    large = torch.nn.functional.interpolate(small[:, :, 0], scale_factor=2, mode="bilinear")
    large = large[:, :, None].expand(-1, -1, 3, -1, -1)
    assert carried.sprites.unexplained(large, carried.sprites.find(large)).max() < 0.1


@pytest.mark.parametrize("setting", [{"merges": 1}, {"output": "linear"}, {"stem_frames": 1}])
def test_settings_that_need_patches_are_refused(setting):
    with pytest.raises(InputError, match=f"sprites cannot go with {next(iter(setting))}"):
        PSViTConfig.preset("sprites", **setting)


@pytest.mark.slow
def test_the_default_learns_each_clips_own_rate_and_keeps_it(tmp_path, monkeypatch):
    kit.shorten_fits(monkeypatch, 10)
    data = kit.write_set(tmp_path / "set", {"train": 60, "val": 6, "test": 8}, frames=40)
    psvit.train(data, run := tmp_path / "run", steps=150, sprites=1, batch_size=16)
    found = psvit.evaluate(run, data, steps=24)["divergence"]
    assert found["model"][-1] < found["copy_last"][-1] / 8
    assert psvit.probe(run, data, tmp_path / "probe", parameter="rate")["layers"]["middle.1"]
    assert {x["axis"] for x in psvit.inspect(run, data, tmp_path / "inspect")["heads"]} == {"time"}
    assert len(psvit.intervene(run, data, tmp_path / "intervene")["switched_off"]) == 4


@pytest.mark.slow
def test_training_is_the_same_however_a_batch_is_divided_and_resumes(tmp_path, monkeypatch):
    np.save(path := tmp_path / "clips.npy", as_bytes(orbits(12)))
    settings = {name: x for name, x in QUICK.items() if name != "preset"} | {"steps": 6}
    settings |= {"sprites": 2, "optimiser": "adamw"}
    run = psvit.train(path, tmp_path / "one", **settings)
    kit.launch(
        *("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
        *("-m", "psvit", "train", path, "--out", tmp_path / "two", "--device", "cpu"),
        *kit.flags(settings | {"accumulation": 2}),
    )
    one = kit.last_weights(run.folder)
    torch.testing.assert_close(kit.last_weights(tmp_path / "two"), one, atol=2e-3, rtol=0)
    monkeypatch.setattr(trainer, "learning_rate", lambda *a: learning_rate(*a) + 0 / (a[1] - 4))
    with pytest.raises(ZeroDivisionError):
        psvit.train(path, tmp_path / "stopped", **settings)
    monkeypatch.undo()
    assert (tmp_path / "stopped/resume.safetensors").exists()
    psvit.train(path, tmp_path / "stopped", **settings)
    torch.testing.assert_close(kit.last_weights(tmp_path / "stopped"), one, atol=0, rtol=0)


def test_fit_tracks_the_frames_that_it_is_given_as_far_as_they_go(tmp_path):
    clips = floats([kit.spot(path) for path in orbits(8, 12)])

    def first_loss(name, examples):
        model, recipe = untrained(clips), Recipe.preset("sprites", steps=1, batch_size=2)
        run = psvit.fit(model, examples, tmp_path / name, recipe=recipe, validate=lambda _: 0)
        return run.history[0]["loss"]

    def tracked(n):
        return {"paths": untrained(clips).sprites.find(clips[n : n + 1, : 6 + 6 * n]).paths[0]}

    expected = first_loss("paths", tracked)
    assert first_loss("frames", lambda n: clips[n, : 6 + 6 * n]) == pytest.approx(expected, 1e-3)
    with pytest.raises(InputError, match="takes no `shown`"):
        first_loss("shown", lambda n: {"frames": clips[n], "shown": clips[n]})


def test_fine_tuning_takes_a_new_background_and_refuses_what_is_no_sprite(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "_SAMPLE_CLIPS", 8)
    clips = as_bytes(orbits(12, 8))
    parent = psvit.train(clips, tmp_path / "parent", **QUICK, steps=1).folder
    assert psvit.load(parent).config.sprites == 1
    tuned = psvit.train(255 - clips, tmp_path / "tuned", init=parent, steps=1, batch_size=2).folder
    assert psvit.load(tuned).rollout(1 - floats(clips[:1]) / 255, 1).median() == 1
    noise = np.random.default_rng(0).integers(256, size=clips.shape, dtype=np.uint8)
    with pytest.raises(InputError, match="these clips show something else"):
        psvit.train(noise, tmp_path / "noise", init=parent, steps=1)
    with pytest.raises(InputError, match="recipe of tiny does not suit"):
        psvit.train(clips, tmp_path / "tiny", init=parent, preset="tiny")
    with pytest.raises(InputError, match="one sprite and several"):
        psvit.load(parent, sprites=2)
    with pytest.raises(InputError, match="take no loss"):
        psvit.train(clips, tmp_path / "loss", **QUICK, steps=1, loss="mse")
