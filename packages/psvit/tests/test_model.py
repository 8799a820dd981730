import psvit_kit as kit
import pytest
import torch

from psvit import InputError, PSViT, PSViTConfig
from psvit.parts.positions import RoPE

VARIANTS = [
    {},
    {"layout": "GS+LT"},
    {"layout": "LS+LT", "space_positions": "rotary"},
    {"order": "joint", "space_positions": "rotary"},
    {"order": "joint", "layout": "LS+LT"},
    {"order": "time-first", "ffns": 1},
    {"time_positions": "learned"},
    {"time_positions": "sinusoidal", "space_positions": "sinusoidal", "stem_frames": 2},
    {"merges": 2, "registers": 0},
    {"merges": 0, "stem_frames": 3, "stem_overlap": 1, "output": "linear"},
    {"merges": 0, "patch_size": 8, "stem_filters": 3, "stem_frames": 2},
    {"merges": 0, "patch_size": 8, "stem_filters": 3, "stem_depth": 1},
    {"patch_width": 8},
    {"merges": 0, "window": 5, "stem_frames": 3, "stencil_filters": 4},
    {"patch_width": 4, "merges": 2, "local_attention": False, "order": "joint", "registers": 0},
]


variants = pytest.mark.parametrize("changes", VARIANTS, ids=str)


@variants
def test_no_output_depends_on_a_later_frame(changes):
    model = kit.model(**changes)
    frames = kit.frames(model, 6)
    altered = frames.clone()
    altered[:, 4:] = 1 - altered[:, 4:]
    with torch.no_grad():
        before, after = model(frames), model(altered)
    assert before.shape == frames.shape
    assert torch.equal(before[:, :4], after[:, :4])
    assert (before[:, 4] - after[:, 4]).abs().max() > 1e-3


@variants
def test_a_cached_rollout_equals_one_pass_over_its_history(changes):
    model = kit.model(**changes)
    context = kit.frames(model, 2)
    cached = model.rollout(context, 9)
    torch.testing.assert_close(cached, model.rollout(context, 9, cache=False))
    with torch.no_grad():
        torch.testing.assert_close(cached, model(torch.cat([context, cached], 1))[:, 1:-1])


@variants
def test_a_late_start_leaves_out_only_what_is_beyond_reach(changes):
    model = kit.model(
        **changes | {"context": 2, "stem_lag": 9 * ("window" not in changes)}
    ).double()
    frames = kit.frames(model, 12).double()
    torch.testing.assert_close(model(frames, start=10), model(frames)[:, 10:])


@variants
def test_it_equals_the_dense_reference_and_every_weight_has_a_gradient(changes):
    model, reference = kit.model(**changes), kit.model(**changes, backend="reference")
    frames = kit.frames(model, 3, batch=1)
    torch.testing.assert_close(model(frames), reference(frames))
    model(frames).square().sum().backward()
    idle = [name for name, weight in model.named_parameters() if not weight.grad.any()]
    # In local space-time attention a register sees only itself.
    assert idle == ["registers"] * (changes == {"order": "joint", "layout": "LS+LT"})


