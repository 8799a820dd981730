"""Files that an earlier psvit wrote or read. Add to `stored/`; never write it afresh."""

import json
import shutil

import numpy as np
import psvit_kit as kit
import pytest
import torch

import psvit
from psvit import cli
from psvit.data.clips import Transform
from psvit.data.sources import find_clips


def test_a_run_predicts_what_it_did():
    predicted = psvit.predict(kit.STORED / "run", kit.STORED / "set", steps=3, clip=0)
    np.testing.assert_allclose(predicted, np.load(kit.STORED / "predicted.npy"), atol=1e-5)


def test_a_model_with_sprites_predicts_what_it_did():
    """The tracker's rules are a part of such a model."""
    stored = np.load(kit.STORED / "sprites/rollout.npz")
    predicted = psvit.load(kit.STORED / "sprites").rollout(torch.tensor(stored["context"]) / 255, 3)
    np.testing.assert_allclose(predicted, stored["predicted"], atol=2e-3)


def test_a_config_and_weights_alone_are_a_model(tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(kit.STORED / "run" / name, tmp_path)
    exported = psvit.export(tmp_path, tmp_path / "exported")
    predicted = psvit.predict(exported, kit.STORED / "set", steps=3, clip=0)
    np.testing.assert_allclose(predicted, np.load(kit.STORED / "predicted.npy"), atol=1e-5)


def test_a_stopped_run_resumes_from_its_toml_file(tmp_path):
    folder = shutil.copytree(kit.STORED, tmp_path / "stored")
    for name in ("model.safetensors", "history.json"):
        (folder / "run" / name).unlink()
    run = psvit.train(**cli.from_toml(folder / "run.toml"))
    earlier = psvit.read_run(kit.STORED / "run")["progress"]["history"]
    assert run.history[0] == earlier[0]
    assert run.history[1]["loss"] == pytest.approx(earlier[1]["loss"], rel=1e-3)


def keys(value, path=""):
    if isinstance(value, list):
        return set().union(*(keys(item, path) for item in value))
    named = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys(item, f"{path}.{name}") for name, item in named))


@pytest.mark.parametrize("command", ["evaluate", "probe", "inspect", "intervene"])
def test_metrics_keep_their_keys(tmp_path, monkeypatch, command):
    kit.shorten_fits(monkeypatch, 10)
    getattr(psvit, command)(kit.STORED / "run", kit.STORED / "set", tmp_path)
    old, new = kit.STORED / f"metrics/{command}.json", tmp_path / "metrics.json"
    assert keys(json.loads(old.read_text())) <= keys(json.loads(new.read_text()))


@pytest.mark.parametrize(
    "name", ["clip.npy", "clip.h5", "clip.gif", "clip.mp4", "frames", "clip.tfrecords"]
)
def test_each_kind_of_data_holds_three_greys(name):
    (clip,) = find_clips(kit.STORED / "data" / name).clips()
    frames = Transform(1, (8, 8), False).read(clip, 0, clip.length).float()
    torch.testing.assert_close(
        frames.mean(dim=(1, 2, 3)), torch.tensor([40.0, 120, 200]), atol=2, rtol=0
    )


def test_an_idx_file_gives_moving_digits():
    assert set(np.unique(find_clips(kit.STORED / "data/digits-idx3-ubyte.gz").endless(0, 3))) == {
        0,
        200,
    }
