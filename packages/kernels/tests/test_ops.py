"""What the public operations refuse, and what holds on every torch path."""

import re
import subprocess
import sys
from pathlib import Path

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from kernels_worker import slow_except

import psvit_kernels

TEMPORAL, SPATIAL, SPACETIME, MERGE, UNMERGE = kit.ONE_OF_EACH
ones = torch.ones
EVERY_PATH = [*kit.BY_PATH.values(), *kit.ONE_OF_EACH[3:]]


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
        (TEMPORAL, {"causal": "no"}, ValueError, "causal must be True or False; got 'no'"),
        (TEMPORAL, {"scale": 0}, ValueError, "a positive number"),
        (TEMPORAL, {"scale": torch.nan}, ValueError, "got nan"),
        (TEMPORAL, {"scale": torch.inf}, ValueError, "got inf"),
        (TEMPORAL, {"scale": ones(())}, ValueError, "multiply q by a learned one"),
        (SPATIAL, {"registers_first": 1}, ValueError, "True or False; got 1"),
        (MERGE, {"registers_first": None}, ValueError, "True or False; got None"),
        (UNMERGE, {"registers_first": 4}, ValueError, "True or False; got 4"),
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


def test_explain_takes_only_the_operations():
    with pytest.raises(ValueError, match="one of the functions temporal_attention"):
        psvit_kernels.explain(torch.relu, ones(1))


@pytest.mark.slow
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


def test_no_module_outside_the_triton_backend_imports_it():
    source = Path(psvit_kernels.__file__).parent
    for path in set(source.glob("*.py")) - set(source.glob("triton_*.py")):
        assert not re.search(r"^(from|import) .*triton", path.read_text(), re.MULTILINE), path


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


@pytest.mark.parametrize("case", slow_except([*EVERY_PATH, *kit.WITH_OPTIONS], 1, 6), ids=str)
def test_compiles_to_one_graph(case):
    properties.assert_compiles(case, "auto")


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 3])
def test_the_frame_count_may_be_dynamic(window):
    properties.assert_compiles(kit.temporal((2, 5, 3, 2, 8), window=window), "auto", dynamic=True)


@pytest.mark.very_slow
@pytest.mark.parametrize("case", [*EVERY_PATH, *kit.WITH_OPTIONS], ids=str)
def test_compiles_with_inductor_and_with_dynamic_shapes(case):
    properties.assert_compiles(case, "auto", "inductor")
    properties.assert_compiles(case, "auto", dynamic=True)
