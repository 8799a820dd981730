"""What `auto` does on a GPU, with the interpreted CPU standing in for one."""

import contextlib
import warnings
from unittest import mock

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from kernels_worker import interpreted
from torch.utils.checkpoint import checkpoint

from psvit_kernels import choice, explain
from psvit_kernels.fused import self_check
from psvit_kernels.fused.launch import Launch

TEMPORAL, SPATIAL, SPACETIME, MERGE, UNMERGE = kit.ONE_OF_EACH


@contextlib.contextmanager
def fresh_device(run=Launch.run):
    """Yields the record of launches. A warning is an error."""
    self_check.attention_fault.cache_clear()
    self_check.merging_fault.cache_clear()
    with (
        mock.patch.object(choice, "KERNEL_DEVICE", "cpu"),
        mock.patch.object(Launch, "run", autospec=True, side_effect=run) as launches,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "psvit_kernels")
        yield launches


def chosen(case, dtype=torch.float16):
    return explain(case.function, **case.tensors(dtype), **case.options)


@interpreted
def test_auto_never_takes_the_interpreter_by_itself():
    assert {chosen(case).backend for case in kit.ONE_OF_EACH} == {"torch"}


@pytest.mark.parametrize(
    "case",
    [TEMPORAL, SPATIAL, pytest.param(SPACETIME, marks=pytest.mark.very_slow), MERGE, UNMERGE],
    ids=str,
)
@interpreted
def test_a_sound_kernel_is_checked_once_and_then_used(case):
    tensors, state = case.tensors(torch.float16), torch.get_rng_state()
    with fresh_device() as launches, torch.inference_mode():
        case(tensors)
        assert launches.call_count == 3, "the check's forward and backward, then the call"
        case(tensors)
        assert launches.call_count == 4
        assert chosen(case).backend == "triton"
    assert torch.get_rng_state().equal(state)


def wrong_backward(launch, run=Launch.run):
    run(launch)
    if "backward" in launch.kernel.fn.__name__:
        written = [given[0] for given in launch.arguments if type(given) is tuple][-1]
        written.data[:, -1] *= 1.1


def not_a_number(launch, run=Launch.run):
    run(launch)
    [given[0] for given in launch.arguments if type(given) is tuple][-1].data[0, 0, 0] = torch.nan


def no_compiler(launch):
    raise OSError("no C compiler")


@pytest.mark.parametrize("case", [TEMPORAL, MERGE], ids=str)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong_backward", "differs"),
        ("not_a_number", "error nan"),
        ("no_compiler", "no C compiler"),
    ],
)
@interpreted
def test_a_faulty_kernel_warns_once_and_torch_serves(case, fault, message):
    tensors = case.tensors(torch.float16)
    with fresh_device(globals()[fault]):
        with pytest.warns(RuntimeWarning, match=message):
            case(tensors)
        assert case(tensors).equal(case(tensors, "torch"))
        assert chosen(case).backend == "torch"
        assert message in chosen(case).reason


@interpreted
def test_torch_keeps_what_it_is_better_at_or_alone_can_do():
    with fresh_device() as launches:
        assert "SDPA" in chosen(kit.spatial((1, 1, 5, 1, 16), (2, 2))).reason
        assert "float32" in chosen(MERGE, torch.float32).reason
        assert "float64" in chosen(TEMPORAL, torch.float64).reason
        assert "not 256" in chosen(kit.temporal((1, 2, 1, 1, 256))).reason
        assert launches.call_count == 0


@interpreted
def test_the_first_use_may_be_under_checkpointing():
    tensors = TEMPORAL.tensors()
    with fresh_device():
        got = kit.results(lambda given: checkpoint(TEMPORAL, given, use_reentrant=False), tensors)
    torch.testing.assert_close(got, kit.results(TEMPORAL, tensors))


@pytest.mark.parametrize("dynamic", [False, True])
@interpreted
def test_the_first_use_may_be_under_torch_compile(dynamic):
    with fresh_device() as launches:
        properties.assert_compiles(TEMPORAL, "auto", dynamic=dynamic)
        assert launches.call_count == 6, "a forward and a backward: checked, compiled, eager"
