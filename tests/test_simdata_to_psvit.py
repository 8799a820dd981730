"""simdata's real output, through psvit."""

import os

import numpy as np
import pytest
from psvit_kit import QUICK, model

import psvit
import simdata


def generated(folder, system, clips=10, **options):
    simulator = simdata.Simulator(system, **{"frames": 8, "size": 16} | options)
    return simdata.generate(simulator, folder / "data", clips=clips, workers=1).folder


@pytest.mark.parametrize("size", [32, pytest.param(128, marks=pytest.mark.slow)])
@pytest.mark.parametrize("system", ["pendulum", "moon", "roller", "balls2d"])
def test_the_trackers_floor_on_lone_objects(tmp_path, system, size):
    ranges = {"count": 1} if system == "balls2d" else {}
    data = generated(tmp_path, system, 4, frames=30, size=size, ranges=ranges)
    scores = psvit.evaluate(
        model(image_size=size, channels=1, patch_size=size // 2), data, split="all"
    )
    assert max(scores["divergence_mean"]["tracker_floor"]) < 0.5
    assert scores["tracker_lost"] == 0
    assert scores["divergence_mean"]["copy_last"][-1] > 2


def test_a_set_trains_and_scores_in_and_out_of_range_without_its_static_body(tmp_path):
    data = generated(tmp_path, "moon", size=64, colour=True)
    psvit.train(data, tmp_path / "run", **QUICK, steps=2, size=32)
    scores = psvit.evaluate(tmp_path / "run", data)
    for found, split in ((scores, "test"), (scores["ood"], "ood")):
        moon = simdata.ClipDataset(data, split).clip(0).positions[:, 1]
        step = 2 * np.linalg.norm(moon[3] - moon[2])
        assert found["divergence"]["copy_last"][0] == pytest.approx(step, rel=1e-4)
    os.truncate(data / "train-00001.h5", 2000)
    with pytest.raises(psvit.InputError, match=r"train-00001\.h5 is corrupt.*truncated"):
        psvit.train(data, tmp_path / "other", steps=1)


def test_fields_data_sets_and_streams(tmp_path):
    data = generated(tmp_path, "wave", fields=True)
    psvit.train(data, tmp_path / "fields", **QUICK, steps=2)
    assert len(psvit.evaluate(tmp_path / "fields", data, tmp_path / "report")["vrmse"]) == 5
    psvit.train(simdata.ClipDataset(data), tmp_path / "object", **QUICK, steps=2)
    assert psvit.load(tmp_path / "object").config.output == "linear"
    stream = simdata.Simulator("pendulum", frames=8, size=16).stream()
    assert psvit.train(stream, tmp_path / "stream", **QUICK, steps=2).best_step == 2
