"""A run does not resume on data in which one value has changed, wherever that value lies."""

import json
import shutil

import h5py
import numpy as np
import psvit_kit as kit
import pytest
from PIL import Image

import psvit
from psvit.data import handles, splitting


def npy(folder, clips):
    np.save(folder / "a.npy", clips)


def hdf5(folder, clips):
    with h5py.File(folder / "a.h5", "w") as file:
        file["clips"] = clips


def virtual(folder, clips):
    hdf5(folder.parent, clips)
    layout = h5py.VirtualLayout(clips.shape, clips.dtype)
    layout[:] = h5py.VirtualSource(folder.parent / "a.h5", "clips", clips.shape)
    if not (folder / "view.h5").exists():
        with h5py.File(folder / "view.h5", "w") as file:
            file.create_virtual_dataset("clips", layout)


def frames(folder, clips):
    for number, frame in enumerate(np.concatenate(clips)):
        Image.fromarray(frame[0]).save(folder / f"{number}.bmp")


def video(folder, clips):
    kit.write_video(
        folder / "a.avi", np.concatenate(clips)[:, 0, ..., None].repeat(3, 3), codec="rawvideo"
    )


def shards(folder, clips):
    shutil.rmtree(folder)
    with h5py.File(
        kit.write_set(folder, {"train": 8, "val": 2}, 6) / "train-00000.h5", "r+"
    ) as file:
        file["frames"][:] = clips


@pytest.mark.parametrize("write", [npy, hdf5, virtual, frames, video, shards])
def test_a_change_between_the_samples_of_a_large_file_is_seen(tmp_path, monkeypatch, write):
    monkeypatch.setattr(splitting, "_PIECE", 2)  # so that small files count as large
    monkeypatch.setattr(splitting, "_PIECES", 2)
    clips, settings = kit.drifting(8, 6), kit.QUICK | {"steps": 1}
    (data := tmp_path / "data").mkdir()
    write(data, clips)
    for same in (data, shutil.copytree(data, tmp_path / "copy")):
        psvit.train(same, tmp_path / "run", **settings)
    clips[3, 1, 0, 5, 5] ^= 128
    handles.close_files()
    write(data, clips)
    with pytest.raises(psvit.InputError, match=r"settings: the content of the large files changed"):
        psvit.train(data, tmp_path / "run", **settings)


def test_a_run_of_the_first_release_resumes_and_says_what_it_cannot_check(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(splitting, "_PIECE", 2)
    npy(tmp_path, kit.drifting(8, 6))
    path = (
        psvit.train(tmp_path / "a.npy", tmp_path / "run", **kit.QUICK, steps=1).folder / "run.json"
    )
    stored = json.loads(path.read_text())
    del stored["inputs"]["content of the large files"]
    path.write_text(json.dumps(stored))
    psvit.train(tmp_path / "a.npy", tmp_path / "run", **kit.QUICK, steps=1)
    assert "no record of the content of the large files" in caplog.text
