"""The shipped configurations, compiled for real GPUs with none present."""

import itertools

import pytest
import torch
from kernels_worker import compiling

DTYPES = torch.bfloat16, torch.float16, torch.float32
# Between them these hold all seven kernels: (case, 0 for forward or 1 for backward).
KERNELS = [
    ("temporal, 12 frames", 1),
    ("local", 0),
    ("local", 1),
    ("merge", 0),
    ("merge", 1),
    ("unmerge", 0),
    ("unmerge", 1),
]
# By default every kernel meets every dtype, on one architecture or the other in turn.
MATRIX = [
    pytest.param(*kernel, dtype, architecture, marks=[pytest.mark.very_slow] * ((i + j) % 2))
    for i, (kernel, dtype) in enumerate(itertools.product(KERNELS, DTYPES))
    for j, architecture in enumerate((80, 90))
]


@pytest.mark.parametrize(("name", "direction", "dtype", "architecture"), MATRIX, ids=str)
@compiling
def test_a_kernel_fits_is_vectorised_and_does_not_spill(name, direction, dtype, architecture):
    import compile_table

    step = compile_table.meta_passes(compile_table.cases(64)[name], dtype)[direction]
    usage = compile_table.usage(step.launch, architecture)
    assert usage.faults() == [], usage
    has_products = direction == 0 or "merge" not in name
    assert usage.tensor_cores == (has_products and dtype != torch.float32), usage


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


@compiling
def test_a_bad_configuration_is_caught():
    import compile_table
    import kernels_kit as kit

    from psvit_kernels.fused.launch import Config

    case = kit.temporal((2, 12, 3, 1, 127))
    step = compile_table.meta_passes(case, torch.float16, Config(32, 16, 1))[0]
    usage = compile_table.usage(step.launch, 80)
    assert usage.faults() == ["spills", "is not vectorised"], usage
