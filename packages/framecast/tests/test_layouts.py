"""TGIF-QA, OTB and the spoken digits, on files written to their published layouts."""

import json

import numpy as np
import pytest
from framecast_kit import QUICK, chirp, moving_square, read, write_jsonl, write_video, write_wav

import framecast
from framecast import InputError
from framecast.dataset import ClipDataset
from framecast.splits import Hasher, hash_examples, split_for_training

AUDIO = "audio-classification"
CHOICES = "gif_name\tquestion\ta1\ta2\ta3\ta4\ta5\tanswer\ng\twhat ?\ta\tb\tc\td\te\t2\n"
TGIF = {
    "frameqa": "gif_name\tquestion\tanswer\ttype\tvid_id\tkey\ng\twho ?\tcat\t0\tFRAMEQA1\t5\n",
    "count": "gif_name\tquestion\tanswer\tvid_id\tkey\ng\tHow many times ?\t7\tCOUNT2\t5\n",
    "action": CHOICES,
    "transition": CHOICES,
}


def test_one_task_of_tgif_qa_is_read_and_the_rest_are_named(tmp_path, caplog):
    write_video(tmp_path / "gifs/g.gif", moving_square(3)[0])
    for task, text in TGIF.items():
        for split in ("Train", "Test", "Total"):
            (tmp_path / f"{split}_{task}_question.csv").write_text(text)
    for task, answer, rest in (("frameqa", "cat", "Count, Action"), ("count", "7", "Action")):
        found = [(e.split, e.fields["answer"]) for e in read("video-qa", tmp_path)]
        assert found == [("test", answer), ("train", answer)]
        assert f"Left out: {rest}, Transition." in caplog.text
        for path in tmp_path.glob(f"*_{task}_*"):
            path.unlink()
    for data in (tmp_path, tmp_path / "Train_action_question.csv"):
        with pytest.raises(InputError, match="multiple-choice"):
            read("video-qa", data)


