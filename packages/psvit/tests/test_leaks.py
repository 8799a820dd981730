"""Held-out clips stay held out, and none is lost, however the data is laid out."""

import h5py
import numpy as np
import psvit_kit as kit
import pytest
from PIL import Image

import psvit
from psvit.data.examples import Windows
from psvit.data.finding import find_clips
from psvit.data.framing import Framing, as_floats
from psvit.data.sources import open_source

CLIPS = kit.drifting(20, 10)


def sizes(data):
    return {name: len(clips) for name, clips in data.splits.items()}


def frames(clip):
    return as_floats(Framing(clip.shape[0], clip.shape[1:], False).read(clip, 0, clip.length))


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["a/train-00000", "a/test-00000"], {"train": 12, "test": 8}),
        (["train_videos/x", "test_videos/x"], {"train": 12, "test": 8}),
        (["x", "mnist_test"], {"train": 12, "test": 8}),
        (["train_station", "latest"], {"all": 20}),
    ],
)
def test_splits_are_read_from_names(tmp_path, names, wanted):
    for name, part in zip(names, (CLIPS[:12], CLIPS[12:]), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, part)
    assert sizes(find_clips(tmp_path)) == wanted


def test_every_array_of_an_hdf5_file_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as split, h5py.File(tmp_path / "b.h5", "w") as each:
        split["train"], split["test"], split["positions"] = (
            CLIPS[:12],
            CLIPS[12:],
            np.ones((9,) * 4),
        )
        for index in range(6):
            each[f"video_{index}"] = CLIPS[index].repeat(3, 1).transpose(0, 2, 3, 1)
    assert sizes(find_clips(tmp_path / "a.h5")) == {"test": 8, "train": 12}
    assert [clip.shape for clip in find_clips(tmp_path / "b.h5").clips()] == [(3, 16, 16)] * 6


def test_what_trained_a_model_or_its_parent_is_never_scored(tmp_path):
    (tmp_path / "named").mkdir()
    for name, part in {"a": CLIPS, "named/test": CLIPS, "named/train": ~CLIPS}.items():
        np.save(tmp_path / name, part)
    psvit.train(tmp_path / "a.npy", tmp_path / "run", **kit.QUICK, steps=1)
    psvit.train(~CLIPS, tmp_path / "tuned", init=tmp_path / "run", steps=1, batch_size=2)
    for run in ("run", "tuned"):
        for data in (tmp_path / "a.npy", CLIPS[::-1], tmp_path / "named"):
            assert psvit.evaluate(tmp_path / run, data, steps=7)["clips"] == 2


def test_timing_a_step_spends_none_of_a_stream(tmp_path):
    read = []

    def stream():
        while True:
            read.append(None)
            yield CLIPS[len(read) % 20]

    run = psvit.train(stream(), tmp_path, **kit.QUICK, minutes=0.01)
    assert len(read) == 32 + 4 * run.steps


def test_a_short_clip_shortens_only_its_own_window():
    clips = open_source([CLIPS[0], CLIPS[1, :4]]).clips()
    windows = Windows(clips, Framing(1, (16, 16), False), 6, 0)
    assert {len(windows(number)) for number in range(50)} == {4, 6}


def test_the_same_clip_however_it_is_stored(tmp_path):
    clip = CLIPS[0]
    np.save(tmp_path / "bytes", clip.astype(">u2"))
    np.save(tmp_path / "camera", (clip / 255 * 4095).astype(np.uint16))
    pages = [Image.fromarray(frame[0]) for frame in clip]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    (tmp_path / "flat").mkdir()
    for name in "ab":
        for time, frame in enumerate(clip / 255 * 4095):
            Image.fromarray(frame[0].astype(np.uint16)).save(tmp_path / f"flat/{name}_{time}.png")
    found = find_clips(tmp_path).clips() + open_source([[clip.transpose(0, 2, 3, 1), "x"]]).clips()
    found += open_source(clip[:, 0].T, axes="WHT").clips()
    assert len(found) == 7
    for one in found:
        assert np.abs(frames(one).numpy() - clip / 255).max() < 1e-3, one.name


def test_colour_after_a_black_opening_and_a_cut_mkv(tmp_path):
    video = np.random.default_rng(0).integers(0, 255, (60, 16, 24, 3), np.uint8)
    video[[0, 30]] = 0
    path = kit.write_video(tmp_path / "a.mkv", video)
    assert find_clips(path).clips()[0].shape[0] == 3
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(psvit.InputError, match="cut short"):
        find_clips(path)
