import functools
from unittest import mock

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from hypothesis import given, settings, strategies
from kernels_worker import slow_except

from psvit_kernels import chunked_attention, torch_attention

LAYOUTS = {
    "fused": dict,
    "contiguous": lambda tensors: {name: x.contiguous() for name, x in tensors.items()},
    "awkward": properties.awkward_views,
}


@strategies.composite
def attentions(draw):
    def number(low, high):
        return draw(strategies.integers(low, high))

    grid, frames = (number(1, 7), number(1, 7)), number(1, 4)
    shape = number(1, 3), frames, grid[0] * grid[1] + number(0, 3), number(1, 3), number(1, 5)
    q_frames, window = number(1, frames), number(0, 5) or None
    radius = draw(strategies.sampled_from([1, 2, 0, 8, None]))
    scale = draw(strategies.sampled_from([None, 0.3, 2]))
    in_time = {"window": window, "causal": not number(0, 1), "scale": scale}
    first = {"registers_first": bool(number(0, 1))}
    cases = [
        kit.spatial(shape, grid, radius, q_frames, **first, scale=scale),
        kit.spacetime(shape, grid, radius, q_frames, **first, **in_time),
        kit.temporal(shape, q_frames, **in_time),
    ]
    return cases[number(0, 2)]


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    attentions(), strategies.sampled_from([1, 300, 10**6]), strategies.sampled_from(list(LAYOUTS))
)
def test_every_path_is_exact_on_any_shape_layout_and_chunk_size(case, elements, layout):
    tensors = case.tensors(torch.float64)
    tensors = LAYOUTS[layout](tensors)
    grad = case.tensors(torch.float64, seed=1)["q"]
    wanted = kit.results(functools.partial(case, backend="reference"), tensors, grad)
    with mock.patch.object(chunked_attention, "CHUNK_ELEMENTS", elements):
        for path in kit.paths(case):
            got = kit.results(functools.partial(kit.forced, path, case), tensors, grad)
            torch.testing.assert_close(got, wanted, msg=lambda text, path=path: f"{path}: {text}")


@pytest.mark.parametrize("path", slow_except(["chunked", "tiles 2x2"], 1))
def test_the_operator_passes_opcheck(path):
    case = kit.BY_PATH[path]
    tensors = [tensor.clone().requires_grad_() for tensor in case.tensors().values()]
    arguments = *tensors, case.pattern.encode(), 0.3, torch_attention.TILES.get(path, ()), True
    assert set(torch.library.opcheck(chunked_attention.forward_op, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize(("grid", "path"), [((10, 11), "tiles 4x4"), ((2, 9), "sdpa")])
def test_training_may_follow_inference_and_the_chunk_size_may_change_midway(grid, path):
    case = kit.spatial((3, 2, grid[0] * grid[1] + 1, 3, 4), grid, 1)
    tensors, function = case.tensors(), functools.partial(kit.forced, path, case)
    with torch.inference_mode():
        function(tensors)

    def with_small_chunks(leaves):
        with mock.patch.object(chunked_attention, "CHUNK_ELEMENTS", 1):
            return function(leaves)

    wanted = kit.results(functools.partial(case, backend="reference"), tensors)
    torch.testing.assert_close(kit.results(with_small_chunks, tensors), wanted)
