import weakref
from dataclasses import replace

import h5py
import numpy as np
import psvit_kit as kit
import pytest
import torch
from PIL import Image

from psvit import Footage, InputError
from psvit.data.clips import Clip, Tracks, Transform, as_floats
from psvit.data.sources import find_clips, open_source

CLIPS = kit.drifting(20, 10)


def sizes(data):
    return {name: len(clips) for name, clips in data.splits.items()}


def frames(clip):
    return as_floats(Transform(clip.shape[0], clip.shape[1:], False).read(clip, 0, clip.length))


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


def read(clip, start=0, stop=None):
    transform = Transform(clip.shape[0], clip.shape[1:], clip.is_fields)
    return as_floats(transform.read(clip, start, stop or clip.length)).numpy()


def only(path, **options):
    (clip,) = find_clips(path, **options).clips()
    return clip


def numbers(clip, *span):
    return (read(clip, *span)[:, 1, -4:, -4:].mean(axis=(1, 2)) * 51).round().astype(int).tolist()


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


def test_tracks_follow_a_crop_and_a_resize(tmp_path):
    video = np.zeros((1, 40, 80), np.uint8)
    video[0, 10:18, 44:52] = 255
    np.save(tmp_path / "a.npy", video)
    tracks = Tracks(np.array([[[48.0, 14]]]), np.array([[[44.0, 10, 8, 8]]]), np.ones((1, 1)))
    clip, transform = replace(only(tmp_path), tracks=lambda: tracks), Transform(1, (16, 16), False)
    light, centres = transform.read(clip, 0, 1)[0, 0].float(), torch.arange(16) + 0.5
    centroid = [light.sum(axis) @ centres / light.sum() for axis in (0, 1)]
    np.testing.assert_allclose(transform.tracks(clip, 1).positions[0, 0], centroid, atol=0.05)


def test_a_long_clip_is_read_without_keeping_a_block_for_each_frame():
    alive, counts = weakref.WeakValueDictionary(), []

    class Counting(Transform):
        def apply(self, block):
            alive[len(counts)] = fitted = super().apply(block)
            counts.append(len(alive))
            return fitted

    def blocks(start, stop):
        for t in range(start, stop):  # a 16-bit frame among the others comes as floats
            yield np.full((1, 1, 4, 4), *((t / 255, np.float32) if t == 9 else (t, np.uint8)))

    frames = Counting(1, (2, 2), False).read(Clip("a", (1, 4, 4), 200, blocks), 0, 200)
    torch.testing.assert_close(frames[:, 0, 0, 0], torch.arange(200) / 255)
    assert (len(counts), max(counts) <= 2) == (200, True)
