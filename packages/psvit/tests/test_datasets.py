import gzip
import struct

import numpy as np
import psvit_kit as kit
import pytest

from psvit.data.clips import Transform, as_floats, usual_size
from psvit.data.sources import find_clips


def read(clip, start=0, stop=None):
    transform = Transform(clip.shape[0], clip.shape[1:], clip.is_fields)
    return as_floats(transform.read(clip, start, stop or clip.length)).numpy()


def numbers(clip, *span):
    return (read(clip, *span)[:, 1, -4:, -4:].mean(axis=(1, 2)) * 51).round().astype(int).tolist()


def test_bair(tmp_path):
    video = kit.numbered(30, (64, 64))
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "traj_0_to_1.tfrecords").write_bytes(kit.tfrecord([video, video[::-1]]))
    splits = find_clips(tmp_path).splits
    assert (
        numbers(splits["test"][1]) == numbers(splits["train"][0])[::-1] == list(range(29, -1, -1))
    )


def test_clevrer_is_split_by_its_folders_and_cropped_square(tmp_path):
    for name in ("train/video_00000-01000/video_00000", "validation/video_10000-11000/video_10000"):
        kit.write_video(tmp_path / f"video_{name}.mp4", kit.numbered(3, (32, 48)))
    data = find_clips(tmp_path)
    assert list(data.splits) == ["train", "val"]
    assert usual_size(data.clips(), step=8, longest=128, square=data.is_square) == (32, 32)


def test_moving_mnist_has_no_end_and_keeps_its_digits_apart(tmp_path):
    images = np.zeros((20, 28, 28), np.uint8)
    images[:, 4:20, 8:14] = 100 + np.arange(20)[:, None, None]
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 20, 28, 28) + images.tobytes()))
    data = find_clips(path)
    trained = np.array([data.endless(10**9 + number, 3) for number in range(60)])
    assert set(np.unique(trained)) == {0, *range(100, 108), *range(110, 118)}
    clip = data.splits["test"][0]
    assert set(np.unique(clip.blocks(0, 9)[0])) <= {0, 109, 119}
    x, y = clip.tracks().positions[50, 1].astype(int)
    assert read(clip)[50, 0, y - 8 : y + 8, x - 3 : x + 3].min() > 0
    assert np.mean(
        np.linalg.norm(np.diff(clip.tracks().positions, axis=0), axis=2)
    ) == pytest.approx(3.6, abs=0.3)
