import shutil

import numpy as np
import pytest
from framecast_kit import class_folders, moving_square, read, sentences

import framecast
from framecast import InputError
from framecast.splits import Hasher, hash_examples, select_for_evaluation, split_for_training

TEXT = "text-classification"


def named(task, data, **options):
    return hash_examples(framecast.TASKS[task], read(task, data, **options), Hasher())


def divided(task, data, seed=0, **options):
    return split_for_training(framecast.TASKS[task], named(task, data, **options), seed)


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
    kept, overlap = select_for_evaluation(named(task, tmp_path / "b"), "test", record)
    contents = [
        {i.example.fields["image"].read_bytes() for i in part} for part in (kept, splits["test"])
    ]
    assert contents[0] == contents[1]
    assert overlap["left_out"] == 27
    with pytest.raises(InputError, match="All of this data trained"):
        select_for_evaluation(splits["train"], "test", record)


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
    assert len(select_for_evaluation(named("colorization", data), "test", record)[0]) == 2


def test_an_input_that_groups_share_does_not_carry_them_into_training():
    rows = [row | {"writer": n // 5} for n, row in enumerate(sentences(50))]
    rows += [{"text": "thanks", "label": "praise", "writer": n} for n in range(10)]
    splits, record = divided(TEXT, rows, group_by="writer")
    assert len({(i.example.group, name) for name, part in splits.items() for i in part}) == 10
    kept, _ = select_for_evaluation(named(TEXT, rows, group_by="writer"), "test", record)
    assert texts(kept) == texts(splits["test"]) != set()


def test_two_objects_in_one_video_are_cut_at_the_same_time():
    video, boxes = moving_square(100)
    late = [[0, 0, 0, 0]] * 10 + boxes[10:]
    splits, _ = divided("tracking", [{"video": video, "boxes": x} for x in (boxes, late)])
    starts = [[item.example.fields["video"].start for item in part] for part in splits.values()]
    assert max(starts[0]) + 20 <= min(starts[1]) <= max(starts[1]) + 20 <= min(starts[2])


def test_a_group_may_be_a_number_and_too_few_groups_are_counted():
    rows = [framecast.Example(row, group=n // 5) for n, row in enumerate(sentences(50))]
    assert [len(part) for part in divided(TEXT, rows)[0].values()] == [40, 5, 5]
    with pytest.raises(InputError, match="10 examples, in groups that number 2,"):
        divided(TEXT, rows[:10])


def test_mappings_are_told_apart_by_all_that_they_hold():
    signals = [{"rate": 8, "samples": np.arange(5000) == peak} for peak in (2000, 2001)]
    first, second = map(Hasher().of, signals)
    assert second != first == Hasher().of(dict(reversed(signals[0].items())))
