import json
import re
import weakref

import numpy as np
import psvit_kit as kit
import pytest
import torch
from sklearn.linear_model import Ridge

import psvit
from psvit.analysis import probes, probing
from psvit.analysis.probing import Targets
from psvit.data.sources import open_source
from psvit.data.splitting import Hashes
from psvit.reports.analysis import probe_text


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(probes, "_STEPS", 200)


def splits(x, y):
    """Train, in uneven chunks, then val and test."""
    parts = [
        list(zip(x[s].split(170), y[s].split(170), strict=True))
        for s in np.s_[:600, -400:-200, -200:]
    ]
    return [part.copy for part in parts]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_linear_probe_is_scikit_learns_ridge(monkeypatch):
    monkeypatch.setattr(probes, "_PENALTIES", torch.tensor([0.1], dtype=torch.float64))
    x = 5 + noise(1000, 6) * torch.arange(1, 7)
    y = x[:, 0] - x[:, 3] + noise(1000)
    train, val, test = splits(x, y)
    scaled = ((x - x[:600].mean(0)) / x[:600].std(0, correction=0)).numpy()
    oracle, probe = Ridge(0.1 * 600).fit(scaled[:600], y[:600]), probes.fit_linear(train, val)
    np.testing.assert_allclose(probe(x), oracle.predict(scaled), atol=1e-4)
    assert probes.scores(probe, test)["r2"] == pytest.approx(
        oracle.score(scaled[-200:], y[-200:]), 1e-4
    )


def test_only_the_mlp_reads_a_product_and_neither_reads_shuffled_targets():
    x = noise(1000, 4)
    y = x[:, 0] * x[:, 1]
    for targets, least, most in ((y, 0.9, 1), (y.flip(0), -0.2, 0.05)):
        train, val, test = splits(x, targets)
        assert least < probes.scores(probes.fit_mlp(train, val, 0), test)["r2"] < most
        assert probes.scores(probes.fit_linear(train, val), test)["r2"] < 0.05


def test_the_mix_finds_the_layer_that_holds_the_signal(monkeypatch):
    monkeypatch.undo()
    x = noise(1000, 3, 4)
    shares, mix = probes.fit_mix(*splits(x, x[:, 1, 2])[:2], 0)
    assert shares[1] > 0.7
    assert np.corrcoef(mix(x)[:, 2], x[:, 1, 2])[0, 1] > 0.95


def test_a_planted_parameter_is_read_and_one_that_the_frames_lack_is_not(tmp_path):
    data = kit.write_set(tmp_path / "data", {"train": 200, "val": 40, "test": 60, "ood": 9}, 4)
    network = kit.plain_model(merges=1, local_layers=0)
    found = psvit.probe(network, data, tmp_path / "out")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["layers"] == found["layers"]
    assert (found["settings"]["parameter"], found["clips"]["ood"]) == ("rate", 9)
    assert found["controls"]["mean"]["test"]["mae"] == pytest.approx(0.87, abs=0.15)
    assert found["controls"]["mean"]["ood"]["mae"] > 2
    unrelated = psvit.probe(network, data, parameter="noise", cells=2, start=1)
    for run, is_read in ((found, True), (unrelated, False)):
        for row in (*run["layers"].values(), run["mix"], run["controls"]["pixels"]):
            for kind in ("linear", "mlp"):
                r2 = row[kind]["test"]["r2"]
                assert r2 > 0.6 if is_read else r2 < 0.1, r2
    assert found["registers"]["linear"]["test"]["r2"] > 0.5


@pytest.mark.slow
def test_layers_of_different_widths_are_probed_and_mixed(tmp_path):
    data = kit.write_set(tmp_path / "data", {"train": 200, "val": 40, "test": 60}, 4)
    found = psvit.probe(kit.plain_model(**kit.HOURGLASS), data, tmp_path / "out")
    assert len(found["layers"]) == 6
    for row in (*found["layers"].values(), found["mix"]):
        assert row["linear"]["test"]["r2"] > 0.2


