"""Description length tells signal from noise."""

import math

import pytest
import torch
from probes_kit import (
    blobs,
    fit,
)
from scipy import stats

from probes.methods import mdl


@pytest.mark.slow
def test_description_length_compresses_signal_and_not_noise():
    rows, target = blobs((600, 100, 10), gap=1.5)
    layers = {
        0: rows.map(lambda own: torch.randn(own.shape, generator=torch.manual_seed(0))),
        1: rows,
    }
    bits = mdl.online_bits(layers, [target], [50] * 12, fit, 0)
    assert mdl.uniform_bits(target, target.labels.train) == pytest.approx(600 * math.log2(3))
    assert mdl.prior_bits(target) == pytest.approx(
        600 * stats.entropy(target.labels.train.bincount(), base=2)
    )
    assert bits[0, "blob"] == pytest.approx(600 * math.log2(3), rel=0.05)
    assert 100 * math.log2(3) < bits[1, "blob"] < 600
