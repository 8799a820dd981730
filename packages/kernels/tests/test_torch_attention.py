import functools
from unittest import mock

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch

from psvit_kernels import torch_attention


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", [*kit.ATTENTIONS, *kit.BY_PATH.values()], ids=str)
def test_output_and_gradients_match_float64(case, dtype):
    assert kit.check(case, "torch", dtype) <= 2


@pytest.mark.parametrize(
    "case", [case for case in kit.BY_PATH.values() if not case.q_frames], ids=str
)
def test_a_future_frame_changes_no_earlier_output(case):
    properties.assert_causal(case, case)
    with pytest.raises(AssertionError, match="changed an earlier"):
        properties.assert_causal(case, lambda tensors: case(tensors) + tensors["v"][:, -1:] / 1e6)


@pytest.mark.parametrize(
    "case", [case for case in kit.BY_PATH.values() if not case.q_frames], ids=str
)
def test_cached_decoding_equals_one_pass(case):
    tensors = case.tensors()
    q, k, v = tensors.values()
    steps = [
        case({"q": q[:, t : t + 1], "k": k[:, : t + 1], "v": v[:, : t + 1]})
        for t in range(q.shape[1])
    ]
    torch.testing.assert_close(torch.cat(steps, 1), case(tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("path", "case"),
    [
        ("chunked", kit.temporal((2, 9, 3, 2, 8), window=4, causal=False, scale=0.5)),
        ("one frame", kit.temporal((2, 5, 7, 2, 8), q_frames=1, causal=False, scale=0.5)),
        ("tiles 2x7", kit.spatial((1, 2, 77, 2, 8), (5, 15), 1, registers_first=True, scale=0.5)),
        (
            "tiles 2x2",
            kit.spacetime((1, 3, 37, 2, 8), (5, 7), 1, causal=False, registers_first=True),
        ),
    ],
    ids=str,
)
def test_each_path_takes_the_options_between_guard_bands(path, case, dtype):
    function = functools.partial(kit.forced, path, case)
    assert kit.worst(kit.error_ratios(case, function, case.tensors(dtype))) <= 2


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (kit.spatial((1, 2, 21, 2, 64), (4, 5), 1, registers_first=True), torch.bfloat16),
        (kit.spacetime((1, 3, 342, 1, 8), (18, 19), None), torch.float32),
    ],
    ids=["bfloat16 as it is", "a mask too large to keep"],
)
def test_rarer_calls_of_sdpa_match_float64(case, dtype):
    tensors = case.tensors(dtype)
    exact = case({name: x.double() for name, x in tensors.items()}, "reference")
    got, plain = kit.forced("sdpa", case, tensors), case(tensors, "reference")
    assert got.dtype == dtype
    assert (got - exact).norm() <= 2 * (plain - exact).norm()


def test_sdpa_is_never_given_more_clips_or_heads_than_its_grid_holds():
    case = kit.temporal((70_000, 2, 1, 1, 2))
    original = torch_attention.scaled_dot_product_attention
    for tensors in (case.tensors(), {n: x.transpose(0, 2) for n, x in case.tensors().items()}):
        with mock.patch.object(torch_attention, original.__name__, wraps=original) as sdpa:
            out = kit.forced("sdpa", case, tensors)
        assert max(max(call.args[0].shape) for call in sdpa.call_args_list) == 65_535
        torch.testing.assert_close(out, kit.forced("chunked", case, tensors))
