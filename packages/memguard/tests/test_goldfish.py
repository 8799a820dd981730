"""Which targets Goldfish drops."""

import pytest
import torch

import memguard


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