def numbered(length):
    """Frame n, from 1, has n in its green and blue."""
    n = np.arange(1, length + 1)
    return np.tile(
        np.stack([0 * n, n // 200, n % 200], 1).astype(np.uint8)[:, None, None], (8, 8, 1)
    )


def box_lines(first, last):
    """The box of frame n has x = n / 1000."""
    return "".join(f"{n / 1000}\t1\t2\t2\r\n" for n in range(first, last + 1))


def frames_with_their_boxes(data):
    task = framecast.TASKS["tracking"]
    clips, used = ClipDataset(task, read("tracking", data), Hasher()), []
    for index in range(len(clips)):
        shown = (clips.answer(index)[:, :, -1, -1] @ [0, 200, 1]).tolist()
        boxed = (clips.truth(index)[:, 0] * 1000 / 8).round().tolist()
        assert shown == boxed + boxed[-1:] * (len(shown) - len(boxed))
        used += shown
    return min(used), max(used)


@pytest.mark.parametrize(
    ("name", "frames", "first", "last"),
    [
        ("David", 770, 300, 770),
        ("David", 471, 1, 471),
        ("Diving", 231, 1, 215),
        ("Football1", 81, 1, 74),
        ("Freeman3", 474, 1, 460),
        ("Freeman4", 297, 1, 283),
    ],
)
def test_otbs_short_lists_of_boxes_meet_their_frames(tmp_path, name, frames, first, last):
    write_video(tmp_path / name / "img", numbered(frames))
    (tmp_path / name / "groundtruth_rect.txt").write_text(box_lines(first, last))
    (tmp_path / name / "groundtruth_rect.1.txt").write_text("\r\n")
    low, high = frames_with_their_boxes(tmp_path)
    assert (low, last - 20 < high <= last) == (first, True)


def test_ones_own_boxes_say_where_they_start(tmp_path):
    write_video(tmp_path / "David/img", numbered(30))
    boxes = tmp_path / "David/groundtruth.txt"
    for line in ("first_frame=8", "# First frame: 8", '"first_frame","8",,'):
        boxes.write_text(f"{line}\r\n{box_lines(8, 20)}")
        assert frames_with_their_boxes(tmp_path) == (8, 20)
    for cell in (str(boxes), {"first_frame": 8, "boxes": np.loadtxt(boxes, skiprows=1).tolist()}):
        table = write_jsonl(tmp_path / "a.jsonl", [{"video": "David/img", "boxes": cell}])
        assert frames_with_their_boxes(table) == (8, 20)
    for line, message in (
        ("", "30 frames and 13 boxes.*first_frame=N"),
        ("first_frame=19", "end at frame 31, and the video has 30"),
        *((f"first_frame={x}", "must be a whole number") for x in (0, -2, 1.5, "", "x", "9" * 30)),
    ):
        boxes.write_text(f"{line}\n{box_lines(8, 20)}")
        with pytest.raises(InputError, match=message):
            read("tracking", tmp_path / "David")


def spoken(folder, speakers):
    for number, speaker in enumerate(speakers):
        for digit, take in ((7, 0), (8, 4), (7, 5), (8, 10)):
            samples = chirp(8000, 200 + 20 * number + take, 0.05)
            write_wav(folder / speaker / f"{digit}_{speaker}_{take}.wav", samples, 8000)
    return folder


def speakers_by_split(folder, **options):
    task = framecast.TASKS[AUDIO]
    items = hash_examples(task, read(AUDIO, folder, **options), Hasher())
    splits = split_for_training(task, items, 0)[0]
    return [{x.example.fields["audio"].parent.name for x in part} for part in splits.values()]


def test_audio_mnist_has_the_first_fold_of_its_paper(tmp_path):
    train, val, test = speakers_by_split(spoken(tmp_path, [f"{n:02}" for n in range(1, 61)]))
    assert set(map(int, test)) == {26, 52, 60, 18, 32, 42, 5, 13, 22, 33, 45, 51}
    assert set(map(int, val)) == {12, 47, 59, 15, 27, 41, 4, 11, 21, 31, 44, 50}
    assert (len(train), train & (val | test)) == (36, set())


def test_speakers_are_kept_apart_except_in_free_spoken_digits_own_split(tmp_path, caplog):
    assert (
        list(map(len, speakers_by_split(spoken(tmp_path / "own", ["01", "02", "ann"])))) == [1] * 3
    )
    assert "both sides" not in caplog.text
    fsdd = spoken(tmp_path / "fsdd", ["george", "lucas", "theo"])
    assert {e.fields["audio"].stem[-2:] for e in read(AUDIO, fsdd) if e.split == "test"} == {
        "_0",
        "_4",
    }
    assert "both sides" in caplog.text
    assert list(map(len, speakers_by_split(fsdd, group_by="speaker"))) == [1] * 3
    with pytest.raises(InputError, match="no accent to group by"):
        read(AUDIO, tmp_path / "own", group_by="accent")


def test_a_run_of_the_first_release_keeps_its_split(tmp_path, monkeypatch):
    data, settings = spoken(tmp_path / "data", ["01", "02", "03", "04"]), QUICK | {"steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr("framecast.readers.folders._LEAST_SPEAKERS", 99)
        path = framecast.train(AUDIO, data, tmp_path / "old", **settings).folder / "run.json"
    stored = json.loads(path.read_text())
    del stored["framecast"]["tasks"][AUDIO]["splits_speakers"]
    path.write_text(json.dumps(stored))
    for name in ("old", "new", "new"):
        framecast.train(AUDIO, data, tmp_path / name, **settings)
    framecast.export(tmp_path / "old", tmp_path / "export")
    counts = [
        framecast.evaluate(tmp_path / name, data)["examples"] for name in ("old", "export", "new")
    ]
    assert counts == [8, 8, 4]
