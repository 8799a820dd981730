import gzip
import itertools
import os
import struct
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from simdata_kit import seeded

from simdata import InputError, Simulator
from simdata.systems.moving_mnist import read_idx, write_idx


def test_digits_move_as_published_and_are_centred_on_their_ink(digits):
    clip = Simulator("moving-mnist", ranges={"count": 1}, settings={"digits": digits}).clip()
    assert clip.frames.shape == (100, 1, 64, 64)
    np.testing.assert_allclose(np.linalg.norm(clip.velocities, axis=2), 3.6, rtol=1e-5)
    light, centres = clip.frames[:, 0].astype(float), np.arange(64) + 0.5
    centroid = light.sum(axis=1) @ centres / light.sum(axis=(1, 2))
    np.testing.assert_allclose(centroid, clip.positions[:, 0, 0], atol=0.05)


def test_whole_pixel_digits_are_the_files_own(digits):
    settings = {"digits": digits, "whole_pixels": True}
    clip = Simulator("moving-mnist", frames=9, ranges={"count": 1}, settings=settings).clip()
    image = read_idx(digits, 3)[clip.attributes["image"][0]]
    for frame in clip.frames:
        np.testing.assert_array_equal(frame[frame > 0], image[image > 0])


def test_no_handwriting_is_in_two_splits_and_labels_are_found(tmp_path, digits):
    images = tmp_path / "t10k-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(digits.read_bytes()))
    write_idx(tmp_path / "t10k-labels-idx1-ubyte.gz", np.arange(100) // 10)
    simulator = Simulator("moving-mnist", frames=1, settings={"digits": images})
    used = defaultdict(set)
    for split in ("train", "val", "test"):
        for index in range(40):
            attributes = simulator.clip(index, split).attributes
            np.testing.assert_array_equal(attributes["digit"], attributes["image"] // 10)
            used[split].update(attributes["image"].tolist())
    assert sum(map(len, used.values())) == len(set().union(*used.values())) > 60


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-5], lambda b: b"PNG" + b, lambda b: gzip.compress(b)[:99]]
)
def test_a_bad_idx_file_is_named(tmp_path, digits, damage):
    (tmp_path / "bad").write_bytes(damage(digits.read_bytes()))
    with pytest.raises(InputError, match="bad"):
        Simulator("moving-mnist", settings={"digits": tmp_path / "bad"})


@pytest.mark.real_data
def test_real_mnist():
    images = Path(os.environ["REAL_DATA"]) / "media/mnist/t10k-images-idx3-ubyte.gz"
    clip = Simulator("moving-mnist", settings={"digits": images}).clip()
    labels = gzip.decompress(images.with_name("t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    assert clip.attributes["digit"].tolist() == [labels[i] for i in clip.attributes["image"]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("idx"), itertools.count()

    def save(content):
        (path := folder / str(next(names))).write_bytes(content)
        return path

    return save


@seeded
@given(st.tuples(*[st.integers(1, 5)] * 3), st.sampled_from([bytes, gzip.compress]))
def test_idx_files_plain_or_gzipped(saved, shape, pack):
    array = np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)
    path = saved(pack(struct.pack(">4i", 2051, *shape) + array.tobytes()))
    np.testing.assert_array_equal(read_idx(path, 3), array)


@seeded
@given(st.tuples(*[st.sampled_from([0, 1, 2, 2**32 - 1])] * 3), st.integers(0, 20), st.booleans())
@example((0, 2**32 - 1, 2**32 - 1), 16, False)
def test_an_idx_file_that_is_cut_or_misdescribed_is_refused(saved, shape, length, is_gzipped):
    content = struct.pack(">4I", 2051, *shape) + bytes(5)
    with pytest.raises(InputError):
        read_idx(saved((gzip.compress(content) if is_gzipped else content)[: min(length, 16)]), 3)
