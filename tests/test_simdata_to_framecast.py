"""simdata's real output, through framecast."""

import numpy as np
import pytest
from framecast_kit import QUICK, read

import framecast
import simdata


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    simulator = simdata.Simulator("balls2d", frames=6, size=96, settings={"labels": True})
    return simdata.generate(
        simulator, tmp_path_factory.mktemp("scenes"), clips=80, workers=1
    ).folder


@pytest.mark.parametrize(
    ("task", "least"),
    [("video-classification", 100), ("video-qa", 100), ("tracking", 0.8), ("colorization", 100)],
)
def test_each_task_trains_and_its_true_frames_read_back(scenes, tmp_path, task, least):
    framecast.train(task, scenes, tmp_path, **QUICK, frames=4)
    metrics = framecast.evaluate(tmp_path, scenes)
    assert metrics["ceiling"][metrics["main"]] >= least
    assert metrics["overlap"] == {"left_out": 0, "sharing_a_group": 0, "can_be_checked": True}


def test_questions_and_boxes_belong_to_their_clip(scenes):
    clip = simdata.ClipDataset(scenes, "test").clip(0)
    asked, tracked = (
        [e for e in read(task, scenes) if e.split == "test"] for task in ("video-qa", "tracking")
    )
    assert asked[0].fields["answer"] == str(clip.labels["count"])
    assert np.array_equal(list(asked[0].fields["video"].read_whole(range(6))), clip.frames)
    assert np.allclose(tracked[0].fields["video"].boxes, clip.boxes[:, 0])
