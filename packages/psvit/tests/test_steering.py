import numpy as np
import psvit_kit as kit
import pytest
import torch

import psvit
from psvit.analysis import steering
from psvit.analysis.probing import layer_features
from psvit.data.sources import find_clips


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return kit.write_set(
        tmp_path_factory.mktemp("set") / "data", {"train": 150, "val": 30, "test": 8}
    )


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


@pytest.mark.slow
@pytest.mark.parametrize("listens", [True, False])
@torch.no_grad()
def test_steering_has_a_slope_of_one_where_the_layer_rules_the_motion(
    data, tmp_path, monkeypatch, listens
):
    monkeypatch.setattr(steering, "_FIT_STEPS", 400)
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


@pytest.mark.parametrize("layer", ["down.0.0", pytest.param("middle.0", marks=pytest.mark.slow)])
def test_layers_of_any_width_can_be_steered(data, monkeypatch, layer):
    monkeypatch.setattr(steering, "_FIT_STEPS", 20)
    found = psvit.intervene(
        kit.plain_model(**kit.HOURGLASS, registers=0), data, layer=layer, steps=2, clips=3
    )
    assert {row["part"] for row in found["switched_off"]} == {
        "middle.0.joint:0",
        "middle.0.joint:1",
    }
    assert found["steering"]["layer"] == layer
    assert found["steering"]["directions"].keys() == {"weights", "pattern", "random"}
