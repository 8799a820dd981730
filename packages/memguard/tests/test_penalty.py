"""The penalty and the Goldfish mask against plain loops."""

import math

import pytest
import torch

import memguard


def naive_penalty(log_probs, base, mask, *, sizes, threshold, strength, two_sided, scale):
    total = torch.zeros((), dtype=torch.float64)
    for row in range(len(mask)):
        for n in sizes:
            for start in range(mask.shape[1] - n + 1):
                if not all(mask[row, start : start + n]):
                    continue
                p = math.prod(log_probs[row, start : start + n].exp())
                p0 = math.prod(base[row, start : start + n].exp())
                limit = threshold**n if scale == "log" else threshold
                gap = torch.log(p / max(p0, limit)) / n if scale == "log" else p - p0
                if p > limit and (two_sided or gap > 0):
                    total = total + strength * gap**2
    return total


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(("scale", "threshold"), [("probability", 0.1), ("log", 0.6), ("log", 0)])
@pytest.mark.parametrize("shape", [(4, 32), (1, 7)])
def test_value_and_gradient_equal_a_loop(shape, scale, threshold, two_sided):
    torch.manual_seed(0)
    log_probs, base = -0.8 * torch.rand(2, *shape, dtype=torch.float64)
    log_probs[0, :7] /= 4
    log_probs.requires_grad_()
    mask = torch.rand(shape) > 0.1
    mask[0, :5] = True
    options = {"sizes": (2, 4, 9), "threshold": threshold, "strength": 3.0}
    options |= {"two_sided": two_sided, "scale": scale}

    found = memguard.ngram_penalty(log_probs, base, mask, **options)
    expected = naive_penalty(log_probs, base, mask, **options)
    assert expected > 0
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)
    gradients = [torch.autograd.grad(value, log_probs)[0] for value in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=1e-14)


def test_it_is_one_sided_and_the_thesiss_by_default():
    likely, unlikely = torch.full((1, 4), 0.9).log(), torch.full((1, 4), 0.7).log()
    mask = torch.ones(1, 4)
    assert memguard.ngram_penalty(likely, unlikely, mask) == pytest.approx((0.9**4 - 0.7**4) ** 2)
    assert memguard.ngram_penalty(unlikely, likely, mask) == 0
    assert memguard.ngram_penalty(unlikely, likely, mask, two_sided=True) > 0


@pytest.mark.parametrize("scale", ["probability", "log"])
def test_masked_junk_half_precision_and_rows_too_short(scale):
    log_probs = torch.tensor([[-0.1] * 4 + [math.nan, -math.inf]], dtype=torch.bfloat16)
    log_probs.requires_grad_()
    base, mask = torch.full((1, 6), -3.0), torch.arange(6)[None] < 4
    penalty = memguard.ngram_penalty(log_probs, base, mask, scale=scale)
    penalty.backward()
    assert penalty.dtype == torch.float32
    assert log_probs.grad[0].sign().tolist() == [1, 1, 1, 1, 0, 0]

    nothing = memguard.ngram_penalty(log_probs[:, :3], base[:, :3], mask[:, :3], scale=scale)
    assert nothing == 0
    assert nothing.requires_grad


@pytest.mark.parametrize("options", [{"threshold": 1}, {"strength": -1}, {"sizes": ()}])
def test_bad_settings(options):
    with pytest.raises(memguard.InputError):
        memguard.Regulariser(**options)
    with pytest.raises(memguard.InputError, match="one shape"):
        memguard.ngram_penalty(torch.zeros(1, 5), torch.zeros(1, 4), torch.ones(1, 5))


def random_ids(*shape, high=50_000):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("k", [3, 4])
def test_goldfish_drops_one_in_k_even_where_id_0_is_everywhere(k):
    for ids in (random_ids(40, 513), random_ids(40, 513, high=4)):
        kept = memguard.goldfish_mask(ids, k=k)
        assert kept[:, :13].all()
        assert 1 - kept[:, 13:].float().mean() == pytest.approx(1 / k, abs=0.012)


def test_goldfish_depends_on_exactly_the_13_ids_before_and_their_order():
    ids = random_ids(2000, 16)

    def changed(other):
        return (memguard.goldfish_mask(ids) != memguard.goldfish_mask(other))[:, 14].float().mean()

    def bumped(position):
        return ids + (torch.arange(16) == position)

    assert changed(bumped(0)) == changed(bumped(14)) == changed(bumped(15)) == 0
    swapped = ids[:, [0, 2, 1, *range(3, 16)]]
    for other in (bumped(1), bumped(13), swapped):
        assert changed(other) == pytest.approx(2 * 0.25 * 0.75, abs=0.04)


def test_goldfish_equals_whole_number_arithmetic():
    (ids,), prime, base = random_ids(1, 80, high=260_000).tolist(), 2**31 - 1, 1_103_515_245
    expected = [True] * 13
    for at in range(13, 80):
        value = (
            sum((token + 1) * base**i for i, token in enumerate(ids[at - 13 : at][::-1])) % prime
        )
        for _ in range(2):
            value = (value ^ value >> 15) * base % prime
        expected.append(value >= prime // 4)
    assert memguard.goldfish_mask(torch.tensor([ids], dtype=torch.int32))[0].tolist() == expected


def test_goldfish_is_the_same_padded_or_packed_and_spares_special_tokens():
    ids = random_ids(2, 60)
    alone = memguard.goldfish_mask(ids)
    packed = memguard.goldfish_mask(ids.view(1, -1), position_ids=torch.arange(60).repeat(1, 2))
    assert torch.equal(packed.view(2, 60), alone)
    padded = torch.nn.functional.pad(ids, (9, 0))
    mask = (torch.arange(69) >= 9).expand(2, -1)
    assert torch.equal(memguard.goldfish_mask(padded, attention_mask=mask)[:, 9:], alone)
    assert memguard.goldfish_mask(ids, special_ids=ids[~alone].tolist()).all()
