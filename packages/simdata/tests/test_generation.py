import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from simdata_kit import ENVIRONMENT, SCENES, contents

from simdata import (
    SYSTEMS,
    ClipDataset,
    InputError,
    Simulator,
    check,
    generate,
)


def test_workers_and_sharding_change_nothing(original, tmp_path):
    simulator = Simulator("balls2d", **SCENES)
    generate(simulator, tmp_path / "workers", clips=20, workers=2)
    np.testing.assert_equal(contents(tmp_path / "workers"), contents(original))
    for job in (2, 0, 1):
        assert not (tmp_path / "jobs").exists() or not check(tmp_path / "jobs").ok
        generate(simulator, tmp_path / "jobs", clips=20, shard=(job, 3), shard_clips=7, workers=1)
    np.testing.assert_equal(contents(tmp_path / "jobs"), contents(original))


@pytest.mark.slow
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


def test_an_out_that_holds_the_digits_is_refused(tmp_path, digits):
    simulator = Simulator("moving-mnist", settings={"digits": shutil.copy(digits, tmp_path)})
    with pytest.raises(InputError, match="holds the input"):
        generate(simulator, tmp_path, clips=3, workers=1, overwrite=True)


def test_labels_may_hold_numpy_values(tmp_path):
    class Labelled(SYSTEMS["pendulum"]):
        def describe(self, motion, rng):
            return {"fell": np.True_, "steps": np.arange(2)}

    generate(Simulator(Labelled(), size=16, frames=4), tmp_path, clips=10, workers=1)
    assert ClipDataset(tmp_path).clip(0).labels == {"fell": True, "steps": [0, 1]}
