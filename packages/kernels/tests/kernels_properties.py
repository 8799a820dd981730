"""Properties that every backend must have. `function` maps a case's tensors to its output."""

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


def awkward_views(tensors):
    """The same values, laid out with the axes reversed, so that no last axis is dense."""
    return {name: _reversed(_reversed(x).contiguous()) for name, x in tensors.items()}


def _reversed(tensor):
    return tensor.permute(*reversed(range(tensor.ndim)))
