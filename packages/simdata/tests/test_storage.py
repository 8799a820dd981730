import errno
import itertools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import simdata
from simdata import ClipDataset, InputError, Simulator, check, generate

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(simdata.__file__).parents[1])}
SCENES = {"frames": 14, "size": 24, "seed": 3, "settings": {"labels": True}}


def contents(folder):
    """Read with plain h5py, and joined across shards."""
    found = {}
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            for name in names:
                if isinstance(file[name], h5py.Dataset):
                    found.setdefault((path.name.split("-")[0], name), []).append(file[name][:])
    arrays = {key: np.concatenate(parts) for key, parts in found.items()}
    return arrays | {"labels": "".join(path.read_text() for path in sorted(folder.glob("*.jsonl")))}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets") / "scènes one"
    generate(Simulator("balls2d", **SCENES), folder, clips=20, workers=1)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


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


def test_workers_and_sharding_change_nothing(original, tmp_path):
    simulator = Simulator("balls2d", **SCENES)
    generate(simulator, tmp_path / "workers", clips=20, workers=2)
    np.testing.assert_equal(contents(tmp_path / "workers"), contents(original))
    for job in (2, 0, 1):
        assert not (tmp_path / "jobs").exists() or not check(tmp_path / "jobs").ok
        generate(simulator, tmp_path / "jobs", clips=20, shard=(job, 3), shard_clips=7, workers=1)
    np.testing.assert_equal(contents(tmp_path / "jobs"), contents(original))


def test_another_seed_or_split_shares_nothing():
    draws = itertools.product(range(3), ("train", "val", "test", "ood"), range(20))
    angles = [
        Simulator("moon", seed=s).trial(i, split).parameters["angle"] for s, split, i in draws
    ]
    assert len(set(angles)) == 240


@pytest.mark.skipif(os.name != "posix", reason="needs kill -9")
def test_a_killed_run_resumes_to_the_same_arrays_and_leaves_no_workers(tmp_path):
    options = "generate pendulum --clips 400 --frames 10 --size 16 --workers 2 --out"
    command = [sys.executable, "-m", "simdata", *options.split(), tmp_path / "killed"]
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE)
    while len(list(tmp_path.glob("killed/*.h5"))) < 3 and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.communicate()  # returns once every worker has let go of the pipe
    (tmp_path / "killed/.test-00000.h5.tmp").write_text("half")
    simulator = Simulator("pendulum", frames=10, size=16)
    resumed = generate(simulator, tmp_path / "killed", clips=400, workers=1)
    assert resumed.kept > 0
    assert resumed.written > 0
    generate(simulator, tmp_path / "whole", clips=400, workers=1)
    np.testing.assert_equal(contents(tmp_path / "killed"), contents(tmp_path / "whole"))
    assert not list(tmp_path.glob("killed/.*"))


def test_the_ood_split_comes_on_top_and_from_its_own_range(tmp_path):
    ranges = {"ranges": {"gravity": (1, 8)}, "ood_ranges": {"length": (0.3, 0.5)}}
    generate(Simulator("pendulum", frames=2, size=8, **ranges), tmp_path, clips=100, workers=1)
    found = contents(tmp_path)
    sizes = [len(found[split, "frames"]) for split in ("train", "val", "test", "ood")]
    assert sizes == [80, 10, 10, 10]
    assert found["ood", "parameters/length"].max() < 0.5 < found["train", "parameters/length"].min()
    assert (
        1
        <= found["train", "parameters/gravity"].min()
        < 6
        < found["train", "parameters/gravity"].max()
    )


def test_windows(original):
    windows, clip = ClipDataset(original, window=5, stride=4), ClipDataset(original).clip(5)
    assert len(windows) == 16 * 3
    item = windows[5 * 3 + 2]
    assert (item["clip"], item["start"]) == (5, 8)
    np.testing.assert_array_equal(item["frames"], clip.frames[8:13])
    np.testing.assert_array_equal(item["positions"], clip.positions[8:13])
    np.testing.assert_equal(pickle.loads(pickle.dumps(windows))[-1], windows[47])
    assert sum(1 for _ in windows) == 48
    with pytest.raises(InputError, match="longer than the clips' 14"):
        ClipDataset(original, window=15)


def test_a_data_loader_with_workers(original):
    torch = pytest.importorskip("torch")
    windows = ClipDataset(original, window=13)
    expected = np.array([item["frames"] for item in windows])  # opens the files before the fork
    batches = list(torch.utils.data.DataLoader(windows, batch_size=8, num_workers=2))
    np.testing.assert_array_equal(torch.cat([batch["frames"] for batch in batches]), expected)
    assert batches[0]["parameters"]["speed"].shape == (8,)


