import functools

import numpy as np
import pytest
from framecast_kit import QUICK, moving_square, read, scenes, write_video
from scipy import ndimage

import framecast
import psvit
from framecast import InputError, frame_cache, generate
from framecast.dataset import ClipDataset
from framecast.metrics import iou
from framecast.splits import Hasher
from framecast.tasks import with_settings
from framecast.tracking import windows

TASK = with_settings(framecast.TASKS["tracking"], {"search": 2.5})


def texture(rng, *shape):
    return ndimage.zoom(rng.integers(0, 256, (*shape, 3), np.uint8), (4, 4, 1), order=1)


def small_target(seed, length=20, dimming=2):
    """A patch of 12x20 that crosses a busy frame of 320x240, in which it is under 3 pixels wide."""
    rng = np.random.default_rng(seed)
    video = np.repeat(texture(rng, 60, 80)[None] // dimming, length, axis=0)
    patch = texture(rng, 5, 3)
    corners = (150, 110) + np.arange(length)[:, None] * rng.choice([-2, -1, 1, 2], 2)
    for frame, (x, y) in zip(video, corners, strict=True):
        frame[y : y + 20, x : x + 12] = patch
    return {"video": video, "boxes": np.hstack([corners, np.tile([12, 20], (length, 1))])}


def clips_of(rows, task=TASK):
    return ClipDataset(task, read("tracking", rows), Hasher())


@pytest.mark.parametrize("window", [(10.3, 7.6, 20, 31), (-20, 30, 50, 50), (500, 500, 9, 9)])
def test_a_crop_equals_scipys_interpolation_and_is_black_beyond_the_frame(window):
    frame = texture(np.random.default_rng(0), 15, 15).transpose(2, 0, 1)
    xs, ys = (window[n] + (np.arange(64) + 0.5) * window[n + 2] / 64 - 0.5 for n in range(2))
    grid = np.meshgrid(ys, xs, indexing="ij")
    expected = np.array([ndimage.map_coordinates(plane / 1, grid, order=1) for plane in frame])
    is_edge = np.any([(abs(x + 0.5) < 1.5) | (abs(x - 59.5) < 1.5) for x in grid], axis=0)
    assert np.abs(windows.crop(frame, np.array(window, float)) - expected)[:, ~is_edge].max() < 2


def test_a_mask_gives_its_box_back_to_a_fraction_of_a_pixel_beside_a_fainter_one():
    rng, fainter = np.random.default_rng(0), windows.draw_mask(np.array([0, 0, 12, 12]))[0] / 700
    for box in np.hstack([rng.uniform(14, 30, (50, 2)), rng.uniform(10, 34, (50, 2))]):
        assert windows.read_mask(windows.draw_mask(box)[0] / 255 + fainter) == pytest.approx(
            box, abs=0.2
        )
    assert np.isnan(windows.read_mask(windows.draw_mask(np.full(4, np.nan))[0] / 255)).all()


def test_template_matching_follows_a_small_target_from_its_first_box_alone():
    rows = [small_target(0), small_target(1, length=9)]
    rows.append(rows[0] | {"boxes": [rows[0]["boxes"][0], *[[5, 5, 9, 9]] * 19]})
    match = functools.partial(windows.match_templates, 2.5)
    first, short, misled = generate.tracked(clips_of(rows), range(3), 2.5, match)
    assert min(first.judged.merit, short.judged.merit) > 0.9 > 0.1 > misled.judged.merit
    assert np.array_equal(first.answer, misled.answer)
    assert iou(first.truth[:1].repeat(20, axis=0), first.truth).mean() < 0.3


def test_the_window_waits_for_an_object_that_was_lost():
    def blinking(views, calls=iter(range(99))):  # noqa: B008
        found = windows.match_templates(2.5, views)
        return found * np.nan if next(calls) == 2 else found

    (found,) = generate.tracked(clips_of([small_target(0)]), [0], 2.5, blinking)
    assert np.flatnonzero(np.isnan(found.answer[:, 0])).tolist() == [3]
    assert iou(found.answer, found.truth)[4:].min() > 0.8


def test_a_labelled_clips_mask_covers_the_object_in_its_last_window(monkeypatch):
    monkeypatch.setattr("framecast.tracking.pairs._MADE_UP", 0)
    video, boxes = moving_square(12, size=(64, 96), row=30)
    row = {"video": np.roll(video, 30, axis=2), "boxes": np.add(boxes, [30, 0, 0, 0])}
    for seed in range(10):
        clip, prompt = clips_of([row]).training_clip(0, np.random.default_rng(seed))
        green, white = clip["frames"][prompt - 2, 1] > 100, clip["frames"][prompt, 0] > 127
        assert (green & white).sum() / (green | white).sum() > 0.9


def test_a_made_up_clips_box_is_where_its_first_patch_went_with_or_without_the_cache(monkeypatch):
    monkeypatch.setattr("framecast.tracking.pairs._MADE_UP", 1)
    rows = [small_target(seed, length=3) for seed in range(2)]

    def drawn(clips, count):
        rngs = map(np.random.default_rng, range(count))
        return np.array([clips.training_clip(0, rng)[0]["frames"] for rng in rngs])

    frames = drawn(clips_of(rows), 60)
    boxes = np.array([windows.read_mask(mask / 255) for mask in frames[:, -1]])
    matched = windows.match_templates(2.5, frames[:, :3])
    assert np.median(iou(matched, boxes)) > 0.15 + np.median(iou(matched, boxes[::-1]))
    monkeypatch.setattr(frame_cache, "MOST_CACHED_BYTES", 0)
    assert np.array_equal(drawn(uncached := clips_of(rows), 5), frames[:5])
    assert uncached.is_slow


def test_a_move_that_leaves_the_window_is_counted_and_lowers_the_ceiling():
    row = small_target(0)
    row["boxes"][10:, 0] += 40
    clips = clips_of([row])
    assert any("beyond the search window" in change for change in clips.changes)
    assert generate.ceiling(clips, 1)["iou"] < 0.6
    assert generate.ceiling(clips_of([small_target(0)]), 1)["iou"] > 0.97


def test_predict_tracks_from_the_first_box_given_to_the_videos_end(tmp_path):
    framecast.train("tracking", scenes(), tmp_path / "run", **QUICK, frames=4)
    (tmp_path / "data/a").mkdir(parents=True)
    write_video(tmp_path / "data/a/img", moving_square(9)[0])
    (tmp_path / "data/a/groundtruth.txt").write_text("first_frame=3\n2,8,12,8\n")
    (boxes,) = answers = framecast.predict(tmp_path / "run", data=tmp_path / "data")
    assert (boxes.shape, boxes[2].tolist()) == ((9, 4), [2, 8, 12, 8])
    assert np.isnan(boxes[:2]).all()
    assert answers.confidence == [None]
    with pytest.raises(InputError, match="tracking has no confidences"):
        framecast.predict(tmp_path / "run", data=tmp_path / "data", min_confidence=0.5)
    with pytest.raises(InputError, match="first box is of frame 3, and the video has 2"):
        framecast.predict(tmp_path / "run", moving_square(2)[0], [None, None, [2, 8, 12, 8]])
    stored = tmp_path / "run/run.json"
    stored.write_text(stored.read_text().replace('"search": 2.5', '"search": -2.5'))
    with pytest.raises(InputError, match="is damaged"):
        framecast.predict(tmp_path / "run", data=tmp_path / "data")


def test_a_short_video_repeats_no_frame_in_a_window():
    row = small_target(0, length=3)
    assert clips_of([row], framecast.TASKS["tracking"]).changes
    assert not clips_of([row]).changes


def test_a_model_that_starts_from_a_tracker_sees_the_input_of_each_task(tmp_path):
    def context(name, tasks, **settings):
        framecast.train(tasks, [scenes()] * len(tasks), tmp_path / name, frames=3, **settings)
        return psvit.load(tmp_path / name).config.context

    again = {"init": tmp_path / "a", "steps": 1, "batch_size": 2}
    assert context("a", ["tracking"], **QUICK) == context("b", ["tracking"], **again) == 1
    assert context("c", ["tracking", "colorization"], **again) == 6


def test_a_model_that_cannot_compare_windows_tracks_in_whole_frames(tmp_path, caplog):
    framecast.train("tracking", scenes(), tmp_path / "a", **QUICK, frames=4, search=0)
    assert psvit.load(tmp_path / "a").config.stem_lag == 4
    caplog.clear()
    framecast.train("tracking", scenes(), tmp_path / "b", init=tmp_path / "a", steps=1, frames=4)
    assert "It tracks in whole frames" in caplog.text
    assert framecast.predict(tmp_path / "b", moving_square(9)[0], "0,8,12,8")[0].shape == (9, 4)
    with pytest.raises(InputError, match="search must be from"):
        framecast.preview("tracking", scenes(), search=1)


@pytest.mark.slow
def test_five_clips_teach_a_model_to_follow_a_small_target_that_it_never_saw(tmp_path):
    rows = [small_target(seed, dimming=4) for seed in range(9)]
    data = {"train": rows[:4], "val": rows[4:5], "test": rows[5:]}
    settings = {"steps": 600, "batch_size": 16, "stem_filters": 16, "width": 48, "ffn_dim": 96}
    settings |= {"precision": "fp32", "validations": 1}
    framecast.train("tracking", data, tmp_path / "run", **settings)
    metrics = framecast.evaluate(tmp_path / "run", data, tmp_path / "report")
    still, matched = metrics["baselines"]
    assert still["iou"] < 0.25 < 0.6 < metrics["iou"]
    assert matched == metrics["baseline"]
    assert "The windows that it searched" in (tmp_path / "report/index.html").read_text()
