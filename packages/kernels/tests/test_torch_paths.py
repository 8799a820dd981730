import functools
from unittest import mock

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from hypothesis import given, settings, strategies

from psvit_kernels import explain, torch_attention
from psvit_kernels.cpu import attention as chunked

# A case that `auto` sends down each path.
BY_PATH = {
    "sdpa": kit.spatial((2, 2, 14, 2, 8), (3, 4), 1),
    "chunked": kit.temporal((2, 5, 130, 2, 8), window=3),
    "one frame": kit.temporal((2, 5, 7, 2, 8), q_frames=1, window=3),
    "tiles 4x4": kit.spatial((1, 2, 145, 2, 8), (11, 13), 1),
    "tiles 2x2": kit.spacetime((2, 3, 37, 2, 8), (5, 7), 1, window=2),
    "tiles 1x2": kit.spacetime((1, 3, 74, 2, 8), (8, 9), 1),
}
EVERY_PATH = [*BY_PATH.values(), *kit.ONE_OF_EACH[3:]]


def forced(path, case, tensors):
    q, k, v = tensors.values()
    seen = case.pattern.frames_seen(q.shape[1], k.shape[1])
    return torch_attention.run(path, q, k[:, -seen:], v[:, -seen:], case.pattern)


@pytest.mark.parametrize("path", BY_PATH)
def test_auto_takes_each_path_somewhere_and_says_so(path):
    case = BY_PATH[path]
    choice = explain(case.function, **case.tensors(), **case.options)
    assert choice[:2] == ("torch", path)
    assert "CPU" in choice.reason
    with mock.patch.object(torch_attention, "run", wraps=torch_attention.run) as run:
        case(case.tensors())
    assert run.call_args.args[0] == path


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", kit.CASES + list(BY_PATH.values()), ids=str)
def test_output_and_gradients_match_float64(case, dtype):
    assert kit.check(case, "torch", dtype) <= 2


@strategies.composite
def attentions(draw):
    def number(low, high):
        return draw(strategies.integers(low, high))

    grid, frames = (number(1, 7), number(1, 7)), number(1, 4)
    shape = number(1, 3), frames, grid[0] * grid[1] + number(0, 3), number(1, 3), number(1, 5)
    q_frames, window = number(1, frames), number(0, 5) or None
    radius = draw(strategies.sampled_from([1, 2, 0, 8, None]))
    cases = [
        kit.spatial(shape, grid, radius, q_frames),
        kit.spacetime(shape, grid, radius, q_frames, window=window),
        kit.temporal(shape, q_frames, window=window),
    ]
    return cases[number(0, 2)]


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(attentions(), strategies.sampled_from([1, 300, 10**6]), strategies.booleans())
def test_every_path_is_exact_on_any_shape_layout_and_chunk_size(case, elements, is_awkward):
    tensors = case.tensors(torch.float64)
    tensors = properties.awkward_views(tensors) if is_awkward else tensors
    grad = case.tensors(torch.float64, seed=1)["q"]
    wanted = kit.results(functools.partial(case, backend="reference"), tensors, grad)
    paths = ["sdpa", *(torch_attention.TILES if case.pattern.patches else ["chunked"])]
    paths += ["one frame"] * (case.pattern.is_temporal and case.q_frames == 1)
    with mock.patch.object(chunked, "CHUNK_ELEMENTS", elements):
        for path in paths:
            got = kit.results(functools.partial(forced, path, case), tensors, grad)
            torch.testing.assert_close(got, wanted, msg=lambda text, path=path: f"{path}: {text}")


@pytest.mark.parametrize("case", [case for case in BY_PATH.values() if not case.q_frames], ids=str)
def test_a_future_frame_changes_no_earlier_output(case):
    properties.assert_causal(case, case)
    with pytest.raises(AssertionError, match="changed an earlier"):
        properties.assert_causal(case, lambda tensors: case(tensors) + tensors["v"][:, -1:] / 1e6)


@pytest.mark.parametrize("case", [case for case in BY_PATH.values() if not case.q_frames], ids=str)
def test_cached_decoding_equals_one_pass(case):
    tensors = case.tensors()
    q, k, v = tensors.values()
    steps = [
        case({"q": q[:, t : t + 1], "k": k[:, : t + 1], "v": v[:, : t + 1]})
        for t in range(q.shape[1])
    ]
    torch.testing.assert_close(torch.cat(steps, 1), case(tensors))


@pytest.mark.parametrize("case", EVERY_PATH, ids=str)
def test_a_gradient_with_zero_strides_is_read_rightly(case):
    assert kit.check(case, "torch", summed=True) <= 2


@pytest.mark.parametrize("case", EVERY_PATH, ids=str)
def test_an_empty_batch_gives_an_empty_result(case):
    tensors = {name: x[:0] if x.ndim > 2 else x for name, x in case.tensors().items()}
    assert kit.results(case, tensors)["out"].shape == (0, *case(case.tensors()).shape[1:])


@pytest.mark.parametrize("case", EVERY_PATH, ids=str)
def test_autocast(case):
    properties.assert_autocasts(case, "auto", torch.bfloat16)


@pytest.mark.parametrize("case", EVERY_PATH, ids=str)
def test_compiles_to_one_graph(case):
    properties.assert_compiles(case, "auto")


@pytest.mark.very_slow
@pytest.mark.parametrize("case", EVERY_PATH, ids=str)
def test_compiles_with_inductor_and_with_dynamic_shapes(case):
    properties.assert_compiles(case, "auto", "inductor")
    properties.assert_compiles(case, "auto", dynamic=True)


@pytest.mark.parametrize("path", ["chunked", "tiles 2x2"])
def test_the_operator_passes_opcheck(path):
    case = BY_PATH[path]
    tensors = [tensor.clone().requires_grad_() for tensor in case.tensors().values()]
    arguments = *tensors, case.pattern.encode(), torch_attention.TILES[path], True
    assert set(torch.library.opcheck(chunked.forward_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("grid", [(10, 11), (2, 9)])
def test_training_may_follow_inference_and_the_chunk_size_may_change_midway(grid):
    case = kit.spatial((3, 2, grid[0] * grid[1] + 1, 3, 4), grid, 1)
    tensors = case.tensors()
    with torch.inference_mode():
        case(tensors)

    def with_small_chunks(leaves):
        with mock.patch.object(chunked, "CHUNK_ELEMENTS", 1):
            return case(leaves)

    wanted = kit.results(functools.partial(case, backend="reference"), tensors)
    torch.testing.assert_close(kit.results(with_small_chunks, tensors), wanted)


def test_sdpa_is_never_given_more_clips_or_heads_than_its_grid_holds():
    case = kit.temporal((70_000, 2, 1, 1, 2))
    original = torch_attention.scaled_dot_product_attention
    for tensors in (case.tensors(), {n: x.transpose(0, 2) for n, x in case.tensors().items()}):
        with mock.patch.object(torch_attention, original.__name__, wraps=original) as sdpa:
            out = forced("sdpa", case, tensors)
        assert max(max(call.args[0].shape) for call in sdpa.call_args_list) == 65_535
        torch.testing.assert_close(out, forced("chunked", case, tensors))
