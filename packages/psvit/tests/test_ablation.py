import copy

import numpy as np
import psvit_kit as kit
import pytest
import torch

import psvit
from psvit.analysis.ablation import ablated
from psvit.analysis.probing import layer_features


def test_a_head_that_is_off_is_one_with_no_values_and_comes_back():
    network = kit.model()
    given, cut = kit.frames(network, 3), copy.deepcopy(network)
    intact, qkv = network.rollout(given, 3), cut.middle[0].parts["time"].qkv
    qkv.weight.data[-8:] = qkv.bias.data[-8:] = 0
    with ablated(network, "middle.0.time:1"):
        changed = network.rollout(given, 3)
    torch.testing.assert_close(changed, cut.rollout(given, 3))
    assert not torch.allclose(changed, intact)
    assert torch.equal(network.rollout(given, 3), intact)


def test_registers_that_are_off_hold_nothing_of_the_clip():
    network = kit.model()
    given = kit.frames(network, 3)
    assert not torch.equal(*layer_features(network, given)["registers"])
    with ablated(network, "registers"):
        found = layer_features(network, given)
    assert torch.equal(*found["registers"])
    assert not torch.equal(*found["up.0.0"])


def test_the_change_is_what_evaluate_measures():
    network = kit.plain_model()
    network.head.weight.data *= 5
    frames = kit.drifting(4, 8)
    found = psvit.intervene(network, frames, steps=5)
    assert [found["score"], found["steering"], len(found["switched_off"])] == ["mse", None, 5]
    (row,) = (row for row in found["switched_off"] if row["part"] == "middle.0.space:1")
    with ablated(network, "middle.0.space:1"):
        changed = np.mean(psvit.evaluate(network, frames, steps=5)["mse"])
    intact = np.mean(psvit.evaluate(network, frames, steps=5)["mse"])
    assert row["change"] == pytest.approx(changed - intact, rel=1e-2)
    assert abs(row["change"]) > 1e-5
