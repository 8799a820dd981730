import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simdata_kit import SCENES, STORED, contents, seeded

from simdata import (
    ClipDataset,
    InputError,
    Simulator,
    check,
    generate,
)


def test_the_format(original):
    facts = json.loads((original / "dataset.json").read_text())
    assert (facts["format_version"], facts["system"], facts["seed"]) == (1, "balls2d", 3)
    assert facts["splits"] == {"train": 16, "val": 2, "test": 2}
    with h5py.File(original / "train-00001.h5") as file:
        assert (file["frames"].chunks[0], file["frames"].compression) == (1, "gzip")
        expected = {
            "frames": ((4, 14, 3, 24, 24), "uint8"),
            "positions": ((4, 14, 3, 2), "float32"),
            "radii": ((4, 14, 3), "float32"),
            "velocities": ((4, 14, 3, 2), "float32"),
            "boxes": ((4, 14, 3, 4), "float32"),
            "visible": ((4, 14, 3), "float32"),
            "collisions": ((4, 14, 3), "bool"),
            "static": ((4, 3), "bool"),
            "attributes/colour": ((4, 3), "int32"),
            "parameters/speed": ((4,), "float64"),
        }
        assert {name: (file[name].shape, file[name].dtype.name) for name in expected} == expected
        absent = np.isnan(file["positions"][:, 0, :, 0])
        np.testing.assert_array_equal(3 - absent.sum(axis=1), file["parameters/count"])
        assert (file["attributes/colour"][:][absent] == -1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"system": "balls2d", **SCENES},
        {"system": "wave", "frames": 23, "size": (64, 70), "fields": True},
        {"system": "moon", "frames": 35, "size": 130},
    ],
    ids=lambda options: options["system"],
)
def test_what_is_stored_is_what_is_streamed(tmp_path, options):
    simulator = Simulator(**options)
    generate(simulator, tmp_path, clips=10, shard_clips=3, workers=1)
    stored = ClipDataset(tmp_path)
    for index, clip in enumerate(itertools.islice(simulator.stream(), 8)):
        np.testing.assert_equal(stored.clip(index).arrays(), clip.arrays())
        assert stored.clip(index).labels == clip.labels
    assert check(tmp_path).ok


@pytest.mark.parametrize("name", ["train-00002.h5", "val-00000.jsonl"])
def test_a_truncated_file_is_named_and_made_again(copy, original, name):
    os.truncate(copy / name, (copy / name).stat().st_size // 2)
    with pytest.raises(InputError, match=f"{name} is truncated"):
        ClipDataset(copy, name.split("-")[0])
    assert [name in message for message in check(copy).broken] == [True]
    made = generate(Simulator("balls2d", **SCENES), copy, clips=20, workers=1)
    assert made.repaired == (name.split(".")[0] + ".h5",)
    np.testing.assert_equal(contents(copy), contents(original))


def test_a_misplaced_shard_is_refused_and_kept(copy):
    shutil.copy(copy / "val-00000.h5", copy / "test-00000.h5")
    assert "does not belong" in check(copy).broken[0]
    with pytest.raises(InputError, match="does not belong"):
        generate(Simulator("balls2d", **SCENES), copy, clips=20)


def test_labels_saved_by_windows_are_the_same(copy, original):
    path = copy / "val-00000.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert ClipDataset(copy, "val").clip(1).labels == ClipDataset(original, "val").clip(1).labels


def test_a_newer_format_is_refused_by_name(copy):
    facts = json.loads((copy / "dataset.json").read_text())
    (copy / "dataset.json").write_text(json.dumps(facts | {"format_version": 2}))
    with pytest.raises(InputError, match="format_version 2"):
        ClipDataset(copy)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return Path(shutil.copytree(STORED / "scenes", tmp_path_factory.mktemp("parsed") / "scenes"))


@settings(seeded, max_examples=200)
@given(st.data(), st.sampled_from([..., None, "x", -1, 0, 2.5, 10**30, [], {}, {"x": 1}]))
def test_a_manifest_with_any_value_changed_or_gone_is_read_or_refused(scenes, data, value):
    facts = holder = json.loads((STORED / "scenes/dataset.json").read_text())
    key = data.draw(st.sampled_from(list(facts)))
    while isinstance(inner := holder[key], dict | list) and inner and data.draw(st.booleans()):
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        holder, key = inner, data.draw(st.sampled_from(keys))
    if value is ...:
        del holder[key]
    else:
        holder[key] = value
    (scenes / "dataset.json").write_text(json.dumps(facts))
    with contextlib.suppress(InputError):
        if check(scenes).ok:
            assert [item["frames"].shape for item in ClipDataset(scenes)] == [(3, 3, 8, 8)]
