import itertools
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psvit_kit as kit
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import psvit
from psvit import InputError
from psvit.cli import from_toml

CLIPS = kit.drifting()


def test_timing_a_step_spends_none_of_a_stream(tmp_path):
    read = []

    def stream():
        while True:
            read.append(None)
            yield CLIPS[len(read) % len(CLIPS)]

    run = psvit.train(stream(), tmp_path, **kit.QUICK, minutes=0.01)
    assert len(read) == 32 + 4 * run.steps


def weights_after(folder, **settings):
    psvit.train(CLIPS, folder, **kit.QUICK | {"steps": 4} | settings)
    return kit.last_weights(folder)


def test_it_learns_a_drift_that_copying_cannot_follow(tmp_path):
    clips = kit.drifting(40)
    run = psvit.train(clips, tmp_path, **kit.QUICK | {"width": 32}, steps=200, validations=2)
    scores = psvit.evaluate(tmp_path, clips, steps=5)
    assert scores["clips"] == 4
    assert np.mean(scores["mse"]) < np.mean(scores["baselines"]["copy_last"]["mse"]) / 5
    assert run.best_score == min(row["score"] for row in run.history)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Images("rollouts")] == [100, 200]
    assert events.Scalars("train/loss")[-1].value < events.Scalars("train/loss")[0].value


@pytest.mark.parametrize(
    "setting", [{"accumulation": 2}, {"activation_checkpointing": True}, {"workers": 1}]
)
def test_ways_of_saving_memory_or_time_change_nothing(tmp_path, setting):
    plain = weights_after(tmp_path / "plain", self_feeding=0.5)
    torch.testing.assert_close(
        weights_after(tmp_path / "other", self_feeding=0.5, **setting), plain, atol=2e-4, rtol=0
    )
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            weights_after(tmp_path / "seed", seed=1), plain, atol=2e-4, rtol=0
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16", "self_feeding": 1.0},
        {"precision": "fp16"},
        {"precision": "fp16", "preset": "video", "self_feeding": 0.0},
        {"loss": "ssim", "noise": "patches", "optimiser": "adam", "time_positions": "learned"},
        {"optimiser": "adamw", "merges": 1, "registers": 2, "dropout": 0.1},
    ],
    ids=str,
)
def test_other_recipes_lower_their_loss(tmp_path, settings):
    options = kit.QUICK | {"preset": "tiny"} | settings
    run = psvit.train(CLIPS, tmp_path, **options, steps=30, validations=3)
    assert run.history[-1]["loss"] < run.history[0]["loss"]


def test_dropout_follows_the_seed_and_leaves_the_callers_generators_alone(tmp_path, monkeypatch):
    def trained(name, outside):
        torch.default_generator.manual_seed(outside)
        before = torch.get_rng_state()
        weights = weights_after(tmp_path / name, dropout=0.5)
        assert torch.equal(torch.get_rng_state(), before)
        return weights

    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("seeded every GPU"))
    torch.testing.assert_close(trained("a", 1), trained("b", 2), atol=0, rtol=0)


@pytest.mark.very_slow
def test_a_compiled_model_trains_alike(tmp_path):
    compiled = weights_after(tmp_path / "compiled", compile=True, activation_checkpointing=True)
    torch.testing.assert_close(compiled, weights_after(tmp_path / "plain"), atol=1e-3, rtol=0)


