import gzip
import os
import struct
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import psvit_kit as kit
import pytest
import torch
from PIL import Image

from psvit import Footage, InputError
from psvit.data import splitting
from psvit.data.examples import Windows
from psvit.data.finding import find_clips
from psvit.data.framing import Framing, as_floats, usual_size
from psvit.data.tracks import Tracks


def read(clip, start=0, stop=None):
    framing = Framing(clip.shape[0], clip.shape[1:], clip.is_fields)
    return as_floats(framing.read(clip, start, stop or clip.length)).numpy()


def only(path, **options):
    (clip,) = find_clips(path, **options).clips()
    return clip


def numbers(clip, *span):
    return (read(clip, *span)[:, 1, -4:, -4:].mean(axis=(1, 2)) * 51).round().astype(int).tolist()


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "ffv1")]
    + [(name, "libx264") for name in ("é %d.MP4", "a.mkv", "a.avi", "a.mts", "a.flv", "a.3gp")],
)
def test_any_window_of_a_video_is_the_right_frames(tmp_path, name, codec):
    written = kit.write_video(
        tmp_path / ("v" + Path(name).suffix.lower()), kit.numbered(40), fps=30, codec=codec
    )
    clip = only(written.rename(tmp_path / name))
    assert (clip.length, clip.shape) == (40, (3, 16, 24))
    assert clip.fps == pytest.approx(30, abs=0.1)
    for start in (0, 6, 7, 13, 35):
        assert numbers(clip, start, start + 5) == list(range(start, start + 5))


def test_video_is_resampled_by_timestamp(tmp_path):
    stamps = [0, 100, 200, 300, 600, 700, 750, 800, 900]
    path = kit.write_video(tmp_path / "v.mp4", kit.numbered(9), stamps=stamps)
    assert numbers(only(path))[:10] == [0, 1, 2, 3, 3, 3, 4, 5, 7, 8]
    assert numbers(only(path, fps=5))[:5] == [0, 2, 3, 4, 7]


def test_a_phones_rotation_is_applied(tmp_path):
    frames = read(only(kit.write_video(tmp_path / "v.mp4", kit.numbered(3), rotation=90)))
    assert frames.shape == (3, 3, 24, 16)
    assert frames[0, 0, -2, 1] > 0.8  # a quarter turn anticlockwise takes the top left down


def test_a_gif_gets_its_merged_frames_back(tmp_path):
    order = [0, 1, 1, 1, 2, 3, 3, 4]
    first, *rest = (Image.fromarray(frame) for frame in kit.numbered(5)[order])
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=40)
    assert Image.open(tmp_path / "a.gif").n_frames == 5
    assert numbers(only(tmp_path / "a.gif")) == order


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}])
def test_a_truncated_video_is_named(tmp_path, options):
    noise = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    path = kit.write_video(tmp_path / "cut.mp4", noise, options=options)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=r"cut\.mp4 is corrupt"):
        find_clips(tmp_path)


