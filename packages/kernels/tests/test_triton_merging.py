"""The merging kernels, run by Triton's interpreter and compiled for GPUs with none present."""

import itertools

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from kernels_worker import compiling, interpreted, slow_except

DTYPES = torch.float16, torch.float32  # the interpreter cannot compute in bfloat16
SMALL = MERGE, UNMERGE = kit.ONE_OF_EACH[3:]


@pytest.mark.parametrize("dtype", slow_except(DTYPES, 0), ids=str)
@pytest.mark.parametrize("case", slow_except(kit.MERGES, 1, 3), ids=str)
@interpreted
def test_output_and_gradients_match_float64_between_guard_bands(case, dtype):
    assert kit.check(case, "triton", dtype) <= 2


@pytest.mark.very_slow
@pytest.mark.parametrize(
    "case",
    [
        kit.merge((2, 5, 68, 48), (8, 8)),
        kit.merge((1, 2, 4, 512), (2, 2)),
    ],
    ids=str,
)
@interpreted
def test_larger_shapes(case):
    assert max(kit.check(case, "triton", dtype) for dtype in DTYPES) <= 2


@pytest.mark.parametrize("case", slow_except(SMALL, 0), ids=str)
@interpreted
def test_a_gradient_with_zero_strides_and_inputs_with_no_dense_axis(case):
    properties.assert_reads_any_strides(case)


@pytest.mark.parametrize("case", SMALL, ids=str)
@interpreted
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(case):
    properties.assert_takes_an_empty_batch(case)


@pytest.mark.parametrize("axis", slow_except([0, 1, 2], 0))
@pytest.mark.parametrize(
    "case",
    slow_except([kit.merge((3, 3, 4, 16), (2, 2)), kit.unmerge((3, 3, 3, 16), (1, 3))], 0),
    ids=str,
)
@interpreted
def test_offsets_past_two_to_the_31_do_not_wrap(case, axis):
    properties.assert_offsets_do_not_wrap(case, axis)


@pytest.mark.parametrize("case", slow_except(SMALL, 0), ids=str)
@interpreted
def test_autocast(case):
    properties.assert_autocasts(case, "triton", torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("case", SMALL, ids=str)
@interpreted
def test_compiles_to_one_graph(case):
    properties.assert_compiles(case, "triton")


@pytest.mark.very_slow
@pytest.mark.parametrize("case", SMALL, ids=str)
@interpreted
def test_compiles_with_inductor_and_with_dynamic_shapes(case):
    properties.assert_compiles(case, "triton", "inductor")
    properties.assert_compiles(case, "triton", dynamic=True)


@pytest.mark.parametrize("architecture", slow_except([80, 90], 0))
@pytest.mark.parametrize("dtype", slow_except([torch.bfloat16, *DTYPES], 0), ids=str)
@pytest.mark.parametrize(
    "kernel", slow_except(list(itertools.product(["merge", "unmerge"], [1, 0])), 0), ids=str
)
@compiling
def test_a_kernel_fits_is_vectorised_and_does_not_spill(kernel, dtype, architecture):
    properties.assert_fits_a_gpu(*kernel, dtype, architecture)


@interpreted
def test_the_norm_survives_a_large_mean():
    tensors = MERGE.tensors()
    tensors["x"] += 3000
    kit.worst(kit.error_ratios(MERGE, kit.fused(MERGE), tensors))


@pytest.mark.very_slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["merge", "unmerge"])
@compiling
def test_merging_float32_tokens_under_autocast_compiles_as_well(name, architecture):
    import compile_table

    case = compile_table.cases(128)[name]
    for step in compile_table.meta_passes(case, torch.bfloat16, tokens_dtype=torch.float32):
        usage = compile_table.usage(step.launch, architecture)
        assert usage.faults() == [], usage


@pytest.mark.slow
@interpreted
def test_the_operators_pass_opcheck():
    from psvit_kernels.triton_merging import merge_op, unmerge_op

    merged, unmerged = list(MERGE.tensors().values()), list(UNMERGE.tensors().values())
    properties.assert_passes_opcheck(merge_op, *merged[:3], (1, 2), 1e-5, True)
    properties.assert_passes_opcheck(unmerge_op, *unmerged, (1, 2), True)
    properties.assert_passes_opcheck(unmerge_op, *unmerged[:3], None, None, (1, 2), False)
