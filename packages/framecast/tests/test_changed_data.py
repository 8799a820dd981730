"""A change that falls between the samples which name an example is seen all the same."""

import json

import h5py
import numpy as np
import pytest
from framecast_kit import QUICK, chirp, moving_square, read, write_video, write_wav

import framecast
from framecast import splits
from framecast.dataset import ClipDataset
from framecast.splits import Hasher


def film(number, is_changed):
    video = moving_square(17, size=(16, 16), row=number)[0]
    video[1, 0, 0] = 255 * is_changed
    return video


def recordings(folder, is_changed):
    for number in range(6):
        samples = chirp(8000, 300 + number)
        samples[100] = is_changed / 2
        write_wav(folder / "ab"[number % 2] / f"{number}.wav", samples, 8000)
    return "audio-classification"


def folders_of_frames(folder, is_changed):
    for number in range(6):
        write_video(folder / "ab"[number % 2] / str(number), film(number, is_changed))
    return "video-classification"


def shards(folder, is_changed):
    folder.mkdir()
    with h5py.File(folder / "train-00000.h5", "w") as file:
        file["frames"] = np.array([film(n, is_changed) for n in range(6)]).transpose(0, 1, 4, 2, 3)
    manifest = {"format_version": 1, "shards": [{"file": "train-00000.h5"}]}
    (folder / "dataset.json").write_text(json.dumps(manifest))
    return "colorization"


@pytest.mark.parametrize("write", [recordings, folders_of_frames, shards])
def test_a_run_does_not_resume_on_it(tmp_path, monkeypatch, write):
    monkeypatch.setattr(splits, "_PIECE", 32)  # so that small files count as large
    settings = QUICK | {"steps": 1} | ({} if write is recordings else {"frames": 2})
    for name in ("first", "copy"):
        task = write(tmp_path / name, False)
        framecast.train(task, tmp_path / name, tmp_path / "run", **settings)
    write(tmp_path / "changed", True)
    with pytest.raises(
        framecast.InputError, match=f"settings: the content of the {task} files changed"
    ):
        framecast.train(task, tmp_path / "changed", tmp_path / "run", **settings)


def test_videos_that_agree_in_their_samples_keep_their_own_frames(tmp_path):
    paths = [write_video(tmp_path / str(n), film(0, n)) for n in range(2)]
    examples, hasher = read("colorization", [{"video": path} for path in paths]), Hasher()
    assert hasher.of(paths[0]) == hasher.of(paths[1])
    clips = ClipDataset(framecast.TASKS["colorization"], examples, hasher)
    assert [clips.answer(n)[1, 0, 0, 0] > 128 for n in range(2)] == [False, True]