def test_frames_as_people_save_them(tmp_path):
    for index in range(12):
        level = np.full((8, 10), 5 * index, np.uint8)
        exif = Image.Exif()
        exif[0x0112] = 6
        image, options = [
            (Image.fromarray(level), {}),
            (Image.fromarray(level.astype(np.uint16) * 257), {}),
            (Image.fromarray(level).convert("P"), {}),
            (Image.fromarray(np.dstack([level * 0 + 255] * 3 + [level])), {}),
            (Image.fromarray(level.T), {"exif": exif}),
        ][index % 5]
        image.save(tmp_path / f"frame {index}.png", **options)
    for name in (".DS_Store", "._frame 1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("clutter")
    clip = only(tmp_path)
    assert (clip.shape, numbers_of_grey(clip)) == ((1, 8, 10), list(range(12)))
    (tmp_path / "frame 3.png").write_bytes(b"no picture")
    with pytest.raises(InputError, match=r"frame 3\.png is corrupt"):
        read(clip)


def numbers_of_grey(clip):
    return (read(clip).mean(axis=(1, 2, 3)) * 51).round().tolist()


@pytest.mark.parametrize(
    "stored",
    [
        lambda a: a,
        lambda a: a[:, :, 0],
        lambda a: a[:, :, 0].swapaxes(0, 1),
        lambda a: a[:, :, 0, ..., None],
        lambda a: a.swapaxes(1, 2),
        lambda a: np.asfortranarray(a / 255),
        lambda a: a.astype(">f4"),
        lambda a: a.astype(np.int64),
        lambda a: a.astype(np.uint16) * 257,
    ],
)
def test_arrays_in_any_usual_layout_are_the_same_clips(tmp_path, stored):
    clips = kit.drifting(30, 20, (16, 24))
    np.save(tmp_path / "a.npy", stored(clips))
    found = find_clips(tmp_path / "a.npy").clips()
    assert not found[0].is_fields
    np.testing.assert_allclose([read(clip) for clip in found], clips / 255, atol=1e-6)


def test_axes_settle_an_array_and_a_pickle_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", kit.drifting(1, 9)[0, :, 0].transpose(1, 2, 0))
    np.testing.assert_allclose(
        read(only(tmp_path, axes="hwt")), kit.drifting(1, 9)[0] / 255, atol=1e-6
    )
    with pytest.raises(InputError, match="does not name the axes"):
        find_clips(tmp_path, axes="NTHW")
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match=r"a\.npy is corrupt"):
        find_clips(tmp_path)


@pytest.mark.parametrize("layout", ["well", "pdebench groups", "pdebench fields", "one array"])
def test_float_fields_with_channels_last(tmp_path, layout):
    fields = np.random.default_rng(0).normal(size=(2, 5, 8, 12, 3)).astype(np.float32)
    with h5py.File(tmp_path / "f.hdf5", "w") as file:
        if layout == "well":
            file["t0_fields/pressure"], file["t1_fields/velocity"] = fields[..., 0], fields[..., 1:]
            file["t1_fields/still"] = fields[:, 0]
            file["t1_fields/still"].attrs["time_varying"] = False
            file["dimensions/time"] = np.arange(5)
        elif layout == "pdebench groups":
            file["0000/data"], file["0001/data"], file["0000/grid/x"] = *fields, np.arange(8)
        elif layout == "pdebench fields":
            file["Vx"], file["Vy"], file["density"] = np.moveaxis(fields, -1, 0)
        else:
            file["u"] = fields
    clips = find_clips(tmp_path).clips()
    assert all(clip.is_fields for clip in clips)
    np.testing.assert_array_equal([read(clip) for clip in clips], fields.transpose(0, 1, 4, 2, 3))


def test_what_lies_beside_clips_is_counted_and_changes_nothing(tmp_path, caplog):
    clip = kit.drifting(1)[0, :, 0]
    for name in ("frames", "arrays"):
        (tmp_path / name).mkdir()
    for time, frame in enumerate(clip):
        Image.fromarray(frame).save(tmp_path / f"frames/{time}.png")
    Image.fromarray(clip.max(axis=0)).save(tmp_path / "frames/background.png")
    np.save(tmp_path / "arrays/video.npy", clip)
    np.save(tmp_path / "arrays/labels.npy", np.arange(10))
    for name in ("frames/background.png", "arrays/labels.npy"):
        np.testing.assert_allclose(read(only((tmp_path / name).parent))[:, 0], clip / 255)
        assert f"ignored (1): {tmp_path / name}" in caplog.text
    assert len(Footage(tmp_path / "frames")) == len(clip)
    (tmp_path / "arrays/moved.npy").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"moved\.npy is corrupt or cannot be read"):
        find_clips(tmp_path / "arrays")


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_a_picture_of_many_pages_is_a_clip(tmp_path, name):
    first, *rest = map(Image.fromarray, kit.numbered(6))
    first.save(tmp_path / name, save_all=True, append_images=rest, lossless=True)
    assert numbers(only(tmp_path / name)) == list(range(6))


def test_a_manifest_stands_for_its_set():
    assert find_clips(kit.STORED / "set/dataset.json").splits.keys() == {"train", "val", "test"}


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


