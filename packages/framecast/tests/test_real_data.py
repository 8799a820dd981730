"""Every label of every public set reads back from its true frame."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import framecast
from framecast.codecs.labels import parse_label

pytestmark = pytest.mark.real_data
MEDIA = Path(os.environ.get("REAL_DATA", "")) / "media"


@pytest.mark.parametrize(
    ("task", "source", "tested"),
    [
        ("text-classification", "sst2", 872),
        ("image-classification", "mnist", 1000),
        ("image-classification", "cifar10/cifar10_test_jpg.tar.gz", 1000),
        ("audio-classification", "audio/fsdd_recordings.tar.gz", 300),
    ],
)
def test_whole_sets(tmp_path, caplog, task, source, tested):
    if source.endswith(".gz"):
        shutil.unpack_archive(MEDIA / source, tmp_path, filter="data")
    results = framecast.preview(task, tmp_path if source.endswith(".gz") else MEDIA / source)
    assert (results["ceiling"]["accuracy"], results["examples"]["test"]) == (100, tested)
    assert "Misread" not in caplog.text


def test_the_labels_of_tgif_qa_and_tinyvirat():
    rows = (MEDIA / "formats/tgifqa_Test_frameqa_question.csv").read_text().splitlines()[1:]
    tubes = json.loads((MEDIA / "formats/tinyvirat_v2_val_6_records.json").read_text())
    for labels in (
        [row.split("\t")[2] for row in rows],
        [x for tube in tubes for x in tube["label"]],
    ):
        codec = framecast.Label("label").fitted(list(map(parse_label, labels)))
        frames = np.array([codec.encode(word) for word in codec.vocabulary]) / np.float32(255)
        assert codec.decode_all(frames) == list(codec.vocabulary)


def test_real_boxes_and_videos(tmp_path):
    shutil.unpack_archive(MEDIA / "tracking/otb_Crossing.tar.gz", tmp_path, filter="data")
    assert framecast.preview("tracking", tmp_path)["ceiling"]["iou"] > 0.7
    assert framecast.preview("colorization", MEDIA / "video")["ceiling"]["psnr"] == 100
