import numpy as np
import pytest
from framecast_kit import (
    QUICK,
    read,
    scenes,
)

import framecast
import psvit
from framecast import generate
from framecast.checkpoint import Checkpoint
from framecast.dataset import ClipDataset
from framecast.splits import Hasher


@pytest.mark.parametrize("task", ["video-classification", "video-qa", "tracking", "colorization"])
def test_video_tasks_run_whole_and_never_see_their_answers(tmp_path, task, monkeypatch):
    framecast.train(task, scenes(), tmp_path / "run", **QUICK, frames=4)
    metrics = framecast.evaluate(tmp_path / "run", scenes(), tmp_path / "report")
    assert metrics["ceiling"][metrics["main"]] > 0.9 * framecast.TASKS[task].metrics.scale
    trained, model = Checkpoint(tmp_path / "run").task(None), psvit.load(tmp_path / "run")
    clips, whole = ClipDataset(trained, read(task, scenes(1)), Hasher()), ClipDataset.frames
    frames = [next(generate.predictions(model, clips, [0])).frames]
    for changed in (-1, 0):
        monkeypatch.setattr(
            ClipDataset,
            "frames",
            lambda s, i, n, c=changed: ~whole(s, i, n) if n == c else whole(s, i, n),
        )
        frames.append(next(generate.predictions(model, clips, [0])).frames)
    assert np.array_equal(frames[0], frames[1])
    assert not np.array_equal(frames[0], frames[2])


def test_a_prompt_holds_no_later_box_and_no_colour():
    row = scenes(1)[0]
    moved = row | {"boxes": [row["boxes"][0], *[[30, 20, 5, 5]] * 3]}
    tracked = ClipDataset(framecast.TASKS["tracking"], read("tracking", [row, moved]), Hasher())
    assert np.array_equal(tracked.prompt(0), tracked.prompt(1))
    assert not np.array_equal(tracked.answer(0), tracked.answer(1))
    coloured = ClipDataset(framecast.TASKS["colorization"], read("colorization", [row]), Hasher())
    assert [np.ptp(x, axis=1).any() for x in (coloured.prompt(0), coloured.answer(0))] == [
        False,
        True,
    ]
