"""The scheme for fields, with its fit, its limits and its training; and the fading of footage."""

import psvit_kit as kit
import pytest
import torch

import psvit
from psvit import Recipe
from psvit.losses import batch_loss
from psvit.parts.scheme import is_whole_state
from psvit.parts.stencil import damped

FIELDS = {"output": "linear", "merges": 0, "patch_size": 4, "registers": 0, "stencil_filters": 8}


def waves(speeds, length=13, side=16):
    """(N, T, 2, H, W): the height of a periodic membrane, and its rate."""
    generator = torch.Generator().manual_seed(0)
    k = 2 * torch.pi * torch.hypot(torch.fft.fftfreq(side)[:, None], torch.fft.fftfreq(side))
    start = torch.randn(len(speeds), 1, side, side, dtype=torch.cfloat, generator=generator)
    rates = torch.tensor(speeds)[:, None, None, None] * k
    series = start * (-2 * k**2 + 1j * rates * torch.arange(length)[:, None, None]).exp()
    return 30 * torch.fft.ifft2(torch.stack([series, 1j * rates * series], dim=2)).real


def with_amounts(model, start, amounts, length):
    """A clip that obeys the model's own modes exactly, in the given amounts."""
    frames, fit = [start], model.stencil._amounts
    model.stencil._amounts = lambda *_: torch.tensor(amounts)[:, None]
    with torch.no_grad():
        for _ in range(length - 1):
            frames.append(model(torch.cat(frames, dim=1))[:, -1:])
    model.stencil._amounts = fit
    return torch.cat(frames, dim=1)


def test_a_rollout_finds_and_keeps_the_physics_of_its_context(monkeypatch):
    monkeypatch.setattr("psvit.parts.scheme._RIDGE", 1e-8)
    model = kit.model(**FIELDS)
    start = kit.frames(model, 1, batch=1)
    one, other = (with_amounts(model, start, [a, -0.2, 0.1, a], 9) for a in (0.3, -0.3))
    assert (one - other)[:, -1].abs().max() > 0.1
    for clip in (one, other):
        torch.testing.assert_close(model.rollout(clip[:, :3], 6), clip[:, 3:], atol=1e-3, rtol=0)
    # Paired, each clip takes its first step as the other did.
    swapped = model(torch.cat([one, other]), paired=True)[:, 0]
    torch.testing.assert_close(swapped, torch.cat([other, one])[:, 1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("stem_frames", [1, 2])
def test_the_fit_is_causal_and_the_same_with_a_cache(stem_frames):
    model = kit.model(**FIELDS, stem_frames=stem_frames, masked=True)
    context = kit.frames(model, 4)
    context[:, 2, :, :5] = torch.nan
    for given in (1, 4):
        cached = model.rollout(context[:, :given], 5)
        at_once = model(torch.cat([context[:, :given], cached], dim=1), start=given - 1)
        torch.testing.assert_close(cached, at_once[:, :-1], atol=1e-4, rtol=1e-4)


def test_a_rollout_that_blows_up_stays_near_the_data():
    model, clips = kit.model(**FIELDS, image_size=16), 280 + waves([0.5, 0.6], 4)
    model.scale_to(clips)
    model.stencil.proj.weight.data *= 1000
    clips[:, -1] = clips[:, 0]  # no trend
    assert (model(clips) - 280).abs().max() > 30
    assert (model.rollout(clips, 30) - 280).abs().max() < 2 * (clips - 280).abs().max() + 5


def test_the_limits_leave_room_for_a_trend_far_beyond_the_training_range():
    model = kit.model(**FIELDS)
    model.scale_to(kit.frames(model, 3))
    slopes = torch.tensor([1.0, -1.0])[:, None, None]
    clip = kit.frames(model, 1) + 50 + slopes * torch.arange(100)[:, None, None, None]
    low, high = model.stencil.limits(clip[:, :3], 97)
    assert ((low < clip[:, 3:]) & (clip[:, 3:] < high)).all()
    assert (low[:, :, 0] > -50).all()


def test_a_rollout_that_is_held_at_a_limit_says_so_once(caplog):
    model = kit.model(**FIELDS)
    model.adapt_to(context := kit.frames(model, 3))
    model.rollout(context, 2)
    assert not caplog.text
    model.stencil.proj.weight.data.fill_(100)
    assert model.rollout(context, 3).abs().max() < 2
    assert caplog.text.count("held at a limit") == 1


def test_the_presets_batch_grows_until_it_divides(tmp_path):
    psvit.train(
        waves([0.2] * 2).numpy(),
        tmp_path,
        validation=waves([0.3]).numpy(),
        axes="NTCHW",
        steps=1,
        accumulation=2,
    )
    assert psvit.read_run(tmp_path)["recipe"]["batch_size"] == 2


def test_earlier_frames_are_read_only_where_one_is_not_enough():
    clips = waves([0.2, 0.35, 0.5])
    assert is_whole_state(clips)
    assert not is_whole_state(clips[:, :, :1])  # a height does not say which way it is going
    assert not is_whole_state(torch.randn(3, 13, 1, 8, 8).cumsum(dim=1))


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "stem_frames"), [(2, 1), (1, 2)])
def test_the_default_learns_waves_of_unknown_speed(tmp_path, channels, stem_frames):
    clips = waves(torch.linspace(0.2, 0.5, 12).tolist(), 24)[:, :, :channels].contiguous()
    held_out, known = clips[2::4], clips[torch.arange(12) % 4 != 2]
    options = {"validation": held_out.numpy(), "axes": "NTCHW", "periodic": "xy", "steps": 200}
    psvit.train(known.numpy(), tmp_path, precision="fp32", **options)
    model = psvit.load(tmp_path)
    assert model.config.stem_frames == stem_frames
    errors = model.rollout(held_out[:, :12], 5) - held_out[:, 12:17]
    assert errors.std() < 0.3 * (held_out[:, 11:12] - held_out[:, 12:17]).std()


