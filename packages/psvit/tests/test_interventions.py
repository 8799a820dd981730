import copy

import numpy as np
import psvit_kit as kit
import pytest
import torch

import psvit
from psvit.analysis import paths, switches
from psvit.analysis.features import layer_features
from psvit.data.finding import find_clips


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return kit.write_set(
        tmp_path_factory.mktemp("set") / "data", {"train": 150, "val": 30, "test": 8}
    )


def test_a_head_that_is_off_is_one_with_no_values_and_comes_back():
    network = kit.model()
    given, cut = kit.frames(network, 3), copy.deepcopy(network)
    intact, qkv = network.rollout(given, 3), cut.middle[0].parts["time"].qkv
    qkv.weight.data[-8:] = qkv.bias.data[-8:] = 0
    with switches.head_off(network, "middle.0.time", 1):
        changed = network.rollout(given, 3)
    torch.testing.assert_close(changed, cut.rollout(given, 3))
    assert not torch.allclose(changed, intact)
    assert torch.equal(network.rollout(given, 3), intact)


def test_registers_that_are_off_hold_nothing_of_the_clip():
    network = kit.model()
    given = kit.frames(network, 3)
    assert not torch.equal(*layer_features(network, given)["registers"])
    with switches.registers_off(network):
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
    with switches.head_off(network, "middle.0.space", 1):
        changed = np.mean(psvit.evaluate(network, frames, steps=5)["mse"])
    intact = np.mean(psvit.evaluate(network, frames, steps=5)["mse"])
    assert row["change"] == pytest.approx(changed - intact, rel=1e-2)
    assert abs(row["change"]) > 1e-5


class Obedient(psvit.PSViT):
    """Draws the disc at whatever rate `readout` finds in its layer, after any push."""

    def rollout(self, context, steps):
        seen = []
        with self.middle[0].register_forward_hook(lambda *call: seen.append(call[2])):
            self(context)
        rates = self.readout(seen[0][:, 1:, :16].mean(dim=(1, 2)))
        drawn = [kit.spot(kit.circling(0, float(rate), steps)) for rate in rates]
        frames = torch.tensor(np.array(drawn), dtype=torch.float32)
        frames[..., 0, :] = context[:, -1:, :, 0]
        return frames


@pytest.mark.parametrize("listens", [True, False])
@torch.no_grad()
def test_steering_has_a_slope_of_one_where_the_layer_rules_the_motion(
    data, tmp_path, monkeypatch, listens
):
    monkeypatch.setattr(paths, "_STEPS", 400)
    torch.manual_seed(0)
    network, clips = Obedient(kit.plain_model().config), find_clips(data).splits["train"]
    frames = torch.tensor(np.array([clip.blocks(0, 3)[0] for clip in clips])) / 255
    pooled = layer_features(network, frames, first=1)["middle.0"].double().numpy()
    rates = np.array([clip.parameters["rate"] for clip in clips])
    weights = np.linalg.lstsq(pooled - pooled.mean(0), rates - rates.mean())[0] * listens
    network.readout = lambda x: (x.numpy() - pooled.mean(0)) @ weights + rates.mean()
    found = psvit.intervene(network, data, tmp_path, off=["none"])["steering"]
    assert found["fit_mae"]["true_frames"] < 0.2
    assert found["directions"]["pattern"]["slope"] == pytest.approx(int(listens), abs=0.15)
    expected = found["asked"] if listens else [rates.mean()] * 5
    np.testing.assert_allclose(found["directions"]["pattern"]["obtained"], expected, atol=0.03)
    assert "A random direction" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("layer", ["down.0.0", "middle.0"])
def test_layers_of_any_width_can_be_steered(data, monkeypatch, layer):
    monkeypatch.setattr(paths, "_STEPS", 20)
    found = psvit.intervene(kit.plain_model(**kit.HOURGLASS, registers=0), data, layer=layer)
    assert {row["part"] for row in found["switched_off"]} == {
        "middle.0.joint:0",
        "middle.0.joint:1",
    }
    assert found["steering"]["layer"] == layer
    assert found["steering"]["directions"].keys() == {"weights", "pattern", "random"}
