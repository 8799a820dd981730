"""Properties that every backend must have. `function` maps a case's tensors to its output."""

import functools

import kernels_kit as kit
import torch


def assert_causal(case, function):
    tensors = case.tensors()
    changed = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in changed.values():
        tensor[:, -1] = tensor[:, -1] * 1e3 + 7
    before, after = function(tensors), function(changed)
    assert before[:, :-1].equal(after[:, :-1]), "the last frame changed an earlier output"
    assert not before[:, -1].equal(after[:, -1]), "the last frame had no effect at all"


def assert_compiles(case, backend, compiler="aot_eager", dynamic=None):
    torch.compiler.reset()

    def eager(tensors):
        return case.function(**tensors, **case.options, backend=backend)

    compiled = torch.compile(eager, fullgraph=True, backend=compiler, dynamic=dynamic)
    tensors = case.tensors()
    grad = torch.randn_like(case(tensors, "reference"))
    torch.testing.assert_close(
        kit.results(compiled, tensors, grad), kit.results(eager, tensors, grad)
    )


def assert_autocasts(case, backend, dtype):
    """Attention gives the low precision and merging keeps x's. Gradients keep their tensor's."""
    tensors = case.tensors()
    exact = kit.results(lambda given: case(given, "reference"), tensors)
    with torch.autocast("cpu", dtype):
        got = kit.results(lambda given: case(given, backend), tensors)
    assert got["out"].dtype == (dtype if case.is_attention else torch.float32), got["out"].dtype
    for name, wanted in exact.items():
        error = (got[name] - wanted).norm() / wanted.norm()
        assert error < 4 * torch.finfo(dtype).eps, f"{name} is off by {error}"
        assert name == "out" or got[name].dtype == torch.float32, name
    rounding = (got["out"] - exact["out"]).norm() / exact["out"].norm()
    assert rounding > torch.finfo(dtype).eps / 100, "nothing ran in the low precision"


def assert_reads_any_strides(case):
    """A gradient with zero strides, and inputs with no dense axis."""
    kernel = kit.fused(case)
    ratios = kit.error_ratios(
        case, lambda given: kernel(awkward_views(given)), case.tensors(), True
    )
    # A sum's gradient cancels, so its rounding varies more by CPU. A wrong stride gives millions.
    assert all(ratio <= 8 for ratio in ratios.values()), ratios


def assert_takes_an_empty_batch(case):
    tensors = {name: x[:0] if x.ndim > 2 else x for name, x in case.tensors().items()}
    wanted = kit.results(functools.partial(case, backend="reference"), tensors)
    torch.testing.assert_close(kit.results(kit.fused(case), tensors), wanted)


def assert_offsets_do_not_wrap(case, axis):
    """Each stride fits int32 and the last offset does not. Untouched pages take no memory."""
    tensors, spread = case.tensors(torch.float16), {}
    for name, tensor in tensors.items():
        if tensor.ndim > 2:
            strides = list(tensor.contiguous().stride())
            strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 16
            spread[name] = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype)
            spread[name].copy_(tensor)
    got, wanted = (
        kit.results(kit.fused(case), tensors | spread),
        kit.results(kit.fused(case), tensors),
    )
    torch.testing.assert_close(got, wanted, rtol=2e-3, atol=2e-3)


def assert_passes_opcheck(operator, *arguments):
    leaves = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in arguments]
    assert set(torch.library.opcheck(operator, tuple(leaves)).values()) == {"SUCCESS"}


def assert_fits_a_gpu(name, direction, dtype, architecture):
    """One of `compile_table`'s cases, forward (0) or backward (1), compiled with no GPU present."""
    import compile_table

    step = compile_table.meta_passes(compile_table.cases(64)[name], dtype)[direction]
    usage = compile_table.usage(step.launch, architecture)
    assert usage.faults() == [], usage
    has_products = direction == 0 or "merge" not in name
    assert usage.tensor_cores == (has_products and dtype != torch.float32), usage


def awkward_views(tensors):
    """The same values, laid out with the axes reversed, so that no last axis is dense."""
    return {name: _reversed(_reversed(x).contiguous()) for name, x in tensors.items()}


def _reversed(tensor):
    return tensor.permute(*reversed(range(tensor.ndim)))
