"""The kernels' stages of `gpu.py`. Each takes a `Run` and yields (name, job) pairs."""

import functools
import math
import os
import statistics
import time

import kernels_kit as kit
import kernels_launches
import kernels_peers
import torch

from psvit_kernels import explain

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FINE, MIDDLE, COARSE = (16, 16), (8, 8), (4, 4)
# psvit's `small` (head width 64) and `medium` (128), the likeliest to matter first.
MODEL = [
    case
    for width in (64, 128)
    for case in (
        kit.temporal((32, 12, 260, 12, width)),
        kit.spatial((32, 12, 260, 12, width), FINE, 1),
        kit.spatial((32, 12, 20, 12, width), COARSE),
        kit.merge((32, 12, 260, 512), FINE)
        if width == 64
        else kit.merge((32, 12, 68, 512), MIDDLE),
        kit.temporal((32, 12, 20, 12, width)),
        kit.spatial((32, 12, 68, 12, width), MIDDLE, 1),
        kit.spacetime((32, 12, 20, 12, width), COARSE, 1),
    )
] + [kit.unmerge((32, 12, 68, 512), MIDDLE)]
REHEARSED = [kit.temporal((1, 3, 1, 1, 16)), kit.merge((1, 1, 5, 16), (2, 2))]


def _mend_interpreter():
    """Triton 3.6's calls int() on an array of one value, which NumPy refuses since 2.4."""
    from triton.runtime import interpreter

    def patch(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


if os.environ.get("TRITON_INTERPRET") == "1":
    _mend_interpreter()


def correctness(run):
    """The test suite's cases, with every option, against float64 and between guard bands."""
    for dtype in DTYPES[1:2] if run.is_rehearsal else DTYPES:
        for case in _cases(run, kit.CASES, rehearsed=kit.WITH_OPTIONS[::2]):
            yield f"{case} {dtype}", functools.partial(_check, case, dtype, run.device)


def limits(run):
    """Batches that need more than 65,535 programs, with more than 2**31 elements in a tensor."""
    for case in _cases(run, [*MODEL[:2], MODEL[3], MODEL[-1]]):
        elements = math.prod(case.shape[1:]) * (4 if case.operation == "patch_unmerge" else 1)
        clips = 3 if run.is_rehearsal else math.ceil(1.25 * 2**31 / elements)
        large = kit.Case(case.operation, (clips, *case.shape[1:]), case.options)
        yield str(large), functools.partial(_check_ends, large, run)


def warm_up(run):
    """Fills the compilers' caches from several processes, so that the timings need not wait."""
    for case in _cases(run, MODEL):
        yield str(case), functools.partial(_compile_contenders, case, run)


def timings(run):
    for case in _cases(run, MODEL):
        yield str(case), functools.partial(_compare, case, run)


def tuning(run):
    for case in _cases(run, [MODEL[i] for i in (0, 1, 3, 7, 8, 6, -1)]):
        yield str(case), functools.partial(_sweep, case, run)


def milliseconds(step, run):
    """The median of five bursts of about 20 ms, in which launches overlap as in a model."""

    def burst(calls):
        if not run.is_rehearsal:
            torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            step()
        if not run.is_rehearsal:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3 / calls

    if run.is_rehearsal:
        return burst(1)
    burst(2)
    calls = math.ceil(20 / burst(2))
    return statistics.median(burst(calls) for _ in range(5))


def peak_megabytes(step, run):
    """On top of what is held before the step."""
    if run.is_rehearsal:
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def peak_bandwidth(run):
    """Bytes a second, from the memory's clock and bus width."""
    if run.is_rehearsal:
        return math.inf
    from triton.runtime import driver

    device = driver.active.utils.get_device_properties(torch.cuda.current_device())
    return 2 * device["mem_clock_rate"] * 1e3 * device["mem_bus_width"] / 8


def _cases(run, cases, rehearsed=REHEARSED):
    cases = rehearsed if run.is_rehearsal else cases
    return [case for case in cases if case.family in run.operations]


def _tensors(case, run):
    dtype = torch.float16 if run.is_rehearsal else torch.bfloat16
    return case.tensors(dtype, run.device)


def _check(case, dtype, device):
    return {"error over plain torch's": kit.check(case, "triton", dtype, device)}


def _check_ends(case, run):
    """The first and last clips of a huge batch must match a run on those two alone."""
    tensors = _tensors(case, run)
    kernel = functools.partial(case, backend="triton")
    grad = torch.randn_like(kernel(tensors))
    whole = kit.results(kernel, tensors, grad)
    ends = {name: x[[0, -1]] if x.ndim > 2 else x for name, x in tensors.items()}
    for name, wanted in kit.results(kernel, ends, grad[[0, -1]]).items():
        if wanted.ndim > 2:
            error = _relative_error(whole[name][[0, -1]], wanted)
            assert error < 1e-2, f"{name} differs by {error:.2g} in the large batch"
    return {"elements": max(x.numel() for x in whole.values())}


def _relative_error(got, wanted):
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()


def _contenders(case, run):
    torch.compiler.reset()
    peers = kernels_peers.gpu_peers(case, run.device)
    if run.is_rehearsal:
        peers = {name: peer for name, peer in peers.items() if not _is_compiled(name)}
    return {"auto": case, "triton": functools.partial(case, backend="triton"), **peers}


def _is_compiled(name):
    return name in ("FlexAttention", "compiled torch")


def _compile_contenders(case, run):
    tensors, refused = _tensors(case, run), {}
    for name, function in _contenders(case, run).items():
        if name in ("auto", "triton") or _is_compiled(name):
            try:
                grad = torch.randn_like(case(tensors, "triton"))
                kit.results(function, tensors, grad)
            except Exception as error:
                refused[name] = repr(error)[:300]
    return {"refused": refused}


def _compare(case, run):
    """A peer that refuses the shape is recorded with its message. Ours may not refuse."""
    tensors = {name: tensor.requires_grad_() for name, tensor in _tensors(case, run).items()}
    wanted = case(tensors, "torch").detach()
    grad, measured, refused = torch.randn_like(wanted), {}, {}
    for name, function in _contenders(case, run).items():

        def both(function=function):
            torch.autograd.grad(function(tensors), list(tensors.values()), grad)

        try:
            error = _relative_error(function(tensors).detach(), wanted)
            assert error < 2e-2, f"{name} differs from the torch path by {error:.2g}"
            measured[name] = {
                "forward ms": milliseconds(functools.partial(function, tensors), run),
                "ms": milliseconds(both, run),
                "peak MB": peak_megabytes(both, run),
            }
        except Exception as error:
            if name in ("auto", "triton"):
                raise
            refused[name] = repr(error)[:300]
    ours, peers = measured["auto"], measured.keys() - {"auto", "triton"}
    best = min(peers, key=lambda name: measured[name]["ms"])
    best_forward = min(measured[name]["forward ms"] for name in peers)
    least = sum(
        step.least_bytes
        for step in kernels_launches.passes(case, case.tensors(wanted.dtype, "meta"))
    )
    return {
        "auto takes": explain(case.function, **tensors, **case.options).backend,
        **ours,
        "best peer": best,
        # SDPA's back ends refuse many a mask, but without this one the comparison is not whole.
        "compiled peer ms": next((measured[x]["ms"] for x in peers if _is_compiled(x)), "refused"),
        "its peak MB": measured[best]["peak MB"],
        "speed-up": measured[best]["ms"] / ours["ms"],
        "forward speed-up": best_forward / ours["forward ms"],
        "GB/s": least / ours["ms"] / 1e6,
        "share of bandwidth": least / ours["ms"] * 1e3 / peak_bandwidth(run),
        "all": measured,
        "refused": refused,
    }


def _sweep(case, run):
    """Bare launches under other configurations. The first, None, is the shipped one."""
    from triton.runtime.errors import OutOfResources

    tensors, times, too_large = _tensors(case, run), {"forward": {}, "backward": {}}, []
    candidates = kernels_launches.benchmark_of(case).candidates(case)
    for config in [None, *candidates[: 1 if run.is_rehearsal else None]]:
        steps = kernels_launches.passes(case, tensors, config)
        try:
            for taken, step in zip(times.values(), steps, strict=True):
                if str(step.launch.config) not in taken:
                    taken[str(step.launch.config)] = milliseconds(step.launch.run, run)
        except OutOfResources:
            too_large.append(str(config))
    result = {"all": times, "too large": too_large}
    for direction, taken in times.items():
        best = min(taken, key=taken.get)
        shipped = next(iter(taken.values()))
        result |= {f"best {direction}": best, f"{direction} gain": shipped / taken[best]}
    return result
