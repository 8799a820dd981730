"""The reference backend and the weights, against oracles that share no code with them."""

import itertools

import kernels_kit as kit
import pytest
import torch
from torch.nn import functional

import psvit_kernels

SHAPE, GRID = (2, 4, 14, 2, 5), (3, 4)
ATTENTIONS = [
    kit.temporal(SHAPE),
    kit.temporal(SHAPE, q_frames=2, window=2),
    kit.spatial(SHAPE, GRID),
    kit.spatial(SHAPE, GRID, 0),
    kit.spatial(SHAPE, GRID, 1, q_frames=3),
    kit.spatial(SHAPE, GRID, 2),
    kit.spatial(SHAPE, GRID, 3),
    kit.spacetime(SHAPE, GRID, 0),
    kit.spacetime(SHAPE, GRID, 1),
    kit.spacetime(SHAPE, GRID, 1, window=1),
    kit.spacetime(SHAPE, GRID, 9, q_frames=1, window=3),
    kit.spacetime(SHAPE, GRID, None, window=2),
    kit.temporal(SHAPE, causal=False, scale=0.9),
    kit.temporal(SHAPE, q_frames=3, window=2, causal=False),
    kit.spatial(SHAPE, GRID, 1, registers_first=True, scale=0.1),
    kit.spacetime(SHAPE, GRID, 0, causal=False, registers_first=True),
    kit.spacetime(SHAPE, GRID, 1, window=3, causal=False, registers_first=True, scale=2),
    kit.spacetime(SHAPE, GRID, None, causal=False),
]


def in_sight(case, age, query, key):
    """The manual's table, in words."""
    if abs(age) >= (case.options.get("window") or 99):
        return False
    if age < 0 and case.options.get("causal", True):
        return False
    if case.options.get("registers_first"):
        query, key = ((token - 2) % 14 for token in (query, key))
    if case.operation == "temporal_attention":
        return query == key
    is_spatial, radius = case.operation == "spatial_attention", case.options["radius"]
    if is_spatial and age != 0:
        return False
    if radius is None:
        return True
    if max(query, key) >= GRID[0] * GRID[1]:
        return is_spatial or query == key
    return all(abs(a - b) <= radius for a, b in zip(divmod(query, 4), divmod(key, 4), strict=True))


def weights_by_loops(case, q, k):
    """(B, H, Tq, S, Tk, S)"""
    batch, frames, tokens, heads, width = k.shape
    weights = q.new_zeros(batch, heads, q.shape[1], tokens, frames, tokens)
    scale = case.options.get("scale", 1 / width**0.5)
    places = list(itertools.product(range(frames), range(tokens)))
    for t, s in itertools.product(range(q.shape[1]), range(tokens)):
        for u, r in places:
            if in_sight(case, t + frames - q.shape[1] - u, s, r):
                weights[:, :, t, s, u, r] = ((q[:, t, s] * k[:, u, r]).sum(-1) * scale).exp()
    return weights / weights.sum((-2, -1), keepdim=True)


@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_attention_and_its_weights_follow_the_manual(case):
    tensors = case.tensors(torch.float64)
    q, k, v = tensors.values()
    dense = weights_by_loops(case, q, k)
    wanted = torch.einsum("bhtsur,burhd->btshd", dense, v)
    torch.testing.assert_close(case(tensors, "reference"), wanted)
    torch.testing.assert_close(case(tensors), wanted)
    if case.operation == "temporal_attention":
        dense = torch.einsum("bhtsus->bshtu", dense)
    if case.operation == "spatial_attention":
        dense = torch.einsum("bhtstr->bthsr", dense[:, :, :, :, -q.shape[1] :])
    weights = getattr(psvit_kernels, f"{case.operation}_weights")(q, k, **case.options)
    torch.testing.assert_close(weights, dense)
    assert (weights == 0).equal(dense == 0)


def as_images(x, grid):
    return x[:, :, : grid[0] * grid[1]].flatten(0, 1).mT.unflatten(2, grid)


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_merging_is_a_strided_convolution_of_normalised_blocks(backend):
    case = kit.merge((2, 3, 26, 5), (4, 6))
    given = case.tensors(torch.float64)
    images = as_images(given["x"], (4, 6))

    def block_mean(values):
        means = functional.avg_pool2d(values.mean(1, keepdim=True), 2)
        return functional.interpolate(means, scale_factor=2)

    centred = images - block_mean(images)
    scale, shift = (
        given[name].view(2, 2, 5).permute(2, 0, 1).repeat(1, 2, 3)
        for name in ("norm_weight", "norm_bias")
    )
    normed = centred / (block_mean(centred**2) + 0.3).sqrt() * scale + shift
    filters = given["weight"].view(5, 2, 2, 5).permute(0, 3, 1, 2)
    out = case(given | {"eps": 0.3}, backend)
    wanted = functional.conv2d(normed, filters, given["bias"], stride=2)
    torch.testing.assert_close(as_images(out, (2, 3)), wanted)
    assert out[:, :, 6:].equal(given["x"][:, :, 24:])


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_unmerging_is_a_transposed_convolution_and_a_blend(backend):
    case = kit.unmerge((2, 3, 8, 5), (2, 3))
    given = case.tensors(torch.float64)
    filters = given["weight"].view(2, 2, 5, 5).permute(3, 2, 0, 1)
    fine = functional.conv_transpose2d(as_images(given["x"], (2, 3)), filters, stride=2)
    fine += given["bias"].view(2, 2, 5).permute(2, 0, 1).repeat(1, 2, 3)
    share, out = given["blend"][:, None, None], case(given, backend)
    wanted = (1 - share) * fine + share * as_images(given["skip"], (4, 6))
    torch.testing.assert_close(as_images(out, (4, 6)), wanted)
    assert out[:, :, 24:].equal(given["x"][:, :, 6:])


@pytest.mark.parametrize(
    "case", [kit.merge((2, 3, 26, 5), (4, 6)), kit.unmerge((2, 3, 8, 5), (2, 3))], ids=str
)
def test_merging_with_registers_first_only_moves_them(case):
    given = case.tensors(torch.float64)
    moved = {name: x.roll(2, 2) if x.ndim == 4 else x for name, x in given.items()}
    got = case(moved | {"registers_first": True}, "reference")
    torch.testing.assert_close(got, case(given, "reference").roll(2, 2))


def test_the_accuracy_rule_and_the_guard_bands_catch_faults():
    case = kit.temporal((1, 6, 3, 2, 16), window=3)

    def too_far_back(given):
        return psvit_kernels.temporal_attention(**given, window=4)

    def rounded(given):
        return case({name: tensor.half().float() for name, tensor in given.items()})

    def reads_past_a_row(given):
        v = given["v"]
        return case(given) + 0 * v.detach().as_strided(v.shape, v.stride(), v.storage_offset() + 1)

    def leaves_a_gap(given):
        return case(given) + 0 * given["q"].new_empty(1)

    def writes_past_the_end(given):
        given["q"].new_empty(4).as_strided((5,), (1,)).zero_()
        return case(given)

    kit.worst(kit.error_ratios(case, case, case.tensors()))
    for faulty in (too_far_back, rounded, reads_past_a_row, leaves_a_gap, writes_past_the_end):
        with pytest.raises(AssertionError, match=r"error over plain|out of bounds"):
            kit.worst(kit.error_ratios(case, faulty, case.tensors()))
