"""What `auto` does on a GPU, with the interpreted CPU standing in for one."""

import contextlib
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from kernels_worker import interpreted, needs_triton, slow_except
from torch.utils.checkpoint import checkpoint

import psvit_kernels
from psvit_kernels import backends, explain, self_check

TEMPORAL, SPATIAL, SPACETIME, MERGE, UNMERGE = kit.ONE_OF_EACH


@contextlib.contextmanager
def fresh_device(fault=None):
    """Yields the record of launches. `fault` follows each. A warning is an error."""
    from psvit_kernels.triton_launch import Launch

    def run(launch, sound=Launch.run):
        sound(launch)
        if fault:
            fault(launch)

    self_check._answers.clear()
    with (
        mock.patch.object(backends, "_KERNEL_DEVICE", "cpu"),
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
    slow_except([*kit.ONE_OF_EACH, *kit.WITH_OPTIONS], 0, 3),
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


@interpreted
def test_the_kernel_that_is_checked_is_the_one_that_runs():
    case = kit.WITH_OPTIONS[0]
    with fresh_device() as launches:
        case(case.tensors(torch.float16))
    checked, _, run = (call.args[0].arguments[-1] for call in launches.call_args_list)
    assert checked == run
    assert (run.causal.value, run.scale.value) == (False, 0.4)


def wrong_backward(launch):
    if "backward" in launch.kernel.fn.__name__:
        written = [given[0] for given in launch.arguments if type(given) is tuple][-1]
        written.data[:, -1] *= 1.1


def not_a_number(launch):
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
        assert "SDPA" in chosen(kit.spacetime((1, 3, 5, 1, 16), (2, 2), None, causal=False)).reason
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


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", [TEMPORAL, kit.WITH_OPTIONS[0]], ids=str)
@interpreted
def test_the_first_use_may_be_under_torch_compile(case, dynamic):
    with fresh_device() as launches:
        properties.assert_compiles(case, "auto", dynamic=dynamic)
        assert launches.call_count == 6, "a forward and a backward: checked, compiled, eager"


@pytest.mark.parametrize("case", [TEMPORAL, MERGE], ids=str)
@interpreted
def test_a_triton_that_cannot_be_imported_warns_and_torch_serves(case):
    tensors = case.tensors(torch.float16)
    backend = "triton_attention" if case.is_attention else "triton_merging"
    with (
        fresh_device(),
        mock.patch.dict(sys.modules, {f"psvit_kernels.{backend}": None}),
        mock.patch.dict(vars(psvit_kernels)),
    ):
        vars(psvit_kernels).pop(backend, None)
        with pytest.warns(RuntimeWarning, match="could not be checked"):
            assert case(tensors).equal(case(tensors, "torch"))


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_the_kernels_may_first_be_imported_under_torch_compile(backend):
    program = f"""
import sys
sys.path[:0] = {[str(Path(psvit_kernels.__file__).parents[1]), str(Path(kit.__file__).parent)]}
import kernels_kit as kit, torch
from psvit_kernels import backends
backends._KERNEL_DEVICE = "cpu"
for case, name in zip(kit.ONE_OF_EACH[::3], ["attention", "merging"]):
    def eager(tensors):
        return case.function(**tensors, **case.options, backend={backend!r})
    print(f"psvit_kernels.triton_{{name}}" in sys.modules)
    tensors = case.tensors(torch.float16)
    got = kit.results(torch.compile(eager, fullgraph=True, backend="aot_eager"), tensors)
    print(f"psvit_kernels.triton_{{name}}" in sys.modules)
    torch.testing.assert_close(got, kit.results(eager, tensors))
"""
    command = [sys.executable, "-W", "error:psvit_kernels uses torch", "-c", program]
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["False", "True"] * 2), done.stderr


def test_an_old_gpu_and_a_missing_triton_are_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def obstacle(capability, triton):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        with monkeypatch.context() as patch:
            patch.setattr(self_check.importlib.util, "find_spec", lambda _: triton)
            return self_check.device_obstacle.__wrapped__(torch.device("cuda", 0), torch.bfloat16)

    assert obstacle((9, 0), "installed") == ""
    assert "8.0 or more, and cuda:0 has 7.5" in obstacle((7, 5), "installed")
    assert "pip install triton" in obstacle((9, 0), None)
