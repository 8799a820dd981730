"""Cases, guard bands and the accuracy rule. The GPU script checks a device with the same ones."""

import contextlib
import functools
from dataclasses import dataclass, field

import torch
from torch.nn import functional

import psvit_kernels
from psvit_kernels import pattern, torch_attention

GUARD = 256  # elements of NaN on each side of a guarded tensor


@dataclass(frozen=True)
class Case:
    """One call. `shape` is k's or x's; `without` names optional tensors to leave out."""

    operation: str
    shape: tuple[int, ...]
    options: dict = field(default_factory=dict)
    q_frames: int | None = None
    without: tuple[str, ...] = ()

    def __str__(self):
        words = [self.operation.replace("_attention", ""), "x".join(map(str, self.shape))]
        words += [f"{name}={value}".replace(" ", "") for name, value in self.options.items()]
        words += [f"q_frames={self.q_frames}"] * bool(self.q_frames) + ["bare"] * bool(self.without)
        return " ".join(words)

    @property
    def function(self):
        return getattr(psvit_kernels, self.operation)

    @property
    def is_attention(self):
        return self.operation.endswith("attention")

    @property
    def family(self):
        return "attention" if self.is_attention else "merging"

    @property
    def pattern(self):
        options = {name: value for name, value in self.options.items() if name != "scale"}
        if self.operation == "temporal_attention":
            return pattern.temporal_pattern(**options)
        if self.operation == "spatial_attention":
            return pattern.spatial_pattern(self.shape[2], **options)
        return pattern.spacetime_pattern(self.shape[2], **options)

    @property
    def scale(self):
        return self.options.get("scale")

    def __call__(self, tensors, backend="auto"):
        return self.function(**tensors, **self.options, backend=backend)

    def tensors(self, dtype=torch.float32, device="cpu", seed=0):
        """Random arguments. q, k and v are views of one fused tensor."""
        generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

        def draw(*shape):
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        if self.is_attention:
            q, k, v = draw(*self.shape[:3], 3, *self.shape[3:]).unbind(3)
            return {"q": q[:, -(self.q_frames or self.shape[1]) :], "k": k, "v": v}
        batch, frames, tokens, width = self.shape
        made = {"x": draw(*self.shape)}
        if self.operation == "patch_merge":
            made |= {"weight": draw(width, 4 * width) * (4 * width) ** -0.5, "bias": draw(width)}
            made |= {"norm_weight": 1 + draw(4 * width) / 4, "norm_bias": draw(4 * width)}
        else:
            rows, cols = self.options["grid"]
            made |= {"weight": draw(4 * width, width) * width**-0.5, "bias": draw(4 * width)}
            made["skip"] = draw(batch, frames, tokens + 3 * rows * cols, width)
            made["blend"] = draw(width).sigmoid()
        return {name: tensor for name, tensor in made.items() if name not in self.without}


def temporal(shape, q_frames=None, **options):
    return Case("temporal_attention", shape, options, q_frames)


def spatial(shape, grid, radius=None, q_frames=None, **options):
    return Case("spatial_attention", shape, {"grid": grid, "radius": radius, **options}, q_frames)


def spacetime(shape, grid, radius, q_frames=None, **options):
    return Case("spacetime_attention", shape, {"grid": grid, "radius": radius, **options}, q_frames)


def merge(shape, grid, bare=False, **options):
    without = ("bias", "norm_weight", "norm_bias") * bare
    return Case("patch_merge", shape, {"grid": grid, **options}, None, without)


def unmerge(shape, grid, bare=False, **options):
    without = ("bias", "skip", "blend") * bare
    return Case("patch_unmerge", shape, {"grid": grid, **options}, None, without)


