import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from framecast_kit import class_folders, moving_square, read, sentences, write_video

import framecast
import psvit
from framecast import InputError, clips, splitting
from framecast.identity import Identities
from framecast.lessons import Lessons
from framecast.preparing import spread
from framecast.tasks.task import fitted

TEXT = "text-classification"


def named(task, data, **options):
    return splitting.named(framecast.TASKS[task], read(task, data, **options), Identities())


def divided(task, data, seed=0, **options):
    return splitting.for_training(framecast.TASKS[task], named(task, data, **options), seed)


def texts(items):
    return {item.example.fields["text"] for item in items}


def test_a_split_follows_the_seed_and_content_alone():
    rows = sentences(200)
    splits, _ = divided(TEXT, rows)
    assert [len(part) for part in splits.values()] == [160, 20, 20]
    assert texts(divided(TEXT, rows[::-1] + rows[:50])[0]["test"]) == texts(splits["test"])
    assert texts(divided(TEXT, rows, seed=1)[0]["test"]) != texts(splits["test"])


def test_evaluation_never_sees_a_training_example_however_it_is_renamed(tmp_path):
    task = "image-classification"
    splits, record = divided(task, class_folders(tmp_path / "a", each=15))
    for number, path in enumerate(sorted((tmp_path / "a").glob("*/*"))):
        (tmp_path / "b" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "b" / path.parent.name / f"x{number}.png")
    kept, overlap = splitting.for_evaluation(named(task, tmp_path / "b"), "test", record)
    contents = [
        {i.example.fields["image"].read_bytes() for i in part} for part in (kept, splits["test"])
    ]
    assert contents[0] == contents[1]
    assert overlap["left_out"] == 27
    with pytest.raises(InputError, match="All of this data trained"):
        splitting.for_evaluation(splits["train"], "test", record)


