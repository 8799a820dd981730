import gzip
import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from framecast_kit import (
    chirp,
    class_folders,
    moving_square,
    picture,
    read,
    sentences,
    write_jsonl,
    write_video,
    write_wav,
)

import framecast
from framecast import InputError
from framecast.dataset import ClipDataset
from framecast.splits import Hasher

TEXT = "text-classification"
ROWS = [("Très bon, vraiment", "yes"), ('"Bad" film; dull', "no")]
CLEAN = 'text,label\n"Très bon, vraiment",yes\n"""Bad"" film; dull",no\n'
SAVED = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "wide.csv": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "excel.CSV": CLEAN.replace("\n", "\r\n\r\n").encode("cp1252"),
    "title.csv": ("Review text, 2026\n,\n" + CLEAN.replace("text,label", " Text , LABEL")).encode(),
    "comma.csv": ("Review, exported in May\n" + CLEAN).encode(),
    "semi.csv": (
        'sep=;\nid;sentence;class;\n1;Très bon, vraiment;yes;\n2;"""Bad"" film; dull";no;\n'
    ).encode(),
    "glue.tsv": 'sentence\tlabel\nTrès bon, vraiment \tyes\n"Bad" film; dull\tno'.encode(),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "list.json": json.dumps([{"Text": t, "label": x} for t, x in ROWS], indent=1).encode("utf-16"),
    "lines.jsonl": "\r\n\r\n".join(json.dumps({"text": t, "label": x}) for t, x in ROWS).encode(
        "utf-8-sig"
    ),
}


def pairs(examples, *names):
    return [tuple(example.fields[name] for name in names) for example in examples]


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert pairs(read(TEXT, tmp_path / name), "text", "label") == ROWS


@pytest.mark.parametrize(
    ("name", "stored", "message"),
    [
        ("a.csv", "text,label\nfine,1\nno, comma,1\n", "line 3: 3 fields"),
        ("a.csv", 'text,label\nfine,1\n"open,1\n', "line 3: the row"),
        ("a.csv", "body,label\nfine,1\n", "--column text=NAME"),
        ("a.csv", "text,label\nfine,\n", "line 2: the label is empty"),
        ("a.csv", "text,label\nfine," + "x" * 51, "line 2: the label .* is too long to draw"),
        ("a.csv", "text,label,split\nfine,1,later", "line 2: the split must be"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text"\n', "line 2: .*not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '["a"]', "record 1: a record must have named fields"),
        ("a.csv", "", "holds no examples"),
        ("a.tar.gz", "", "Unpack it"),
    ],
)
def test_a_bad_table_is_named_with_its_line(tmp_path, name, stored, message):
    (tmp_path / name).write_text(stored)
    with pytest.raises(InputError, match=message):
        read(TEXT, tmp_path / name)


def test_class_folders_with_splits_and_wrappers(tmp_path):
    for split in ("train", "Test"):
        class_folders(tmp_path / "set" / split / "images", each=11)
    (tmp_path / "set/train/images/cat/.DS_Store").touch()
    examples = read("image-classification", tmp_path)
    assert {(e.split, e.fields["label"]) for e in examples} == {
        (s, c) for s in ("train", "test") for c in ("cat", "dog")
    }
    assert [e.fields["image"].stem for e in examples[:11]] == list(map(str, range(11)))


def test_spoken_digits_keep_their_own_test_split_or_split_by_speaker(tmp_path):
    for speaker in ("01", "02"):
        for take in (0, 4, 5, 10):
            for digit in (7, 8):
                write_wav(tmp_path / speaker / f"{digit}_{speaker}_{take}.wav", chirp(8000), 8000)
    examples = read("audio-classification", tmp_path)
    assert [(e.fields["label"], e.split) for e in examples[:4]] == [
        ("7", s) for s in ["test"] * 2 + ["train"] * 2
    ]
    by_speaker = read("audio-classification", tmp_path, group_by="speaker")
    assert {(e.group, e.split) for e in by_speaker} == {("01", None), ("02", None)}


