"""The Triton kernels, run by Triton's interpreter. It cannot compute in bfloat16."""

import functools
import itertools
from unittest import mock

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from kernels_worker import interpreted

from psvit_kernels.fused import attention, merging

DTYPES = torch.float16, torch.float32
TEMPORAL, SPATIAL, SPACETIME, MERGE, UNMERGE = kit.ONE_OF_EACH
# float32 has smaller tiles, so more programs: by default it runs on a quarter of the cases.
MATRIX = [
    pytest.param(
        case, dtype, marks=[pytest.mark.very_slow] * (dtype == DTYPES[1] and index % 4 != 2)
    )
    for (index, case), dtype in itertools.product(enumerate(kit.CASES), DTYPES)
]


def fused(case):
    return functools.partial(case, backend="triton")


@pytest.mark.parametrize(("case", "dtype"), MATRIX, ids=str)
@interpreted
def test_output_and_gradients_match_float64_between_guard_bands(case, dtype):
    assert kit.check(case, "triton", dtype) <= 2


@pytest.mark.very_slow
@pytest.mark.parametrize(
    "case",
    [
        kit.temporal((1, 33, 2, 2, 96), window=32),
        kit.temporal((1, 100, 1, 1, 16), q_frames=50, window=40),
        kit.spatial((1, 1, 260, 1, 64), (16, 16), 1),
        kit.spatial((1, 1, 200, 1, 16), (9, 13), 3),
        kit.spatial((1, 1, 70, 1, 16), (70, 1), 1),
        kit.spacetime((1, 3, 140, 1, 16), (10, 7), 2, window=2),
        kit.spacetime((1, 2, 30, 1, 128), (5, 5), 1, window=1),
        kit.merge((2, 5, 68, 48), (8, 8)),
        kit.merge((1, 2, 4, 512), (2, 2)),
    ],
    ids=str,
)
@interpreted
def test_larger_shapes(case):
    assert max(kit.check(case, "triton", dtype) for dtype in DTYPES) <= 2


@pytest.mark.parametrize("case", [TEMPORAL, kit.temporal((1, 35, 1, 1, 16)), SPACETIME], ids=str)
@interpreted
def test_a_future_frame_changes_no_earlier_output(case):
    properties.assert_causal(case, fused(case))


@pytest.mark.parametrize("case", kit.ONE_OF_EACH, ids=str)
@interpreted
def test_a_gradient_with_zero_strides_and_inputs_with_no_dense_axis(case):
    ratios = kit.error_ratios(
        case, lambda given: fused(case)(properties.awkward_views(given)), case.tensors(), True
    )
    # A sum's gradient cancels, so its rounding varies more by CPU. A wrong stride gives millions.
    assert all(ratio <= 8 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("case", kit.ONE_OF_EACH, ids=str)
@interpreted
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(case):
    tensors = {name: x[:0] if x.ndim > 2 else x for name, x in case.tensors().items()}
    wanted = kit.results(functools.partial(case, backend="reference"), tensors)
    torch.testing.assert_close(kit.results(fused(case), tensors), wanted)


@pytest.mark.parametrize("case", kit.ONE_OF_EACH[:3], ids=str)
@interpreted
def test_few_tokens_with_very_negative_scores_give_no_nan_in_half_precision(case):
    """A padded key scores 0, and exp(0 - top score) overflows unless it is masked."""
    tensors = case.tensors(torch.float16)
    tensors |= {"q": tensors["q"] + 8, "k": tensors["k"] - 8}
    kit.worst(kit.error_ratios(case, fused(case), tensors))


@interpreted
def test_rows_that_see_nothing_in_a_block_give_no_nan():
    """The last row of patches sees no key in its tile's first block, and spare slots none ever."""
    assert kit.check(kit.spatial((1, 1, 24, 1, 16), (6, 4), 1), "triton") <= 2
    assert kit.check(kit.temporal((1, 70, 1, 1, 16), window=2), "triton", torch.float16) <= 2


@interpreted
def test_the_norm_survives_a_large_mean():
    tensors = MERGE.tensors()
    tensors["x"] += 3000
    kit.worst(kit.error_ratios(MERGE, fused(MERGE), tensors))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    "case",
    [
        kit.temporal((3, 3, 3, 1, 16)),
        pytest.param(kit.spacetime((3, 3, 3, 1, 16), (1, 3), 1), marks=pytest.mark.very_slow),
        kit.merge((3, 3, 4, 16), (2, 2)),
        kit.unmerge((3, 3, 3, 16), (1, 3)),
    ],
    ids=lambda case: case.operation,
)
@interpreted
def test_offsets_past_two_to_the_31_do_not_wrap(case, axis):
    """Each stride fits int32 and the last offset does not. Untouched pages take no memory."""
    tensors, spread = case.tensors(torch.float16), {}
    for name, tensor in tensors.items():
        if tensor.ndim > 2:
            strides = list(tensor.contiguous().stride())
            strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 16
            spread[name] = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype)
            spread[name].copy_(tensor)
    got, wanted = kit.results(fused(case), tensors | spread), kit.results(fused(case), tensors)
    torch.testing.assert_close(got, wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("case", "programs_a_clip"),
    [(kit.temporal((1, 2, 1, 1, 16)), 1), (kit.spacetime((1, 2, 2, 1, 16), (1, 2), 1), 2)],
    ids=["temporal", "spacetime"],
)
@interpreted
def test_programs_past_65535_serve_the_last_clip(case, programs_a_clip):
    """Interpreting them all would take an hour, so only the last clip's programs run."""
    from triton.runtime import interpreter

    from psvit_kernels.fused.launch import Launch

    clips, run, builder = 70_000, Launch.run, interpreter.interpreter_builder
    program_id, skipped = builder.create_get_program_id, (clips - 1) * programs_a_clip

    def shifted(axis):
        assert axis == 0, "only the first axis of a grid may pass 65,535"
        handle = program_id(axis)
        handle.data += skipped
        return handle

    tensors = case.tensors()
    batch = {name: x.expand(clips, *x.shape[1:]) for name, x in tensors.items()}
    with (
        kit.poisoned_outputs(),
        mock.patch.object(builder, "create_get_program_id", shifted),
        mock.patch.object(
            Launch, "run", lambda it: run(it._replace(programs=it.programs - skipped))
        ),
    ):
        got = kit.results(fused(case), batch)
    for name, wanted in kit.results(case, tensors).items():
        torch.testing.assert_close(got[name][-1:], wanted)
        assert got[name][:-1].isnan().all(), name