def test_groups_stay_whole_and_a_rare_label_trains():
    rows = [row | {"writer": n // 5} for n, row in enumerate(sentences(100))]
    for seed in range(10):
        splits, _ = divided(
            TEXT, [*rows, {"text": "odd", "label": "rare", "writer": 99}], seed, group_by="writer"
        )
        homes = {(item.example.group, name) for name, part in splits.items() for item in part}
        assert len(homes) == 21
        assert "odd" in texts(splits["train"])


def test_phrases_go_with_their_sentence_and_dev_is_kept_for_the_final_score():
    wholes = [f"a{n} b{n} c{n} good" for n in range(50)]
    rows = [
        {"text": " ".join(s.split()[i:j]), "label": 1}
        for s in wholes
        for i, j in ((0, 4), (0, 2), (1, 3), (3, 4))
    ]
    splits, _ = divided(TEXT, {"train": rows, "dev": [{"text": "other", "label": 1}, rows[0]]})
    assert texts(splits["test"]) == {"other", wholes[0]}
    assert wholes[0] not in texts(splits["train"])
    held_out = {word for text in texts(splits["val"]) for word in text.split()}
    assert len(splits["val"]) == 5
    assert held_out & {word for text in texts(splits["train"]) for word in text.split()} == {"good"}


def test_one_video_is_split_by_time():
    splits, record = divided("colorization", data := [{"video": moving_square(100)[0]}])
    starts = {
        name: [i.example.fields["video"].start for i in part] for name, part in splits.items()
    }
    assert starts == {"train": [0, 10, 20, 30, 40, 50], "val": [60, 70], "test": [80, 90]}
    assert len(splitting.for_evaluation(named("colorization", data), "test", record)[0]) == 2


def test_an_epoch_shows_every_example_once_in_batches_of_like_length():
    rows = [
        {"text": f"w{n} " + "x " * (8 * (n % 2) + n % 4 // 2), "label": n % 2} for n in range(32)
    ]
    examples = read(TEXT, rows)
    task = fitted(framecast.TASKS[TEXT], examples)
    lessons = Lessons([clips.Clips(task, examples, Identities())], 4, 0, whole_loss=False)
    shown = [lessons(number) for number in range(32)]
    assert len({item["frames"].numpy().tobytes() for item in shown}) == 32
    lengths = {frozenset(len(x["frames"]) for x in shown[i : i + 4]) for i in range(0, 32, 4)}
    assert {11, 12} in lengths
    assert all(max(batch) - min(batch) <= 1 for batch in lengths)
    assert all(
        item["loss_mask"].tolist() == [0] * (len(item["frames"]) - 1) + [1] for item in shown
    )


def test_frames_past_the_temporary_files_limit_are_made_again(tmp_path, monkeypatch):
    examples = read("image-classification", class_folders(tmp_path))
    task = framecast.TASKS["image-classification"]
    kept = clips.Clips(task, examples, Identities())
    monkeypatch.setattr(clips, "MOST_KEPT_BYTES", 30_000)
    partly = clips.Clips(task, examples, Identities())
    assert (kept.is_slow, partly.is_slow) == (False, True)
    assert all(np.array_equal(kept.prompt(i), partly.prompt(i)) for i in range(len(examples)))


def test_an_input_that_groups_share_does_not_carry_them_into_training():
    rows = [row | {"writer": n // 5} for n, row in enumerate(sentences(50))]
    rows += [{"text": "thanks", "label": "praise", "writer": n} for n in range(10)]
    splits, record = divided(TEXT, rows, group_by="writer")
    assert len({(i.example.group, name) for name, part in splits.items() for i in part}) == 10
    kept, _ = splitting.for_evaluation(named(TEXT, rows, group_by="writer"), "test", record)
    assert texts(kept) == texts(splits["test"]) != set()


def test_two_objects_in_one_video_are_cut_at_the_same_time():
    video, boxes = moving_square(100)
    late = [[0, 0, 0, 0]] * 10 + boxes[10:]
    splits, _ = divided("tracking", [{"video": video, "boxes": x} for x in (boxes, late)])
    starts = [[item.example.fields["video"].start for item in part] for part in splits.values()]
    assert max(starts[0]) + 20 <= min(starts[1]) <= max(starts[1]) + 20 <= min(starts[2])


def test_a_sample_does_not_fall_in_step_with_the_datas_order():
    for period in (2, 5, 10):
        sample = spread(range(1000 * period), 1000)
        assert [item // period for item in sample] == list(range(1000))
        counts = Counter(item % period for item in sample)
        assert min(counts[phase] for phase in range(period)) > 700 / period
    assert spread("abc", 5) == list("abc")


def test_a_group_may_be_a_number_and_too_few_groups_are_counted():
    rows = [framecast.Example(row, group=n // 5) for n, row in enumerate(sentences(50))]
    assert [len(part) for part in divided(TEXT, rows)[0].values()] == [40, 5, 5]
    with pytest.raises(InputError, match="10 examples, in groups that number 2,"):
        divided(TEXT, rows[:10])


def test_mappings_are_told_apart_by_all_that_they_hold():
    signals = [{"rate": 8, "samples": np.arange(5000) == peak} for peak in (2000, 2001)]
    first, second = map(Identities().of, signals)
    assert second != first == Identities().of(dict(reversed(signals[0].items())))


def test_the_temporary_file_leaves_half_of_the_disk(tmp_path, monkeypatch):
    examples, frame = read("image-classification", class_folders(tmp_path)), 3 * 64 * 64
    free = iter(range(10 * frame, 0, -frame))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free)))
    kept = clips.Clips(framecast.TASKS["image-classification"], examples, Identities())
    assert (kept.is_slow, kept._file.seek(0, 2)) == (True, 5 * frame)


def test_a_trackers_training_opens_no_video_again(tmp_path, monkeypatch):
    films = [moving_square(3, row=row) for row in range(8)]
    rows = [
        {"video": write_video(tmp_path / f"{n}.gif", video), "boxes": boxes}
        for n, (video, boxes) in enumerate(films)
    ]
    opened, footage = [], psvit.Footage
    monkeypatch.setattr(psvit, "Footage", lambda path: opened.append(path) or footage(path))
    kept = clips.Clips(framecast.TASKS["tracking"], read("tracking", rows), Identities())
    assert len(set(opened)) == len(kept) == 8
    opened.clear()
    for index in range(8):
        kept.whole(index, np.random.default_rng(0))
    assert opened == []