@pytest.mark.parametrize(
    ("pooling", "stretches"),
    [
        ({}, [[0, 1, 2, 3]]),
        ({"first": 2}, [[2, 3]]),
        ({"spans": 3}, [[0, 1], [2], [3]]),
        ({"spans": 9, "first": 2}, [[2], [3]]),
    ],
)
def test_features_are_the_mean_of_each_stretch_of_frames(pooling, stretches):
    network = kit.plain_model(registers=0, context=4)
    frames = kit.frames(network, 4)
    tokens = network.trace(frames).activations["middle.0"]
    expected = torch.cat([tokens[:, stretch].mean((1, 2)) for stretch in stretches], dim=1)
    found = probing.layer_features(network, frames, **pooling)["middle.0"]
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_more_contexts_reach_a_parameter_that_only_later_frames_show(tmp_path):
    network, values = kit.plain_model(), np.random.default_rng(0).random(200)
    context, items = network.config.context, []
    for clip, value in zip(kit.drifting(200, 2 * context), values, strict=True):
        clip[context:] = 255 * value
        items.append({"frames": clip, "parameters": {"glow": value}})
    for contexts, least, most in ((1, -1, 0.2), (2, 0.9, 1)):
        found = psvit.probe(network, items, tmp_path / str(contexts), contexts=contexts)
        for row in (found["layers"]["middle.0"], found["controls"]["pixels"]):
            assert least < row["linear"]["test"]["r2"] <= most
    assert f"frames 0 to {2 * context - 1}" in (tmp_path / "2/index.html").read_text()
    with pytest.raises(psvit.InputError, match="frames"):
        psvit.probe(network, items, contexts=3)


def test_the_random_control_keeps_the_scaling_and_none_of_the_weights():
    network = kit.plain_model()
    network.adapt_to(kit.frames(network, 2))
    twin = probing.untrained(network, 1)
    assert torch.equal(twin.mean, network.mean)
    for (name, ours), theirs in zip(network.named_parameters(), twin.parameters(), strict=True):
        assert ours.ndim == 1 or not torch.equal(ours, theirs), name


def test_no_clip_is_on_two_sides_or_tested_after_training_the_model(caplog):
    items = [
        {"frames": clip, "parameters": {"g": torch.tensor(float(index)), "name": "text"}}
        for index, clip in enumerate(kit.drifting(50, 4))
    ]
    data, hashes = open_source(items), Hashes()
    clips = data.clips()
    data.splits = {"train": clips[:20], "val": clips[18:30], "test": clips[29:] + clips[:1]}
    found = Targets(data, "g", 3, {"trained": [hashes.of_clip(clips[40])]}, 0).splits
    assert {
        name: sorted(clip.parameters["g"] for clip in part) for name, part in found.items()
    } == {
        "train": [*range(20)],
        "val": [*range(20, 30)],
        "test": [*range(30, 40), *range(41, 50)],
    }
    assert "3 test clips are left out" in caplog.text
    doubled = Targets(open_source(items * 2), "g", 3, {}, 0).splits.values()
    assert sum(len({clip.parameters["g"] for clip in part}) for part in doubled) == 50
    with pytest.raises(psvit.InputError, match="needs 10 train clips"):
        psvit.probe(
            kit.plain_model(),
            [item | {"frames": item["frames"].repeat(9, 0)} for item in items[:3]],
        )


def test_features_are_not_kept_in_memory_and_come_back_in_order(monkeypatch):
    monkeypatch.setattr(probes, "_CHUNK_ROWS", 16)
    rows, alive = noise(100, 5), []
    with probes.FeatureStore() as store:
        for part in rows.split(7):
            given = {"a": part.clone(), "b": -part}
            alive.append(weakref.ref(given["a"]))
            store.append(given)
        chunks = [x for x, _ in store.chunks(["a", "b"], 30, torch.zeros(70))()]
    assert not any(ref() is not None for ref in alive[:-1])
    assert max(map(len, chunks)) == 16
    assert torch.equal(torch.cat(chunks), torch.stack([rows, -rows], dim=1)[30:])


def test_wide_features_are_narrowed_and_keep_their_distances():
    frames = noise(6, 40, 3, 8, 8)
    narrow = probing.pixel_features(frames)
    assert narrow.shape == (6, 2048)
    torch.testing.assert_close(
        torch.pdist(narrow), torch.pdist(frames.flatten(1)), rtol=0.06, atol=0
    )


@pytest.mark.parametrize(("on_val", "place"), [(0.0, "the registers"), (9.0, "(embed|middle)")])
def test_the_headline_names_the_place_that_is_best_on_val(on_val, place):
    metrics = json.loads((kit.STORED / "metrics/probe.json").read_text())
    metrics["registers"]["linear"] |= {"val": {"mae": on_val}, "test": {"mae": 9 - on_val}}
    assert re.search(f"reads rate from {place}", next(probe_text(metrics)))