# Small enough for Triton's interpreter: each is a few dozen programs.
CASES = [
    temporal((2, 12, 2, 2, 64)),
    temporal((1, 1, 2, 1, 16)),
    temporal((1, 7, 3, 1, 24), window=3),
    temporal((1, 32, 1, 2, 128), window=20),
    temporal((1, 71, 1, 1, 16), window=5),
    temporal((2, 37, 1, 1, 32), q_frames=3),
    temporal((1, 9, 2, 2, 32), q_frames=1, window=4),
    spatial((1, 1, 68, 2, 32), (8, 8), 1),
    spatial((2, 1, 38, 1, 24), (5, 7), 2),
    spatial((1, 3, 35, 1, 16), (1, 35), 1, q_frames=1),
    spatial((1, 1, 57, 1, 16), (11, 2), 0),
    spatial((1, 2, 20, 1, 128), (4, 4)),
    spatial((1, 1, 71, 1, 16), (7, 10)),
    spacetime((1, 2, 20, 1, 64), (4, 4), 1),
    spacetime((1, 4, 47, 1, 16), (9, 5), 1, q_frames=2, window=2),
    spacetime((2, 3, 6, 1, 40), (2, 3), 5, q_frames=1),
    spacetime((1, 4, 19, 1, 16), (3, 6), None, window=3),
    merge((2, 2, 20, 64), (4, 4)),
    merge((1, 3, 60, 21), (6, 10), bare=True),
    merge((1, 1, 13, 136), (2, 6)),
    unmerge((2, 2, 8, 64), (2, 2)),
    unmerge((1, 3, 15, 21), (3, 5), bare=True),
    unmerge((1, 3, 16, 136), (5, 3)),
    temporal((1, 7, 2, 1, 24), causal=False, scale=0.4),
    temporal((1, 13, 1, 2, 16), q_frames=6, window=5, causal=False),
    temporal((1, 71, 1, 1, 16), window=20, causal=False, scale=0.1),
    temporal((1, 37, 1, 1, 32), q_frames=3, causal=False),
    spatial((1, 1, 38, 1, 24), (5, 7), 1, registers_first=True, scale=0.1),
    spatial((1, 1, 57, 1, 16), (11, 2), 2, registers_first=True),
    spacetime((1, 3, 13, 1, 16), (4, 3), 1, causal=False, registers_first=True, scale=0.5),
    spacetime((1, 5, 22, 1, 16), (4, 5), 1, 3, window=2, causal=False, registers_first=True),
    spacetime((1, 4, 7, 1, 16), (2, 3), None, window=2, causal=False, scale=1),
    merge((2, 2, 11, 24), (2, 4), registers_first=True),
    unmerge((2, 2, 5, 24), (1, 2), registers_first=True),
]
ATTENTIONS = [case for case in CASES if case.is_attention]
MERGES = [case for case in CASES if not case.is_attention]
ONE_OF_EACH = [
    temporal((1, 5, 2, 1, 16), window=3),
    spatial((1, 1, 14, 1, 16), (3, 4), 1),
    spacetime((1, 2, 13, 1, 16), (4, 3), 1),
    merge((1, 2, 9, 16), (2, 4)),
    unmerge((1, 2, 3, 16), (1, 2)),
]
WITH_OPTIONS = [
    temporal((1, 5, 2, 1, 16), window=3, causal=False, scale=0.4),
    spacetime((1, 2, 13, 1, 16), (4, 3), 1, causal=False, registers_first=True, scale=4.0),
    unmerge((1, 2, 3, 16), (1, 2), registers_first=True),
]
# A case that `auto` sends down each kind of CPU path, with gradients or without.
BY_PATH = {
    "sdpa": spatial((2, 2, 14, 2, 8), (3, 4), 1),
    "chunked": temporal((128, 8, 4, 4, 8), window=3),
    "one frame": temporal((2, 5, 7, 2, 8), q_frames=1, window=3),
    "tiles 4x4": spatial((1, 2, 381, 3, 32), (19, 20), 1),
    "tiles 2x2": spacetime((2, 3, 145, 3, 16), (12, 12), 1, window=2),
}


def fused(case):
    return functools.partial(case, backend="triton")


