"""The regulariser's penalty against a plain loop."""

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
