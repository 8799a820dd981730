import csv
import json

import h5py
import numpy as np
import pytest
from framecast_kit import AUDIO, IMAGE, QUICK, TEXT, command, read, scenes

import framecast
from framecast import InputError
from framecast.readers import ReadOptions, read_inputs


def test_every_row_of_a_table_is_answered_in_its_order(joint, tmp_path, monkeypatch, capsys):
    table, run = tmp_path / "new.csv", joint[0] / "run"
    texts = ["<b>item 3 is good", "=1+1, is bad", "good", "Ждать нечего совсем уже"]
    rows = [
        ["ID", "split", "Review", "label"],
        *([7 - n, "new", x, ""] for n, x in enumerate(texts)),
    ]
    with table.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    arguments = "predict", run, "--data", table, "--task", TEXT, "--column", "text=Review"
    for name in ("a.json", "a.csv"):
        assert command(monkeypatch, capsys, *arguments, "--out", tmp_path / name)[0] == 0
    stored = json.loads((tmp_path / "a.json").read_text())
    one_by_one = [framecast.predict(run, text) for text in texts]
    assert stored["answers"] == [found[0] for found in one_by_one]
    assert stored["answers"][:2] == ["praise", "blame"]
    assert stored["confidence"] == pytest.approx([x.confidence[0] for x in one_by_one], abs=1e-3)
    assert (stored["ids"], stored["records"][1]) == (list("7654"), f"{table}, line 3")
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        written = list(csv.DictReader(file))
    assert list(written[1]) == ["record", "id", "text", "answer", "confidence"]
    assert (written[1]["text"], written[1]["answer"]) == ("'=1+1, is bad", "blame")
    assert [float(row["confidence"]) for row in written] == stored["confidence"]
    lines = command(monkeypatch, capsys, *arguments, "--min-confidence", 0.5)[1].splitlines()
    assert [line.split("\t")[0] for line in lines[::3]] == ["praise", "(abstained)"]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("text\ngood\n\nbad\n", 4),
        ('text\n""\ngood\nbad\n', 3),
        ("id,text\n1,good\n,\n3,bad\n", 4),
        ('text\r\n"so\r\n\r\ngood"\r\nbad\r\n\r\n', None),
    ],
)
def test_an_empty_row_that_shifts_the_answers_is_named(joint, tmp_path, caplog, content, line):
    (table := tmp_path / "NEW.TXT").write_bytes(content.encode())
    assert len(framecast.predict(joint[0] / "run", data=table, task=TEXT)) == 2
    assert (f"first above line {line}." in caplog.text) if line else "skipped" not in caplog.text


def test_a_file_of_another_kind_is_not_taken_for_a_text(joint):
    with pytest.raises(InputError, match="is not a table"):
        framecast.predict(joint[0] / "run", data=joint[1][IMAGE] / "dark/0.png", task=TEXT)


def test_ids_of_any_type_reach_both_files_and_a_missing_one_stays_empty(joint, tmp_path):
    rows = [{"id": x, "text": "good"} for x in (np.int64(3), 0, np.nan)]
    for name in ("a.json", "a.csv"):
        framecast.predict(joint[0] / "run", data=rows, task=TEXT, out=tmp_path / name)
    assert json.loads((tmp_path / "a.json").read_text())["ids"] == ["3", "0", None]
    written = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [row["id"] for row in written] == ["3", "0", ""]


@pytest.mark.parametrize("task", [IMAGE, AUDIO])
def test_a_folder_is_answered_with_or_without_its_classes(joint, task):
    root, data = joint
    answers = framecast.predict(root / "run", data=data[task])
    assert (len(answers), list(answers)) == (40, [x.split("/")[-2] for x in answers.records])
    loose = sorted(data[task].iterdir())[0]
    assert framecast.predict(root / "run", data=loose, task=task) == [loose.name] * 20


def test_questions_are_answered_from_rows_without_answers(tmp_path):
    framecast.train("video-qa", scenes(), tmp_path / "run", **QUICK, frames=2)
    rows = [{"video": row["video"], "question": row["question"]} for row in scenes(3)]
    assert len(framecast.predict(tmp_path / "run", data=rows, out=tmp_path / "a.csv")) == 3
    assert (tmp_path / "a.csv").read_text().startswith("record,question,answer,confidence")


def test_a_simdata_sets_ood_clips_are_answered_though_they_never_train(tmp_path):
    shards = [{"file": f"{split}-00000.h5"} for split in ("train", "ood")]
    (tmp_path / "dataset.json").write_text(json.dumps({"format_version": 1, "shards": shards}))
    for shard in shards:
        with h5py.File(tmp_path / shard["file"], "w") as file:
            file["frames"] = np.zeros((1, 10, 3, 8, 8), np.uint8)
    assert len(read("colorization", tmp_path)) == 1
    assert len(read_inputs(framecast.TASKS["colorization"], tmp_path, ReadOptions())) == 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,n\nfine,1\n,2\n", {}, "line 3: the text is empty"),
        ("a,b\n1,2\n", {}, "Name it with --column text=NAME"),
        ("a good film\na bad one\n", {}, "add text as its first line"),
        ("text\nfine\n", {"data": ".", "out": "test.csv"}, "would become part of the data"),
        ("text\n", {}, "holds no input"),
        ("text\nfine\n", {"min_confidence": 80}, "from 0 to 1"),
        ("text\nfine\n", {"min_confidence": float("nan")}, "from 0 to 1"),
        ("text\nfine\n", {"out": "a.xlsx"}, "must end in"),
        ("text\nfine\n", {"out": "new.csv", "overwrite": True}, "is the input"),
    ],
)
def test_bad_data_is_refused_and_nothing_is_written(
    joint, tmp_path, monkeypatch, content, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text(content)
    usual = {"data": "new.csv", "task": TEXT, "out": "a.json"}
    with pytest.raises(InputError, match=message):
        framecast.predict(joint[0] / "run", **usual | options)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"new.csv": content}