def forced(path, case, tensors):
    """Attention by one of the torch paths, whichever `auto` would take."""
    q, k, v = tensors.values()
    seen = case.pattern.frames_seen(q.shape[1], k.shape[1])
    if seen < k.shape[1]:  # since even a whole slice costs a copy in the backward pass
        k, v = k[:, -seen:], v[:, -seen:]
    return torch_attention.run(path, q, k, v, case.pattern, case.scale)


def paths(case):
    """Every torch path that can serve the case."""
    decodes = case.pattern.is_temporal and case.q_frames == 1
    tiles = torch_attention.TILES if case.pattern.patches else []
    return ["sdpa", "chunked", *tiles, *["one frame"] * decodes]


def guarded(tensor):
    """A copy with NaN before and after every clip, frame, token and row."""
    if tensor.ndim < 3:
        return functional.pad(tensor.flatten(), (GUARD, GUARD), value=torch.nan)[
            GUARD:-GUARD
        ].view_as(tensor)
    padded = functional.pad(tensor, (16, 16) + (1, 1) * (tensor.ndim - 1), value=torch.nan)
    return padded[(slice(1, -1),) * (tensor.ndim - 1) + (slice(16, -16),)]


@contextlib.contextmanager
def poisoned_outputs():
    """`new_empty` gives NaN between guard bands: gaps show, and so do writes out of bounds."""
    buffers, original = [], torch.Tensor.new_empty

    def new_empty(self, *size, **options):
        like = original(self, *size, **options)
        if not like.is_floating_point():
            return like
        buffers.append(like.new_full((like.numel() + 2 * GUARD,), torch.nan))
        return buffers[-1].data[GUARD:-GUARD].view(like.shape).detach()

    torch.Tensor.new_empty = new_empty
    try:
        yield buffers
    finally:
        del torch.Tensor.new_empty
    for buffer in buffers:
        assert torch.cat([buffer[:GUARD], buffer[-GUARD:]]).isnan().all(), "a write out of bounds"


def results(function, tensors, grad=None):
    """The output and every gradient, by name. `grad=None` is what `.sum().backward()` passes."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    out = function(leaves)
    grad = out.new_ones(()).expand_as(out) if grad is None else grad.to(out.dtype)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def error_ratios(case, function, tensors, summed=False):
    """For the output and each gradient: error against float64, over plain torch's in that dtype.

    Errors are root mean squares. Plain torch can be exact by luck (with one key in sight, say), so
    its error counts as at least a quarter of the dtype's epsilon, at the values' scale or at 1.
    """

    def reference(given):
        return case(given, "reference")

    doubles = {name: tensor.double() for name, tensor in tensors.items()}
    like = reference(tensors)
    noise = torch.randn(like.shape, generator=torch.Generator().manual_seed(1))
    grad = None if summed else noise.to(like)
    exact, plain = results(reference, doubles, grad), results(reference, tensors, grad)
    with poisoned_outputs():
        banded = {name: guarded(tensor) for name, tensor in tensors.items()}
        got = results(function, banded, None if summed else guarded(grad))
    ratios = {}
    for name, wanted in exact.items():
        assert (got[name].shape, got[name].dtype) == (plain[name].shape, plain[name].dtype), name
        floor = (
            torch.finfo(like.dtype).eps / 4 * max(_rms(wanted), 1.0 if _rms(wanted) < 1e-9 else 0)
        )
        ratios[name] = _rms(got[name] - wanted) / max(_rms(plain[name] - wanted), floor)
    return ratios


def check(case, backend, dtype=torch.float32, device="cpu", summed=False):
    """Raises unless every error is at most twice plain torch's. Returns the worst ratio."""
    tensors = case.tensors(dtype, device)
    return worst(error_ratios(case, lambda given: case(given, backend), tensors, summed))


def worst(ratios):
    assert all(ratio <= 2 for ratio in ratios.values()), f"error over plain torch's: {ratios}"
    return max(ratios.values())


def _rms(tensor):
    return tensor.double().square().mean().sqrt().item()