def test_idx_files(tmp_path):
    images = np.arange(3 * 16, dtype=np.uint8).reshape(3, 4, 4)
    stored = struct.pack(">4I", 0x803, 3, 4, 4) + images.tobytes()
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(stored))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(struct.pack(">2I3B", 0x801, 3, 7, 0, 2))
    found = pairs(read("image-classification", tmp_path), "image", "label")
    assert [label for _, label in found] == ["7", "0", "2"]
    assert np.array_equal(found[1][0], images[1])
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(stored[:-1])
    with pytest.raises(InputError, match="not a whole idx file"):
        read("image-classification", tmp_path)


def test_datasets_objects_and_saved_folders(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        img=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"])
    )
    table = datasets.Dataset.from_dict(
        {"img": [picture(n) for n in range(3)], "label": [0, 1, 1]}, features
    )
    blank = datasets.Dataset.from_dict({"img": [picture(9)], "label": [-1]}, features)
    parts = datasets.DatasetDict(
        train=table.select([2, 0]), validation=table.select([1]), test=blank
    )
    parts.save_to_disk(tmp_path / "saved")
    codec = framecast.Image("image")
    for data in (parts, tmp_path / "saved"):
        examples = read("image-classification", data)
        assert [(e.fields["label"], e.split) for e in examples] == [
            ("dog", "train"),
            ("cat", "train"),
            ("dog", "val"),
        ]
        assert np.array_equal(codec.encode(examples[0].fields["image"]), codec.encode(picture(2)))


def test_clevrer_tgif_and_tinyvirat(tmp_path):
    video, _ = moving_square(4)
    clip = write_video(tmp_path / "video_10000-11000/video_10000.mp4", video)
    questions = [{"question": "How many?", "answer": "1"}, {"question": "Why?", "choices": []}]
    (tmp_path / "train.json").write_text(
        json.dumps([{"video_filename": clip.name, "questions": questions}])
    )
    ((found, *rest),) = pairs(read("video-qa", tmp_path), "video", "question", "answer")
    assert (found.video, rest) == (clip, ["How many?", "1"])

    gif, table = write_video(tmp_path / "gifs/tumblr_1.gif", video), tmp_path / "Test_frameqa.csv"
    table.write_text(
        "gif_name\tquestion\tanswer\tdescription\ntumblr_1\twhat , here ?\tcat\ta cat\n"
    )
    (example,) = read("video-qa", table)
    assert (example.fields["video"].video, set(example.fields)) == (
        gif,
        {"video", "question", "answer"},
    )

    tubes = [{"path": "video_10000-11000/video_10000.mp4", "label": ["Opening", "carrying"]}]
    for stored in (tubes, {"tubes": tubes}):
        (tmp_path / "tiny.json").write_text(json.dumps(stored))
        assert pairs(read("video-classification", tmp_path / "tiny.json"), "labels") == [
            (("carrying", "opening"),)
        ]


def test_lasot_and_otb(tmp_path):
    video, boxes = moving_square(45)
    for name, file, gap in (
        ("cat/cat-1", "groundtruth.txt", ","),
        ("Crossing", "groundtruth_rect.txt", "\t"),
    ):
        write_video(tmp_path / name / "img", video)
        (tmp_path / name / file).write_text("\r\n".join(gap.join(map(str, box)) for box in boxes))
    (tmp_path / "cat/cat-1/out_of_view.txt").write_text(",".join("1" * 2 + "0" * 43))
    (tmp_path / "testing_set.txt").write_text("Crossing\n")
    found = [(e.split, e.fields["video"].start) for e in read("tracking", tmp_path)]
    assert found == [("train", 2), ("train", 22), ("test", 0), ("test", 20)]