def test_other_settings_are_named_and_nothing_is_lost(copy, original):
    other = Simulator("balls2d", **SCENES | {"seed": 4, "ranges": {"speed": (1, 2)}})
    with pytest.raises(InputError, match=r"seed was 3, now 4; ranges.speed was \[0.3, 0.6\]"):
        generate(other, copy, clips=20)
    generate(other, copy, clips=5, overwrite=True, workers=1)
    np.testing.assert_equal(contents(copy / "earlier/1"), contents(original))
    assert check(copy).clips == {"train": 3, "val": 1, "test": 1}


def test_edited_digits_are_another_setting_and_moved_ones_are_not(tmp_path, digits):
    def run(path):
        simulator = Simulator("moving-mnist", frames=2, settings={"digits": path})
        return generate(simulator, tmp_path / "out", clips=3, workers=1)

    run(digits)
    assert run(shutil.copy(digits, tmp_path / "moved")).kept == 3
    (tmp_path / "edited").write_bytes(digits.read_bytes()[:-1] + b"\1")
    with pytest.raises(InputError, match=r"settings\.digits was"):
        run(tmp_path / "edited")


@pytest.mark.parametrize("name", ["train-00002.h5", "val-00000.jsonl"])
def test_a_truncated_file_is_named_and_made_again(copy, original, name):
    os.truncate(copy / name, (copy / name).stat().st_size // 2)
    with pytest.raises(InputError, match=f"{name} is truncated"):
        ClipDataset(copy, name.split("-")[0])
    assert [name in message for message in check(copy).broken] == [True]
    made = generate(Simulator("balls2d", **SCENES), copy, clips=20, workers=1)
    assert made.repaired == (name.split(".")[0] + ".h5",)
    np.testing.assert_equal(contents(copy), contents(original))


@pytest.mark.parametrize("array", ["frames", "positions"])
def test_a_flipped_byte_is_found(copy, array):
    with h5py.File(copy / "test-00000.h5") as file:
        chunk = file[array].id.get_chunk_info(1)
    data = bytearray((copy / "test-00000.h5").read_bytes())
    data[chunk.byte_offset + chunk.size // 2] ^= 0x55
    (copy / "test-00000.h5").write_bytes(data)
    assert "test-00000.h5 is damaged" in check(copy).broken[0]


def test_a_misplaced_shard_is_refused_and_kept(copy):
    shutil.copy(copy / "val-00000.h5", copy / "test-00000.h5")
    assert "does not belong" in check(copy).broken[0]
    with pytest.raises(InputError, match="does not belong"):
        generate(Simulator("balls2d", **SCENES), copy, clips=20)


def test_labels_saved_by_windows_are_the_same(copy, original):
    path = copy / "val-00000.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert ClipDataset(copy, "val").clip(1).labels == ClipDataset(original, "val").clip(1).labels


def test_check_finds_overlap_strays_and_errors(tmp_path):
    simulator = Simulator("roller", frames=3, size=16, ranges={"gravity": 9, "start": 2})
    generate(simulator, tmp_path, clips=10, workers=1)
    with h5py.File(tmp_path / "val-00000.h5", "r+") as file:
        file["parameters/gravity"][0], file["errors/energy"][0] = 10, 0.5
    findings = " ".join(check(tmp_path).findings)
    assert "train and test share 1" in findings
    assert "gravity is outside 9:9 in 1 of the val clips" in findings
    assert "energy error is 0.5" in findings


def test_a_newer_format_is_refused_by_name(copy):
    facts = json.loads((copy / "dataset.json").read_text())
    (copy / "dataset.json").write_text(json.dumps(facts | {"format_version": 2}))
    with pytest.raises(InputError, match="format_version 2"):
        ClipDataset(copy)


def test_too_little_disk_is_refused_at_the_start(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match="has 1 MB free"):
        generate("pendulum", tmp_path / "out", clips=5000)
    assert not (tmp_path / "out").exists()


def test_a_disk_that_fills_leaves_whole_shards_and_resumes(tmp_path, monkeypatch, original):
    writes = itertools.count()

    def fsync(descriptor):
        if next(writes) >= 6:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(InputError, match="No space left"):
            generate(Simulator("balls2d", **SCENES), tmp_path, clips=20, workers=1)
    assert not list(tmp_path.glob(".*"))
    assert generate(Simulator("balls2d", **SCENES), tmp_path, clips=20, workers=1).kept == 8
    np.testing.assert_equal(contents(tmp_path), contents(original))