WITH_THREADS = """
import atexit, pathlib
from psvit.cli import main

def tell(when):
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(f"gloo {when}: {any('gloo' in name for name in names)}", flush=True)

atexit.register(tell, "at exit")
try:
    main()
finally:
    tell("after training")
"""


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP"])
def test_two_ranks_equal_one(tmp_path, sharded):
    np.save(tmp_path / "clips.npy", CLIPS)
    settings = kit.QUICK | {"steps": 4, "merges": 1, "registers": 2, "self_feeding": 0.5}
    psvit.train(tmp_path / "clips.npy", tmp_path / "one", **settings)
    (tmp_path / "psvit_with_threads.py").write_text(WITH_THREADS)
    said = kit.launch(
        *("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
        *(tmp_path / "psvit_with_threads.py", "train", tmp_path / "clips.npy"),
        *("--out", tmp_path / "two"),
        *("--device", "cpu", *kit.flags(settings | {"accumulation": 2})),
        environment={"ACCELERATE_USE_FSDP": str(sharded)},
    )
    one, two = (kit.last_weights(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=2e-4, rtol=0)
    # A thread that outlives Python aborts the process now and then.
    assert said.count("gloo at exit: False") == 2
    assert said.count("gloo after training: True") == 2 * (sys.platform == "linux")


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs kill -9")
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    np.save(tmp_path / "clips.npy", CLIPS)
    settings = kit.QUICK | {"steps": 120, "validations": 12, "dropout": 0.1, "self_feeding": 0.5}
    command = [sys.executable, "-m", "psvit", "train", tmp_path / "clips.npy", *kit.flags(settings)]
    process = subprocess.Popen([*command, "--out", tmp_path / "killed"], env=kit.ENVIRONMENT)
    while not (tmp_path / "killed/resume-before.safetensors").exists() and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not (tmp_path / "killed/history.json").exists()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        runs = [
            psvit.train(tmp_path / "clips.npy", tmp_path / n, **settings)
            for n in ("killed", "whole")
        ]
    finally:
        torch.set_num_threads(threads)
    assert runs[0].history == runs[1].history
    torch.testing.assert_close(*(kit.last_weights(run.folder) for run in runs), atol=0, rtol=0)


def test_minutes_become_steps_once_and_calibration_leaves_no_trace(tmp_path):
    run = psvit.train(CLIPS, tmp_path / "timed", **kit.QUICK, minutes=0.02)
    assert json.loads((run.folder / "run.json").read_text())["steps"] == run.steps
    assert psvit.train(CLIPS, run.folder, **kit.QUICK, minutes=0.02).steps == run.steps
    torch.testing.assert_close(
        kit.last_weights(run.folder), weights_after(tmp_path / "counted", steps=run.steps)
    )


def test_a_resume_names_what_changed_and_overwriting_keeps_the_old_run(tmp_path):
    old = weights_after(tmp_path)
    with pytest.raises(InputError, match="width was 16, now 32; seed was 0, now 1"):
        weights_after(tmp_path, width=32, seed=1)
    with pytest.raises(InputError, match="the data changed"):
        psvit.train(255 - CLIPS, tmp_path, **kit.QUICK, steps=4)
    weights_after(tmp_path, seed=1, overwrite=True)
    torch.testing.assert_close(kit.last_weights(tmp_path / "earlier/1"), old)


def test_a_dataset_of_uneven_clips_a_stream_and_fields(tmp_path, caplog):
    class Uneven(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            clip = kit.drifting(10, 2 + index, (16, 16) if index % 3 else (30, 41))[index]
            return {"frames": torch.tensor(clip).expand(-1, 1 + index % 2 * 2, -1, -1) / 255}

    psvit.train(Uneven(), tmp_path / "uneven", **kit.QUICK, steps=2)
    config = psvit.load(tmp_path / "uneven").config
    assert (config.size, config.channels) == ((16, 16), 3)
    assert "2 clips of under 4 frames are left out" in caplog.text
    assert "4 clips of 30x41 are centre-cropped and resized to 16x16" in caplog.text
    assert psvit.train(itertools.cycle(CLIPS), tmp_path / "stream", **kit.QUICK, steps=3).steps == 3

    pressure = 1e5 + CLIPS.astype(np.float32)
    psvit.train(pressure, tmp_path / "fields", **kit.QUICK, steps=20)
    rollout = psvit.load(tmp_path / "fields").rollout(torch.tensor(pressure[:1]), 2)
    assert (rollout - 1e5).abs().max() < 1000
    with pytest.raises(InputError, match="For fields use mse or l1"):
        psvit.train(pressure, tmp_path / "ssim", **kit.QUICK, steps=1, loss="ssim")


@pytest.mark.slow
def test_a_full_disk_gives_one_message_and_the_run_then_resumes(tmp_path):
    pytest.importorskip("resource")
    limited = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2600, 2600))"
    code = f"from psvit.cli import main; {limited}; main()"
    arguments = ["train", kit.STORED / "run.toml", "--steps", "250", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, "-B", "-c", code, *arguments, "--set", "validations=1"],
        env=kit.ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 2)
    assert "The preset is" in done.stderr.splitlines()[0]
    assert "tensorboard: cannot write there" in done.stderr
    options = from_toml(kit.STORED / "run.toml") | {"out": tmp_path, "validations": 1}
    assert psvit.train(**options | {"steps": 250}).steps == 250