def test_bad_records_are_named_together_before_training(tmp_path):
    class_folders(tmp_path / "pictures")
    rows = [{"file": f"pictures\\cat\\{n}.png", "label": "cat"} for n in range(10)]
    with pytest.raises(InputError, match=r"(?s)2 records.*line 9: .*8\.png is missing.*line 10"):
        framecast.preview("image-classification", write_jsonl(tmp_path / "a.jsonl", rows))
    (tmp_path / "pictures/dog/3.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"3\.png is corrupt"):
        framecast.train("image-classification", tmp_path / "pictures", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for bad, message in (
        ({"text": " ", "label": "praise"}, "line 41: the text is empty"),
        (
            {"text": "new", "label": "prase", "split": "test"},
            "line 41: the label 'prase' is unseen",
        ),
    ):
        with pytest.raises(InputError, match=message):
            framecast.preview(TEXT, write_jsonl(tmp_path / "a.jsonl", [*sentences(), bad]))
    video, boxes = moving_square(3)
    write_video(tmp_path / "a.mp4", video)
    for wrong, message in (
        ([*boxes[:2], [48, 0, 5, 5]], r"box 3 \(48,0,5,5\) is outside"),
        (boxes[:2], "the video has 3 frames and 2"),
    ):
        with pytest.raises(InputError, match=f"line 1: {message}"):
            read(
                "tracking", write_jsonl(tmp_path / "a.jsonl", [{"video": "a.mp4", "boxes": wrong}])
            )
    (tmp_path / "b.wav").write_bytes(b"RIFF....")
    with pytest.raises(InputError, match=r"b\.wav is corrupt"):
        framecast.Audio("audio").encode(tmp_path / "b.wav")


def homes(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return {(e.split, e.fields["label"]) for e in read("image-classification", root)}


def test_a_folder_is_a_split_or_a_class_by_its_neighbours(tmp_path):
    kaggle = ["training_set/cat/1.png", "training_set/dog/1.png", "test_set/cat/1.png", "new/1.png"]
    assert homes(tmp_path / "a", *kaggle) == {("train", "cat"), ("train", "dog"), ("test", "cat")}
    assert homes(tmp_path / "b", "bus/1.png", "train/1.png") == {(None, "bus"), (None, "train")}
    assert homes(tmp_path / "c", "cat/train/1.png", "cat/test/1.png") == {
        ("train", "cat"),
        ("test", "cat"),
    }
    with pytest.raises(InputError, match="hold the same classes"):
        homes(tmp_path / "d", *(f"{a}/{b}/1.png" for a in ("train", "kept") for b in ("x", "y")))


def test_no_table_is_passed_over_in_silence(tmp_path, caplog):
    for name in ("data.csv", "test.csv"):
        (tmp_path / name).write_text("image,label\n1.png,cat\n")
    with pytest.raises(InputError, match=r"Is data\.csv the training data"):
        homes(tmp_path)
    (tmp_path / "train.csv").write_text("image,label\n1.png,dog\n")
    assert homes(tmp_path, "train/1.png", "test/1.png") == {("train", "dog"), ("test", "cat")}
    assert "not read: data.csv" in caplog.text
    assert f"1.png is {tmp_path / 'test/1.png'}" in caplog.text


def test_short_videos_are_scored_without_their_padding_and_unused_frames_are_counted(caplog):
    video, boxes = moving_square(39)
    for task in ("tracking", "colorization"):
        examples = read(task, [{"video": video[:5], "boxes": boxes[:5]}])
        assert len(ClipDataset(framecast.TASKS[task], examples, Hasher()).truth(0)) == 5
    read("tracking", [{"video": video, "boxes": boxes}])
    assert "19 frames are in no segment" in caplog.text
    with pytest.raises(InputError, match="fractions of the frame"):
        read("tracking", [{"video": video, "boxes": np.array(boxes) / 48}])


def test_doubled_split_folders_and_classes_that_sound_like_splits(tmp_path):
    doubled = [f"seg_{s}/seg_{s}/{c}/1.jfif" for s in ("train", "test") for c in ("sea", "sky")]
    assert homes(tmp_path / "a", *doubled, "seg_pred/seg_pred/1.png") == {
        (s, c) for s in ("train", "test") for c in ("sea", "sky")
    }
    classes = ["bullet_train", "test_tube", "cat", "dog", "owl"]
    assert homes(tmp_path / "b", *(f"{c}/1.png" for c in classes)) == {(None, c) for c in classes}


def test_pictures_without_their_table_do_not_train_as_one_class(tmp_path, caplog):
    class_folders(tmp_path, each=20, classes=["images"])
    rows = [{"file": f"images/{n}.png", "label": n % 2} for n in range(20)]
    table = write_jsonl(tmp_path / "pets.jsonl", rows)
    with pytest.raises(InputError, match="has the label 'images'"):
        framecast.preview("image-classification", tmp_path)
    assert "not read: pets.jsonl" in caplog.text
    assert framecast.preview("image-classification", table)["vocabulary"] == ["0", "1"]


def test_a_table_of_something_else_does_not_hide_the_folders(tmp_path, caplog):
    (tmp_path / "metadata.json").write_text('{"licence": "none"}')
    assert homes(tmp_path, "cat/1.png", "dog/1.png") == {(None, "cat"), (None, "dog")}
    assert "metadata.json is not read" in caplog.text
    with pytest.raises(InputError, match="there is no photo"):
        read("image-classification", tmp_path, columns={"image": "photo"})


def test_files_that_cannot_be_read_are_named(tmp_path):
    with pytest.raises(InputError, match=r"such as .*1\.heic, .* end in .*\.png"):
        homes(tmp_path, "cat/1.heic", "dog/1.heic")
    (tmp_path / "a.xls").touch()
    with pytest.raises(InputError, match="Save it as xlsx or CSV"):
        read(TEXT, tmp_path / "a.xls")
    with pytest.raises(InputError, match=r"no groundtruth\.txt"):
        read("tracking", tmp_path)


def test_a_stray_file_does_not_turn_digits_into_speakers(tmp_path, caplog):
    names = [f"{s}/{digit}_{s}_0.wav" for s in ("ann", "bob") for digit in range(10)]
    for name in (*names, "ann/0_ann_0 (1).wav"):
        write_wav(tmp_path / name, np.zeros(9), 8000)
    assert {e.fields["label"] for e in read("audio-classification", tmp_path)} == set("0123456789")
    assert "0_ann_0 (1).wav" in caplog.text
    write_wav(tmp_path / "noise/hum.wav", np.zeros(9), 8000)
    labels = {e.fields["label"] for e in read("audio-classification", tmp_path)}
    assert labels == {"ann", "bob", "noise"}


@pytest.mark.parametrize("start", ["/content/drive/set/", "C:\\Users\\me\\set\\"])
def test_whole_paths_from_another_machine(tmp_path, start):
    class_folders(tmp_path, each=1)
    rows = [{"file": f"{start}{name}/0.png", "label": name} for name in ("cat", "dog", "owl")]
    examples = read("image-classification", write_jsonl(tmp_path / "a.jsonl", rows[:2]))
    assert [e.fields["image"] for e in examples] == [tmp_path / "cat/0.png", tmp_path / "dog/0.png"]
    with pytest.raises(InputError, match=r"line 3: .* is missing"):
        read("image-classification", write_jsonl(tmp_path / "a.jsonl", rows))


def test_a_video_file_with_its_boxes_beside_it(tmp_path):
    video, boxes = moving_square(3)
    clip = write_video(tmp_path / "walk/clip.mp4", video)
    np.savetxt(tmp_path / "walk/groundtruth.txt", boxes)
    assert [e.fields["video"].video for e in read("tracking", tmp_path)] == [clip]


def test_a_test_split_is_left_out_only_if_it_has_no_answer_at_all(tmp_path, caplog):
    write_jsonl(tmp_path / "train.jsonl", sentences(4))
    write_jsonl(tmp_path / "test.jsonl", [{"text": "a"}, {"text": "b", "label": float("nan")}])
    assert len(read(TEXT, tmp_path)) == 4
    assert "2 test records have no answers" in caplog.text
    write_jsonl(tmp_path / "test.jsonl", [{"text": "a"}, *sentences(2)])
    with pytest.raises(InputError, match="line 1: the record has no label"):
        read(TEXT, tmp_path)


def test_a_data_frame_whose_empty_cells_are_not_the_word_nan():
    frame = pytest.importorskip("pandas").DataFrame(sentences()).assign(split=np.nan)
    assert pairs(read(TEXT, frame), "text") == [(row["text"],) for row in sentences()]
    frame.loc[6, "text"] = np.nan
    with pytest.raises(InputError, match="Example 7: the text is empty"):
        framecast.preview(TEXT, frame)


def test_bad_records_of_every_split_are_named_at_once():
    rows = [*sentences(), *({"text": "", "label": "praise", "split": "test"} for _ in range(11))]
    rows += [{"text": "new", "label": "prase", "split": "val"}]
    with pytest.raises(InputError, match=r"(?s)12 records.*'prase'.*is empty.*and 2 more"):
        framecast.preview(TEXT, rows)


def test_parquet_files_as_the_hub_lays_them_out(tmp_path, monkeypatch, caplog):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    names = ["test-00000", "train-00000-of-00002", "train-00001-of-00002", "unsupervised-00000"]
    parts = {name: datasets.Dataset.from_list([{"text": name, "label": "a"}]) for name in names}
    for name, part in parts.items():
        part.to_parquet(tmp_path / "set/data" / f"{name}.parquet")
    for data in (datasets.DatasetDict(parts), tmp_path / "set"):
        found = [(e.fields["text"], e.split) for e in read(TEXT, data)]
        assert found == list(zip(names, ["test", "train", "train"], strict=False))
    assert caplog.text.count("is not train, val or test") == 2


def test_a_tasks_own_reader_may_give_plain_records(tmp_path):
    task = replace(framecast.TASKS[TEXT], reader=lambda _: sentences())
    assert framecast.preview(task, tmp_path)["examples"] == {"train": 32, "val": 4, "test": 4}


def test_lists_in_a_data_frame_that_was_saved_and_loaded(tmp_path):
    pandas = pytest.importorskip("pandas")
    video, boxes = moving_square(3)
    path = str(write_video(tmp_path / "a.gif", video))
    rows = [{"video": path, "labels": labels, "boxes": boxes} for labels in (["a", "b"], [])]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f"video,labels\n{path},a;b\n{path},\n")
    stored = pandas.read_parquet(tmp_path / "a.parquet")
    for table in (stored, pandas.read_csv(tmp_path / "a.csv")):
        assert pairs(read("video-classification", table), "labels") == [(("a", "b"),), ((),)]
    assert read("tracking", stored)[0].fields["video"].boxes.tolist() == boxes


def test_a_path_in_place_of_a_splits_examples_is_refused(tmp_path):
    for path in (tmp_path / "a.csv", "a.csv"):
        with pytest.raises(InputError, match="The train split must hold examples"):
            read(TEXT, {"train": path})


def test_a_link_to_no_boxes_is_named(tmp_path):
    (tmp_path / "groundtruth.txt").symlink_to(tmp_path / "gone.txt")
    with pytest.raises(InputError, match=r"groundtruth\.txt: cannot be read"):
        read("tracking", tmp_path)


def test_a_note_on_columns_is_given_once_for_a_list_and_not_for_each_record(caplog):
    rows = [row | {"sentence": "other"} for row in sentences(4)]
    examples = read(TEXT, {"train": [*rows, framecast.Example(sentences()[4])]})
    assert [e.place for e in examples] == [f"Train example {n}" for n in range(1, 6)]
    assert caplog.text.count("is read as the text") == 1