@interpreted
def test_strided_views_are_read_in_place_and_no_scores_are_kept():
    from psvit_kernels.fused.launch import Launch

    tensors = {name: x.requires_grad_() for name, x in SPACETIME.tensors().items()}
    with mock.patch.object(Launch, "run", autospec=True) as run:
        out = fused(SPACETIME)(tensors)
    read = [given[0].data_ptr() for given in run.call_args.args[0].arguments[:3]]
    assert read == [x.data_ptr() for x in tensors.values()]
    assert [x.shape for x in out.grad_fn.saved_tensors] == [out.shape] * 4 + [(*out.shape[:-1], 2)]


@pytest.mark.parametrize("case", kit.ONE_OF_EACH, ids=str)
@interpreted
def test_autocast(case):
    properties.assert_autocasts(case, "triton", torch.float16)


@pytest.mark.parametrize("case", [TEMPORAL, MERGE, UNMERGE], ids=str)
@interpreted
def test_compiles_to_one_graph(case):
    properties.assert_compiles(case, "triton")


@pytest.mark.very_slow
@pytest.mark.parametrize("case", kit.ONE_OF_EACH, ids=str)
@interpreted
def test_compiles_with_inductor_and_with_dynamic_shapes(case):
    properties.assert_compiles(case, "triton", "inductor")
    properties.assert_compiles(case, "triton", dynamic=True)


@pytest.mark.parametrize("name", ["attention", "merge", "unmerge", "bare unmerge"])
@interpreted
def test_the_operators_pass_opcheck(name):
    def leaves(case):
        return [tensor.clone().requires_grad_() for tensor in case.tensors().values()]

    operator, arguments = {
        "attention": (attention.forward_op, (*leaves(TEMPORAL), TEMPORAL.pattern.encode())),
        "merge": (merging.merge_op, (*leaves(MERGE)[:3], (1, 2), 1e-5)),
        "unmerge": (merging.unmerge_op, (*leaves(UNMERGE), (1, 2))),
        "bare unmerge": (merging.unmerge_op, (*leaves(UNMERGE)[:3], None, None, (1, 2))),
    }[name]
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@interpreted
def test_what_the_kernels_cannot_do_is_refused():
    with pytest.raises(RuntimeError, match="bfloat16 wrongly"):
        fused(TEMPORAL)(TEMPORAL.tensors(torch.bfloat16))
    wide = kit.temporal((1, 2, 1, 1, 129))
    with pytest.raises(RuntimeError, match="widths up to 128, not 129"):
        fused(wide)(wide.tensors())
    with pytest.raises(RuntimeError, match=r"fewer than 2\*\*31 rows"):
        fused(TEMPORAL)(dict.fromkeys("qkv", torch.ones(16).expand(2**31, 1, 1, 1, 16)))