def test_deeper_keys_remember_frames_that_the_window_has_dropped():
    model = kit.model()
    context = kit.frames(model, 7)
    assert (model.rollout(context, 1) - model.rollout(context[:, -3:], 1)).abs().max() > 1e-4
    shallow = kit.model(merges=0)
    torch.testing.assert_close(shallow.rollout(context, 1), shallow.rollout(context[:, -3:], 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rotary_scores_depend_on_the_gap_alone_even_after_a_million_frames(dtype):
    config = kit.model().config
    x = torch.randn(1, 1, 1, 2, 8, dtype=dtype).expand(-1, 3, -1, -1, -1)
    early, late = (
        RoPE(config, t + torch.arange(3), x.device).rotate(x, None, in_time=True)
        for t in (0, 10**6)
    )
    scores = [torch.einsum("btshd,bushd->htu", turned, turned) for turned in (early, late)]
    torch.testing.assert_close(*scores, atol=1e-5, rtol=0)
    assert (scores[0][:, 0, 0] - scores[0][:, 0, 2]).min() > 0.1


@pytest.mark.parametrize(("layout", "is_local"), [("LS+LT", True), ("GS+T", False)])
def test_a_local_layout_cannot_see_the_far_corner(layout, is_local):
    model = kit.model(layout=layout, merges=0, registers=0)
    frames = kit.frames(model, 2).requires_grad_()
    model(frames)[..., 0, 0].sum().backward()
    assert frames.grad[..., 3, 3].any()
    assert frames.grad[..., -1, -1].any() != is_local


def test_merges_that_change_the_width_are_strided_convolutions():
    model = kit.model(patch_width=4, merges=2, registers=0)
    merge, unmerge = model.merges[0], model.unmerges[0]
    fine, coarse = torch.randn(1, 1, 8 * 12, 4), torch.randn(1, 1, 4 * 6, 8)

    def image(tokens, rows):
        return tokens[0].mT.unflatten(2, (rows, -1))

    kernel = merge.linear.weight.view(8, 2, 2, 4).permute(0, 3, 1, 2)
    expected = torch.conv2d(image(fine, 8), kernel, merge.linear.bias, stride=2)
    torch.testing.assert_close(image(merge(fine), 4), expected)
    unmerge.linear.bias.data.zero_()
    kernel = unmerge.linear.weight.view(2, 2, 4, 8).permute(3, 2, 0, 1)
    added = torch.conv_transpose2d(image(unmerge.norm(coarse), 4), kernel, stride=2)
    torch.testing.assert_close(image(unmerge(coarse, fine), 8), image(fine, 8) + added)


def test_an_hourglass_widens_to_one_token_and_attends_only_there():
    model = PSViT(PSViTConfig.preset("hourglass", image_size=32, channels=1))
    trace = model.trace(kit.frames(model, 3))
    shapes = [tuple(value.shape[2:]) for value in trace.activations.values()]
    assert shapes == [(16, 32), (16, 32), (4, 64), *[(1, 96)] * 3, (4, 64), (16, 32)]
    assert list(trace.attention) == [f"middle.{layer}.joint" for layer in range(3)]


def test_a_trace_holds_each_layer_and_weights_that_sum_to_one():
    model = kit.model()
    frames = kit.frames(model, 5)
    trace = model.trace(frames)
    torch.testing.assert_close(trace.prediction, model(frames))
    tokens = {name: value.shape[2] for name, value in trace.activations.items()}
    assert tokens == {"embed": 98, "down.0.0": 98, "middle.0": 26, "up.0.0": 98}
    in_time = trace.attention["middle.0.time"]
    assert trace.attention["middle.0.space"].shape == (2, 5, 2, 26, 26)
    assert (in_time[0, 0, 0, 4] > 0).tolist() == [False, False, True, True, True]
    torch.testing.assert_close(in_time.sum(-1), torch.ones(2, 26, 2, 5))


@pytest.mark.parametrize(("filters", "is_same"), [(4, True), (0, False)])
def test_pooled_filters_embed_a_thing_alike_across_its_patch(filters, is_same):
    model = kit.model(image_size=64, merges=0, patch_size=64, registers=0, stem_filters=filters)
    frames = torch.zeros(1, 3, 2, 64, 64)
    frames[0, 0, :, 18:24, 18:24] = frames[0, 1, :, 34:40, 26:32] = torch.rand(2, 6, 6)
    here, there, empty = model.trace(frames).activations["embed"][0]
    assert torch.allclose(here, there, atol=1e-5) == is_same
    assert not torch.allclose(here, empty, atol=1e-2)


def test_a_deep_embedding_convolves_a_repeated_frame_once_and_learns_the_same():
    shape = {"image_size": 32, "merges": 0, "patch_size": 16, "stem_filters": 2, "stem_depth": 2}
    model, frames, counts = kit.model(**shape), torch.rand(3, 2, 32, 32)[[0, 1, 0, 2, 1, 0]], []
    frames[5, 0, 0, 0] += 1e-3
    model.embed.first.register_forward_hook(lambda *found: counts.append(len(found[2])))

    def results(given):
        predicted = model(given.unflatten(0, (2, 3)))
        return predicted, torch.autograd.grad(predicted.square().sum(), model.embed.parameters())

    # Frames that need a gradient of their own are never merged.
    torch.testing.assert_close(
        results(frames), results(frames.clone().requires_grad_()), atol=1e-3, rtol=1e-3
    )
    assert counts == [4, 6]


def test_bad_frames():
    model = kit.model()
    with pytest.raises(InputError, match=r"\(B, T, 2, 16, 24\), got \(1, 2, 3, 16, 24\)"):
        model(torch.zeros(1, 2, 3, 16, 24))
    with pytest.raises(InputError, match="255"):
        model.rollout(torch.zeros(1, 2, 2, 16, 24, dtype=torch.uint8), 1)


@pytest.mark.very_slow
@pytest.mark.parametrize("preset", ["small", "medium", "thesis"])
def test_the_large_presets_take_a_step_at_full_size(preset):
    model = PSViT(PSViTConfig.preset(preset, image_size=128, channels=3))
    frames, optimiser = kit.frames(model, 3, batch=1) / 2, torch.optim.SGD(model.parameters(), 0.1)
    before = (model(frames[:, :-1]) - frames[:, 1:]).square().mean()
    before.backward()
    optimiser.step()
    with torch.no_grad():
        assert (model(frames[:, :-1]) - frames[:, 1:]).square().mean() < before


@pytest.mark.parametrize("positions", ["rotary", "learned"])
def test_feedback_changes_what_is_fed_and_start_only_leaves_steps_out(positions):
    network = kit.model(time_positions=positions, pixel_skip=True)
    given = history = kit.frames(network, 3)
    rolled = network.rollout(given, 3, feedback=torch.round)
    for step in range(3):
        following = network(history)[:, -1:]
        torch.testing.assert_close(rolled[:, step : step + 1], following)
        history = torch.cat([history, following.round()], dim=1)
    assert not torch.allclose(rolled, network.rollout(given, 3))
    torch.testing.assert_close(network(history, start=4), network(history)[:, 4:])


@pytest.mark.parametrize("lag", [0, 4])
def test_a_model_with_a_pixel_skip_starts_as_a_copy_and_caches_exactly(lag):
    network = kit.model(pixel_skip=True, stem_lag=lag, stem_frames=2)
    given = 0.1 + 0.8 * kit.frames(network, 7)
    cached, whole = (network.rollout(given[:, :2], 8, cache=cache) for cache in (True, False))
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=0)
    network.adapt_to(given)
    torch.testing.assert_close(network(given)[:, lag:], given[:, : 7 - lag])
