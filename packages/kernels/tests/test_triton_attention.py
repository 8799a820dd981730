"""The attention kernels, run by Triton's interpreter and compiled for GPUs with none present."""

from unittest import mock

import kernels_kit as kit
import kernels_properties as properties
import pytest
import torch
from kernels_worker import compiling, interpreted, slow_except

DTYPES = torch.float16, torch.float32  # the interpreter cannot compute in bfloat16
SMALL = TEMPORAL, SPATIAL, SPACETIME = kit.ONE_OF_EACH[:3]


@pytest.mark.parametrize("dtype", slow_except(DTYPES, 0), ids=str)
@pytest.mark.parametrize("case", slow_except(kit.ATTENTIONS, 2, 5, 9, 15, 18), ids=str)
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


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    "case",
    [kit.temporal((3, 3, 3, 1, 16)), kit.spacetime((3, 3, 3, 1, 16), (1, 3), 1)],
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
@pytest.mark.parametrize("case", [*SMALL, kit.WITH_OPTIONS[1]], ids=str)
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
    "kernel", slow_except([("temporal, 12 frames", 1), ("local", 0), ("local", 1)], 0), ids=str
)
@compiling
def test_a_kernel_fits_is_vectorised_and_does_not_spill(kernel, dtype, architecture):
    properties.assert_fits_a_gpu(*kernel, dtype, architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("direction", [0, 1])
@pytest.mark.parametrize("name", ["temporal, all options", "local space-time, all options"])
@compiling
def test_the_options_compile_as_well(name, direction, architecture):
    properties.assert_fits_a_gpu(name, direction, torch.bfloat16, architecture)


@pytest.mark.parametrize(
    "case", slow_except([*SMALL, kit.temporal((1, 5, 2, 1, 16), causal=False)], 0), ids=str
)
@interpreted
def test_few_tokens_with_very_negative_scores_give_no_nan_in_half_precision(case):
    """A padded key scores 0, and exp(0 - top score) overflows unless it is masked."""
    tensors = case.tensors(torch.float16)
    tensors |= {"q": tensors["q"] + 8, "k": tensors["k"] - 8}
    kit.worst(kit.error_ratios(case, kit.fused(case), tensors))


@pytest.mark.slow
@interpreted
def test_rows_that_see_nothing_in_a_block_give_no_nan():
    """The last row of patches sees no key in its tile's first block, and spare slots none ever."""
    assert kit.check(kit.spatial((1, 1, 24, 1, 16), (6, 4), 1), "triton") <= 2
    assert kit.check(kit.temporal((1, 70, 1, 1, 16), window=2), "triton", torch.float16) <= 2


@pytest.mark.parametrize(
    "case", slow_except([TEMPORAL, kit.temporal((1, 35, 1, 1, 16)), SPACETIME], 0), ids=str
)
@interpreted
def test_a_future_frame_changes_no_earlier_output(case):
    properties.assert_causal(case, kit.fused(case))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "programs_a_clip"),
    [(kit.temporal((1, 2, 1, 1, 16)), 1), (kit.spacetime((1, 2, 2, 1, 16), (1, 2), 1), 2)],
    ids=["temporal", "spacetime"],
)
@interpreted
def test_programs_past_65535_serve_the_last_clip(case, programs_a_clip):
    """Interpreting them all would take an hour, so only the last clip's programs run."""
    from triton.runtime import interpreter

    from psvit_kernels.triton_launch import Launch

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
        got = kit.results(kit.fused(case), batch)
    for name, wanted in kit.results(case, tensors).items():
        torch.testing.assert_close(got[name][-1:], wanted)
        assert got[name][:-1].isnan().all(), name


@interpreted
def test_strided_views_are_read_in_place_and_no_scores_are_kept():
    from psvit_kernels.triton_launch import Launch

    tensors = {name: x.requires_grad_() for name, x in SPACETIME.tensors().items()}
    with mock.patch.object(Launch, "run", autospec=True) as run:
        out = kit.fused(SPACETIME)(tensors)
    read = [given[0].data_ptr() for given in run.call_args.args[0].arguments[:3]]
    assert read == [x.data_ptr() for x in tensors.values()]
    assert [x.shape for x in out.grad_fn.saved_tensors] == [out.shape] * 4 + [(*out.shape[:-1], 2)]


@pytest.mark.slow
@interpreted
def test_the_operator_passes_opcheck():
    from psvit_kernels.triton_attention import forward_op

    tensors = TEMPORAL.tensors().values()
    properties.assert_passes_opcheck(forward_op, *tensors, TEMPORAL.pattern.encode(), 0.3)


@pytest.mark.slow
@compiling
def test_a_bad_configuration_is_caught():
    import compile_table

    from psvit_kernels.triton_launch import Config

    case = kit.temporal((2, 12, 3, 1, 127))
    step = compile_table.meta_passes(case, torch.float16, Config(32, 16, 1))[0]
    usage = compile_table.usage(step.launch, 80)
    assert usage.faults() == ["spills", "is not vectorised"], usage
