import re
import subprocess
import sys
from pathlib import Path

import kernels_kit as kit
import pytest
import torch

import psvit_kernels
from psvit_kernels.fused import support

TEMPORAL, SPATIAL, SPACETIME, MERGE, UNMERGE = kit.ONE_OF_EACH
ones = torch.ones


@pytest.mark.parametrize(
    ("case", "change", "error", "message"),
    [
        (TEMPORAL, {"q": ones(1, 5, 2, 16)}, ValueError, "(B, T, S, H, D)"),
        (TEMPORAL, {"q": ones(1, 0, 2, 1, 16)}, ValueError, "no empty axis"),
        (TEMPORAL, {"q": ones(1, 6, 2, 1, 16)}, ValueError, "at most 5; got 6"),
        (TEMPORAL, {"k": ones(1, 5, 3, 1, 16)}, ValueError, "2, 1, 16); got (1, 5, 3, 1, 16)"),
        (TEMPORAL, {"v": ones(1, 4, 2, 1, 16)}, ValueError, "v must have shape (1, 5, 2, 1, 16)"),
        (TEMPORAL, {"v": ones(1, 5, 2, 1, 16).half()}, TypeError, "float32; got torch.float16"),
        (TEMPORAL, {"v": ones(1, 5, 2, 1, 16, device="meta")}, ValueError, "on cpu; got meta"),
        (TEMPORAL, {"v": None}, TypeError, "v must be a tensor; got NoneType"),
        (TEMPORAL, {"q": ones(1, 5, 2, 1, 16).int()}, TypeError, "floating point"),
        (TEMPORAL, {"q": [1.0]}, TypeError, "q must be a tensor; got list"),
        (TEMPORAL, {"window": 0}, ValueError, "at least 1; got 0"),
        (TEMPORAL, {"window": 2.0}, ValueError, "integer"),
        (TEMPORAL, {"window": True}, ValueError, "got True"),
        (TEMPORAL, {"backend": "cuda"}, ValueError, "auto, triton, torch, reference; got 'cuda'"),
        (SPATIAL, {"grid": (4, 4)}, ValueError, "at least 16 tokens a frame; got 14"),
        (SPATIAL, {"grid": 3}, ValueError, "(rows, cols)"),
        (SPATIAL, {"grid": (0, 4)}, ValueError, "positive"),
        (SPACETIME, {"radius": -1}, ValueError, "at least 0; got -1"),
        (MERGE, {"grid": (3, 2)}, ValueError, "even rows and cols; got grid (3, 2)"),
        (MERGE, {"weight": ones(64, 16)}, ValueError, "shape (16, 64); got (64, 16)"),
        (MERGE, {"norm_weight": ones(16)}, ValueError, "norm_weight must have shape (64,)"),
        (MERGE, {"eps": -1.0}, ValueError, "eps"),
        (UNMERGE, {"blend": None}, ValueError, "got only skip"),
        (UNMERGE, {"skip": ones(1, 2, 8, 16)}, ValueError, "(1, 2, 9, 16); got (1, 2, 8, 16)"),
    ],
)
def test_bad_input_is_refused_with_its_cause(case, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        case.function(**case.tensors() | case.options | change)


@pytest.mark.parametrize("case", kit.ONE_OF_EACH, ids=str)
def test_asking_for_triton_on_a_cpu_is_an_error(case, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="need a CUDA device, and the tensors are on cpu"):
        case(case.tensors(), "triton")
    with pytest.raises(RuntimeError, match=r"not torch\.float64"):
        case(case.tensors(torch.float64), "triton")


def test_an_old_gpu_and_a_missing_triton_are_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def obstacle(capability, triton):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        with monkeypatch.context() as patch:
            patch.setattr(support.importlib.util, "find_spec", lambda _: triton)
            return support.device_obstacle.__wrapped__(torch.device("cuda", 0), torch.bfloat16)

    assert obstacle((9, 0), "installed") == ""
    assert "8.0 or more, and cuda:0 has 7.5" in obstacle((7, 5), "installed")
    assert "pip install triton" in obstacle((9, 0), None)


def test_explain_takes_only_the_operations():
    with pytest.raises(ValueError, match="one of the functions temporal_attention"):
        psvit_kernels.explain(torch.relu, ones(1))


def test_the_package_trains_where_triton_cannot_be_imported():
    program = f"""
import sys
sys.modules["triton"] = None
sys.path[:0] = {[str(Path(psvit_kernels.__file__).parents[1]), str(Path(kit.__file__).parent)]}
import kernels_kit as kit
print(all(kit.results(case, case.tensors())["out"].isfinite().all() for case in kit.ONE_OF_EACH))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
