"""Frames that trained a model are not scored, in whatever clip they come."""

import numpy as np
import psvit_kit as kit
import pytest
import xarray
from PIL import Image

import psvit
from psvit.data import overlap, splitting
from psvit.data.sources import open_source

FIELDS = ("msl", "t2m")
DATA = kit.weather(130)
DATA["msl"] = (0 * DATA.msl + np.arange(130)[:, None, None]).astype("f4")  # each frame's number
PIXELS = np.arange(130, dtype=np.uint8)[:, None, None, None] + np.zeros((1, 8, 8), np.uint8)


def recorded(source, earlier=None, fields=FIELDS):
    """Of 100 frames, 70 train, 15 validate and 15 test."""
    hashes = splitting.Hashes()
    splits = splitting.for_training(open_source(source), 4, hashes)
    return splitting.record(splits, hashes, earlier, fields)


def scored(source, record, fields=FIELDS):
    clips = splitting.for_evaluation(open_source(source), "test", record, fields)
    blocks = (block for c in clips for block in c.blocks(c.start, c.start + c.length))
    return [int(frame[0, 0, 0]) for block in blocks for frame in block]


def during(*span):
    return DATA.isel(time=slice(*span))


@pytest.mark.parametrize("kind", ["xarray", "fields", "pixels"])
def test_a_slice_or_a_clip_that_has_grown_keeps_its_training_frames_out(kind):
    def cut(*span):
        whole = {"fields": kit.channels(DATA).astype(float), "pixels": PIXELS}
        return whole[kind][None, slice(*span)] if kind in whole else during(*span)

    record = recorded(cut(100))
    assert scored(cut(100), record) == list(range(85, 100))
    assert scored(cut(130), record) == list(range(85, 130))
    assert scored(cut(60, 95), record) == list(range(85, 95))
    assert scored(cut(100, 130), record) == list(range(100, 130))
    with pytest.raises(psvit.InputError, match="All of this data trained the model"):
        scored(cut(20, 80), record)


def test_what_comes_before_is_scored_and_other_variables_hide_nothing():
    record = recorded(during(30, 130))
    assert scored(DATA.assign(wind=DATA.t2m), record) == [*range(30), *range(115, 130)]


@pytest.mark.slow
def test_a_folder_of_frames_that_has_grown(tmp_path):
    def grown(length):
        for number, frame in enumerate(PIXELS[:length]):
            Image.fromarray(frame[0]).save(tmp_path / f"{number}.bmp")
        return tmp_path

    record = recorded(grown(100))
    assert scored(grown(110), record) == list(range(85, 110))


def test_long_data_keeps_fewer_marks_and_still_scores_none_that_trained(monkeypatch):
    exact = recorded(during(100))
    monkeypatch.setattr(overlap, "_MANY_MARKS", 1)
    record = recorded(during(100))
    assert len(record["marks"]) < len(exact["marks"]) / 5
    for start in range(40, 53):
        found = scored(during(start, 130), record)
        assert (85 <= found[0] <= 90, found[-1]) == (True, 129)


def test_clips_that_only_begin_alike_or_are_both_at_rest_are_whole():
    clips = np.random.default_rng(0).normal(size=(2, 100, 2, 8, 8)).astype("f4")
    clips[:, :30] = 0
    assert len(scored(clips[1:], recorded(clips[:1]))) == 100
    assert len(scored(clips[:1, 10:], recorded(clips[:1]))) == 15


def test_what_trained_a_parent_is_no_test_of_its_child():
    parent = recorded(during(110))  # frames from 94 are its test
    assert scored(during(100), recorded(during(100), parent)) == list(range(94, 100))
    assert scored(during(110), recorded(during(110), parent)) == list(range(94, 110))


def test_windows_of_one_series_are_pointed_out_in_training(caplog):
    frames = kit.channels(DATA)
    for step, is_noted in ((10, False), (5, True)):
        recorded([frames[start : start + 10] for start in range(0, 120, step)])
        assert ("share frames with training clips" in caplog.text) == is_noted


def test_a_record_of_the_first_release_says_what_it_cannot_see(caplog):
    record = recorded(during(100))
    old = {name: record[name] for name in ("trained", "held_out")}
    assert scored(during(100), old) == list(range(85, 100))
    scored(during(100, 130), record)
    assert "only whole" not in caplog.text
    scored(during(50), old)
    assert "knows its training clips only whole" in caplog.text


@pytest.mark.slow
def test_a_year_of_a_folder_or_a_folder_with_one_more(tmp_path):
    (folder := tmp_path / "years").mkdir()
    for start in (0, 30, 60):
        during(start, start + 30).to_netcdf(folder / f"{start}.nc")
    run = psvit.train(folder, tmp_path / "run", **kit.QUICK, steps=1, preset="tiny").folder
    with pytest.raises(psvit.InputError, match="All of this data trained the model"):
        psvit.evaluate(run, folder / "0.nc")
    with pytest.raises(psvit.InputError, match="All of this data trained the model"):
        psvit.evaluate(run, xarray.load_dataset(folder / "0.nc").roll(lon=5, roll_coords=True))
    during(90, 120).to_netcdf(folder / "90.nc")
    assert psvit.evaluate(run, folder, steps=1)["clips"] == (120 - 76) // 4
