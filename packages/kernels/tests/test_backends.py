from unittest import mock

import kernels_kit as kit
import pytest
import torch
from kernels_worker import interpreted

from psvit_kernels import explain, torch_attention

TEMPORAL, SPATIAL, SPACETIME, MERGE, UNMERGE = kit.ONE_OF_EACH


@pytest.mark.parametrize("path", kit.BY_PATH)
def test_auto_takes_each_path_somewhere_and_says_so(path):
    case = kit.BY_PATH[path]
    choice = explain(case.function, **case.tensors(), **case.options)
    assert choice[:2] == ("torch", path)
    assert "CPU" in choice.reason
    with mock.patch.object(torch_attention, "run", wraps=torch_attention.run) as run:
        case(case.tensors())
    assert run.call_args.args[0] == path


def path_of(case, trains):
    q = torch.zeros(()).expand(case.shape).requires_grad_(trains)
    return explain(case.function, q[:, -(case.q_frames or 0) :], q, q, **case.options).path


@pytest.mark.parametrize(
    ("case", "paths"),
    [
        (kit.spatial((1, 4, 122, 12, 64), (11, 11), 1), ["sdpa", "sdpa"]),
        (kit.spatial((1, 16, 197, 4, 32), (14, 14), 2), ["sdpa", "tiles 7x7"]),
        (kit.spatial((1, 1, 257, 1, 32), (16, 16), 1), ["sdpa", "sdpa"]),
        (kit.spatial((1, 8, 257, 4, 32), (16, 16), 1), ["tiles 4x4", "tiles 4x4"]),
        (kit.spatial((1, 1, 4097, 1, 64), (64, 64), 3), ["tiles 4x4", "tiles 4x4"]),
        (kit.temporal((1, 12, 260, 12, 64)), ["sdpa", "chunked"]),
        (kit.temporal((8, 2, 260, 4, 32)), ["sdpa", "sdpa"]),
        (kit.temporal((8, 48, 68, 4, 64), q_frames=1), ["sdpa", "sdpa"]),
    ],
    ids=str,
)
def test_the_choice_follows_the_shape_and_the_need_for_gradients(case, paths):
    assert [path_of(case, trains) for trains in (False, True)] == paths
    with torch.no_grad():
        assert path_of(case, True) == paths[0]


@pytest.mark.parametrize("case", kit.ONE_OF_EACH, ids=str)
def test_asking_for_triton_on_a_cpu_is_an_error(case, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="need a CUDA device, and the tensors are on cpu"):
        case(case.tensors(), "triton")
    with pytest.raises(RuntimeError, match=r"not torch\.float64"):
        case(case.tensors(torch.float64), "triton")


@interpreted
def test_what_the_kernels_cannot_do_is_refused():
    with pytest.raises(RuntimeError, match="bfloat16 wrongly"):
        kit.fused(TEMPORAL)(TEMPORAL.tensors(torch.bfloat16))
    wide = kit.temporal((1, 2, 1, 1, 129))
    with pytest.raises(RuntimeError, match="widths up to 128, not 129"):
        kit.fused(wide)(wide.tensors())
    with pytest.raises(RuntimeError, match=r"fewer than 2\*\*31 rows"):
        kit.fused(TEMPORAL)(dict.fromkeys("qkv", torch.ones(16).expand(2**31, 1, 1, 1, 16)))
