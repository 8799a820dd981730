"""The GPU script's bookkeeping: what it records, what it resumes, and its exit status."""

import json
import math
import subprocess
import sys
import time

import gpu
import gpu_jobs
import gpu_toy_stages as toys
import pytest
from gpu_runner import Results, Run, Stage

REAL = Run("cuda", is_rehearsal=False)
LONG = 600


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(stages, out, seconds=LONG, **options):
    results = Results(out / "results.json", is_rehearsal=False)
    rows = gpu.run_stages(stages, REAL, results, out, time.monotonic() + seconds, **options)
    return {row["job"]: row for row in rows}


def statuses(rows):
    return [row["status"] for row in rows.values()]


@pytest.mark.slow
def test_a_failure_or_a_crash_ends_one_job_and_the_next_run_does_only_those(out):
    stages = [Stage("toy", toys.mixed, LONG, LONG)]
    first = run(stages, out)
    assert statuses(first) == ["passed", "failed", "failed", "passed"]
    assert "exit code 3" in first["crashes"]["error"]
    summary = (out / "summary.md").read_text()
    assert "| 1.23 |" in summary
    assert "FileNotFoundError" in summary
    assert "hidden" not in summary
    assert "in _mended" in (out / "log.txt").read_text()

    (bare := out / "bare").mkdir()
    (out / "results.json").rename(bare / "results.json")
    (out / "mended").touch()
    second = run(stages, bare)
    assert statuses(second) == ["passed"] * 4
    assert second["passes"] == first["passes"]
    assert run(stages, bare, again=True)["passes"]["process"] != first["passes"]["process"]


@pytest.mark.slow
def test_a_job_that_hangs_is_cut_off_at_its_stages_limit_or_at_its_own(out):
    stages = [Stage("toy", toys.hanging, 0.2, LONG)]
    assert statuses(run(stages, out)) == ["timed out", "to do"]
    run([Stage("toy", toys.hanging, LONG, 0.2)], out)
    stored = json.loads((out / "results.json").read_text())["jobs"]["toy"]
    assert stored["hangs"]["status"] == "timed out"
    assert "comes after" in stored


@pytest.mark.slow
def test_the_last_stage_waits_for_the_others_and_for_its_whole_time(out):
    last = Stage("last", toys.passing, LONG, LONG, warm_up=toys.warming, needs=LONG / 2)
    assert run([Stage("toy", toys.hanging, 0, 0), last], out)["passes"]["status"] == "to do"
    assert run([last], out, seconds=LONG / 4)["passes"]["status"] == "to do"
    assert not (out / "warm").exists()
    (row,) = run([last], out).values()
    assert row["status"] == "passed"
    assert "dropped" not in row
    assert (out / "warm").exists()


@pytest.mark.parametrize("status", ["passed", "failed", "timed out", "to do"])
def test_the_exit_status_is_zero_only_if_every_job_has_passed(status, tmp_path):
    rows = [{"stage": "toy", "job": "a", "status": one, "source": ""} for one in ("passed", status)]
    assert gpu.reported(rows, "", tmp_path) == (status != "passed")


def test_a_rehearsal_cannot_pass_for_a_real_run(tmp_path):
    Results(tmp_path / "results.json", is_rehearsal=True).add("toy", "a", {"status": "passed"})
    with pytest.raises(ValueError, match="cannot share"):
        Results(tmp_path / "results.json", is_rehearsal=False)


def test_the_stages_fit_two_runs_of_under_ten_minutes():
    *checks, last = gpu.stages()
    assert max(sum(stage.seconds for stage in checks), last.seconds) < 60 * gpu.MINUTES < 600


@pytest.mark.parametrize("got", [[1.0, 2.2], [1.0, math.nan], [1.0], [1.0, None]])
def test_a_result_that_differs_from_the_cpus_fails(got):
    wanted = {"loss": ([1.0, 2.0], 0.05)}
    assert gpu_jobs.compared({"loss": ([1.0, 2.01], 0.05)}, wanted)["loss"] > 0
    with pytest.raises(AssertionError, match="loss differs"):
        gpu_jobs.compared({"loss": (got, 0.05)}, wanted)


@pytest.mark.slow
def test_a_rehearsal_that_is_cut_off_fails(tmp_path):
    """`tests/stacks/check.py host` goes on to the end."""
    command = [sys.executable, "-E", gpu.__file__, "--rehearse", "--out", "out", "--minutes", "0"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert f"packages: {len(gpu_jobs.JOBS)} to do" in done.stdout
