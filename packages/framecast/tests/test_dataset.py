import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
from framecast_kit import (
    TEXT,
    class_folders,
    moving_square,
    read,
    write_video,
)

import framecast
import psvit
from framecast import TASKS, frame_cache, splits
from framecast.codecs import video as video_codec
from framecast.dataset import ClipDataset, Sampler, balanced_turns, load_data, subsample
from framecast.readers import ReadOptions
from framecast.splits import Hasher
from framecast.tasks import fitted


def test_an_epoch_shows_every_example_once_in_batches_of_like_length():
    rows = [
        {"text": f"w{n} " + "x " * (8 * (n % 2) + n % 4 // 2), "label": n % 2} for n in range(32)
    ]
    examples = read(TEXT, rows)
    task = fitted(framecast.TASKS[TEXT], examples)
    sampler = Sampler([ClipDataset(task, examples, Hasher())], 4, 0, whole_loss=False)
    shown = [sampler(number) for number in range(32)]
    assert len({item["frames"].numpy().tobytes() for item in shown}) == 32
    lengths = {frozenset(len(x["frames"]) for x in shown[i : i + 4]) for i in range(0, 32, 4)}
    assert {11, 12} in lengths
    assert all(max(batch) - min(batch) <= 1 for batch in lengths)
    assert all(
        item["loss_mask"].tolist() == [0] * (len(item["frames"]) - 1) + [1] for item in shown
    )


def test_a_sample_does_not_fall_in_step_with_the_datas_order():
    for period in (2, 5, 10):
        sample = subsample(range(1000 * period), 1000)
        assert [item // period for item in sample] == list(range(1000))
        counts = Counter(item % period for item in sample)
        assert min(counts[phase] for phase in range(period)) > 700 / period
    assert subsample("abc", 5) == list("abc")


def test_frames_past_the_temporary_files_limit_are_made_again(tmp_path, monkeypatch):
    examples = read("image-classification", class_folders(tmp_path))
    task = framecast.TASKS["image-classification"]
    kept = ClipDataset(task, examples, Hasher())
    monkeypatch.setattr(frame_cache, "MOST_CACHED_BYTES", 30_000)
    partly = ClipDataset(task, examples, Hasher())
    assert (kept.is_slow, partly.is_slow) == (False, True)
    assert all(np.array_equal(kept.prompt(i), partly.prompt(i)) for i in range(len(examples)))


def test_the_temporary_file_leaves_half_of_the_disk(tmp_path, monkeypatch):
    examples, frame = read("image-classification", class_folders(tmp_path)), 3 * 64 * 64
    free = iter(range(10 * frame, 0, -frame))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free)))
    kept = ClipDataset(framecast.TASKS["image-classification"], examples, Hasher())
    assert (kept.is_slow, kept._cache._file.seek(0, 2)) == (True, 5 * frame)


def test_a_trackers_training_opens_no_video_again(tmp_path, monkeypatch):
    films = [moving_square(3, row=row) for row in range(8)]
    rows = [
        {"video": write_video(tmp_path / f"{n}.gif", video), "boxes": boxes}
        for n, (video, boxes) in enumerate(films)
    ]
    opened, footage = [], psvit.Footage
    monkeypatch.setattr(psvit, "Footage", lambda path: opened.append(path) or footage(path))
    kept = ClipDataset(framecast.TASKS["tracking"], read("tracking", rows), Hasher())
    assert len(set(opened)) == len(kept) == 8
    opened.clear()
    for index in range(8):
        kept.training_clip(index, np.random.default_rng(0))
    assert opened == []


def test_an_array_is_converted_and_hashed_no_more_often_for_being_long(monkeypatch):
    convert, short_hash, counts = video_codec.to_uint8, splits.short_hash, []

    def counted(*parts):
        counts[-1] += any(np.size(part) > 100_000 for part in parts)
        return short_hash(*parts)

    monkeypatch.setattr(splits, "short_hash", counted)
    monkeypatch.setattr(video_codec, "to_uint8", lambda x: counted(x.copy()) and convert(x))
    for length in (60, 600):
        counts.append(0)
        video, boxes = moving_square(length)
        load_data(
            TASKS["tracking"], [{"video": video, "boxes": boxes}], ReadOptions(), 0
        ).full_digest()
    assert counts == [3, 3]


def test_a_file_is_read_forwards_and_once(tmp_path, monkeypatch):
    frames, asked = psvit.Footage.frames, []
    monkeypatch.setattr(psvit.Footage, "frames", lambda s, at: asked.extend(at) or frames(s, at))
    video, boxes = moving_square(100)
    row = {"video": write_video(tmp_path / "a.gif", video), "boxes": boxes}
    load_data(TASKS["tracking"], [row], ReadOptions(), 0)
    assert asked == list(range(100))


def test_an_array_that_its_owner_fills_again_is_read_again():
    codec, video = TASKS["colorization"].answer, np.zeros((5, 8, 8, 3))
    for level in (0, 1):
        video[:] = level
        assert codec.encode(codec.parse([video], None)).max() == 255 * level


def test_a_task_of_short_clips_gets_more_turns_and_still_shows_each_example_once():
    def clips(words):
        examples = read(TEXT, [{"text": f"{n} " * words, "label": n % 2} for n in range(12)])
        return ClipDataset(fitted(TASKS[TEXT], examples), examples, Hasher())

    sets = [clips(1), clips(4)]
    turns = balanced_turns(sets)
    assert turns == [2, 1]
    sampler = Sampler(sets, 2, 0, whole_loss=False, turns=turns)
    shown = [sampler(number)["frames"].numpy() for number in range(18)]
    assert [len(frames) for frames in shown[::2]] == [3, 6, 3] * 3
    assert len({frames.tobytes() for frames in shown}) == 18