def test_tracks_follow_a_crop_and_a_resize(tmp_path):
    video = np.zeros((1, 40, 80), np.uint8)
    video[0, 10:18, 44:52] = 255
    np.save(tmp_path / "a.npy", video)
    tracks = Tracks(np.array([[[48.0, 14]]]), np.array([[[44.0, 10, 8, 8]]]), np.ones((1, 1)))
    clip, framing = replace(only(tmp_path), tracks=lambda: tracks), Framing(1, (16, 16), False)
    light, centres = framing.read(clip, 0, 1)[0, 0].float(), torch.arange(16) + 0.5
    centroid = [light.sum(axis) @ centres / light.sum() for axis in (0, 1)]
    np.testing.assert_allclose(framing.tracks(clip, 0, 1).positions[0, 0], centroid, atol=0.05)


def test_one_video_is_split_by_time_and_evaluation_stays_out_of_what_trained(tmp_path):
    path, digests = kit.write_video(tmp_path / "v.mp4", kit.numbered(50)), splitting.Digests()
    splits = splitting.for_training(find_clips(path), 5, digests)
    assert [n for name in ("train", "val", "test") for n in numbers(splits[name][0])] == list(
        range(50)
    )
    windows = Windows(splits["train"], Framing(3, (16, 24), False), 5, seed=0)
    assert {round(int(windows(n)[-1, 1, -1, -1]) / 5) for n in range(300)} == set(range(4, 34))

    recorded = splitting.record(splits, digests, {})
    path.rename(tmp_path / "renamed.mp4")
    kit.write_video(tmp_path / "new.mp4", kit.numbered(9))
    new, old = splitting.for_evaluation(find_clips(tmp_path), "test", recorded)
    assert (numbers(new), numbers(old)) == (list(range(9)), list(range(42, 50)))


def test_evaluation_finds_the_runs_own_val_and_test_clips(tmp_path):
    np.save(tmp_path / "clips.npy", kit.drifting(20))
    data, digests = find_clips(tmp_path), splitting.Digests()
    splits = splitting.for_training(data, 4, digests)
    recorded = splitting.record(splits, digests, {})
    for name in ("val", "test"):
        assert splitting.for_evaluation(data, name, recorded) == splits[name]


def test_copies_of_a_clip_fall_on_one_side(tmp_path):
    for index, clip in enumerate(kit.drifting(10)):
        for copy in "ab":
            np.save(tmp_path / f"{copy}{index}.npy", clip)
    splits = splitting.for_training(find_clips(tmp_path), 4, splitting.Digests())
    homes = {name: {Path(clip.name).stem[1:] for clip in clips} for name, clips in splits.items()}
    assert [len(home) for home in homes.values()] == [8, 1, 1]


@pytest.mark.real_data
@pytest.mark.parametrize(
    "name", ["car-detection.mp4", "bottle-detection.mp4", "bottle-detection.gif"]
)
def test_real_videos_read_the_same_from_any_start(name):
    clip = only(Path(os.environ["REAL_DATA"]) / "media/video" / name)
    framing, middle = Framing(3, (32, 32), False), clip.length // 2
    assert torch.equal(
        framing.read(clip, middle, middle + 9), framing.read(clip, 0, clip.length)[middle:][:9]
    )


@pytest.mark.parametrize("name", ["clip.mp4", "frames"])
def test_footage_gives_the_frames_asked_for(tmp_path, name):
    video = kit.numbered(30)
    if name == "frames":
        (tmp_path / name).mkdir()
        for number, frame in enumerate(video):
            Image.fromarray(frame).save(tmp_path / name / f"{number}.png")
    else:
        kit.write_video(tmp_path / name, video)
    footage, wanted = Footage(tmp_path / name), [2, 2, 11, 29]
    assert (len(footage), footage.size) == (30, (16, 24))
    assert [round(frame[1, -1, -1] / 5) for frame in footage.frames(wanted)] == wanted
    with pytest.raises(InputError, match="in order"):
        list(footage.frames([3, 2]))