def test_training_pairs_parts_of_one_clip_with_their_own_actions_and_no_padding():
    model, seen = kit.model(**FIELDS, actions=1, constants=("depth",)), []
    times = torch.arange(20.0) + torch.tensor([[0], [100]])
    batch = {
        "frames": times[..., None, None, None].expand(-1, -1, 2, 16, 24),
        "actions": times[..., None],
        "constants": times[:, :1, None, None].expand(-1, -1, 16, 24),
        "loss_mask": (torch.arange(20) < torch.tensor([[20], [9]])).float(),
    }

    def forward(frames, *, actions, constants, paired, **_):
        seen.append(shown := frames[:, :, 0, 0, 0])
        assert paired
        assert torch.equal(actions[:, :-1, 0], shown)
        assert constants[:, 0, 0, 0].tolist() == [0, 0, 100, 100]
        return frames + 1

    for seed in range(40):
        recipe = Recipe(steps=1, noise="none", loss_power=1)
        assert batch_loss(model, forward, recipe, batch, [seed, seed + 50], False) == 0
    starts = torch.stack(seen)[..., 0]
    assert starts[:, :2].aminmax() == (0, 16)
    assert starts[:, 2:].aminmax() == (100, 105)
    assert (starts[:, 0] - starts[:, 1]).abs().max() > 10


def test_a_damped_rollout_fades_toward_the_mean_of_its_context():
    context = torch.tensor([0.2, 0.4, 0.9]).view(1, 3, 1, 1, 1)
    still = context[:, -1:].expand(-1, 400, -1, -1, -1)
    faded = damped(context, still, 0.7, 0.25).flatten()
    torch.testing.assert_close(faded[[0, -1]], torch.tensor([0.9, 0.8]))
    assert (faded[:50].diff() < 0).all()
    assert torch.equal(damped(context, still, 1, 0.25), still)
