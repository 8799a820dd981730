"""The logic of the benchmark scripts. No timing is asserted."""

from unittest import mock

import gpu_kernel_stages
import kernels_kit as kit
import kernels_peers
import pytest
import torch
from gpu_runner import Run
from kernels_worker import interpreted

REHEARSAL = Run("cpu", is_rehearsal=True)
ATTENTIONS = [*kit.ONE_OF_EACH[:3], kit.temporal((2, 4, 3, 2, 16)), kit.CASES[5], kit.CASES[14]]


@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_the_peers_compute_the_same_thing(case):
    tensors = case.tensors()
    for peer in kernels_peers.sdpa_peers(case, "cpu").values():
        torch.testing.assert_close(peer(tensors), case(tensors, "reference"))


@pytest.mark.very_slow
@pytest.mark.parametrize("case", ATTENTIONS[:4], ids=str)
def test_the_flex_peer_computes_the_same_thing(case):
    tensors = case.tensors()
    with mock.patch.object(torch, "compile", lambda function, **_: function):
        out = kernels_peers.gpu_peers(case, "cpu")["FlexAttention"](tensors)
    torch.testing.assert_close(out, case(tensors, "reference"))


@pytest.mark.parametrize(("operation", "word"), [("attention", "temporal"), ("merging", "merge")])
def test_an_operations_benchmark_takes_only_its_own_cases(operation, word):
    run = REHEARSAL._replace(operations=(operation,))
    assert [word in name for name, _ in gpu_kernel_stages.timings(run)] == [True]


def test_the_limits_stage_passes_both_limits():
    names = [name for name, _ in gpu_kernel_stages.limits(Run("cuda", is_rehearsal=False))]
    shapes = [torch.Size(map(int, name.split()[1].split("x"))) for name in names]
    assert min(shape.numel() for shape in shapes[:3]) > 2**31
    assert min(shape[0] * shape[2] for shape in shapes) > 65_535


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "key"),
    [
        ("correctness", "error over plain torch's"),
        ("limits", "elements"),
        ("warm_up", "refused"),
        ("timings", "speed-up"),
        ("tuning", "best forward"),
    ],
)
@interpreted
def test_a_stage_can_be_rehearsed(stage, key):
    results = [job() for _, job in getattr(gpu_kernel_stages, stage)(REHEARSAL)]
    assert [key in result for result in results] == [True, True], results
