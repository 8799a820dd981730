"""The logic of the benchmark scripts. No timing is asserted."""

import json
import subprocess
import sys
from unittest import mock

import gpu
import kernels_kit as kit
import kernels_peers
import kernels_stages
import kernels_toy_stages
import pytest
import torch
from kernels_worker import interpreted, needs_triton

REHEARSAL = gpu.Run("cpu", is_rehearsal=True)
ATTENTIONS = [*kit.ONE_OF_EACH[:3], kit.temporal((2, 4, 3, 2, 16)), kit.CASES[5], kit.CASES[14]]


@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_the_peers_compute_the_same_thing(case):
    tensors = case.tensors()
    for peer in kernels_peers.sdpa_peers(case, "cpu").values():
        torch.testing.assert_close(peer(tensors), case(tensors, "reference"))


@pytest.mark.very_slow
@pytest.mark.parametrize("case", ATTENTIONS[:4], ids=str)
def test_the_flex_peer_computes_the_same_thing(case):
    tensors = case.tensors()
    with mock.patch.object(torch, "compile", lambda function, **_: function):
        out = kernels_peers.gpu_peers(case, "cpu")["FlexAttention"](tensors)
    torch.testing.assert_close(out, case(tensors, "reference"))


@pytest.mark.slow
def test_failures_and_crashes_are_recorded_and_earlier_results_kept(tmp_path):
    stage = gpu.Stage("toy", kernels_toy_stages.mixed, 1)
    results = gpu.run_all([stage], REHEARSAL, 600, tmp_path, "# Toy")
    assert [result["status"] for result in results] == ["ok", "failed", "failed", "failed"]
    assert list(map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())) == results
    summary = (tmp_path / "summary.md").read_text()
    assert "| cpu | 1.23 |" in summary
    assert "ZeroDivisionError" in summary
    assert "hidden" not in summary


def test_a_stage_is_stopped_at_its_deadline(tmp_path):
    stage = gpu.Stage("toy", kernels_toy_stages.hanging, 1)
    (result,) = gpu.run_all([stage], REHEARSAL, 0.2, tmp_path, "")
    assert result["status"] == "out of time"


@pytest.mark.parametrize(("operation", "word"), [("attention", "temporal"), ("merging", "merge")])
def test_an_operations_benchmark_takes_only_its_own_cases(operation, word):
    run = REHEARSAL._replace(operations=(operation,))
    assert [word in name for name, _ in kernels_stages.timings(run)] == [True]


def test_the_limits_stage_passes_both_limits():
    names = [name for name, _ in kernels_stages.limits(gpu.Run("cuda", is_rehearsal=False))]
    shapes = [torch.Size(map(int, name.split()[1].split("x"))) for name in names]
    assert min(shape.numel() for shape in shapes[:3]) > 2**31
    assert min(shape[0] * shape[2] for shape in shapes) > 65_535


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "key"),
    [
        ("correctness", "error over plain torch's"),
        ("limits", "elements"),
        ("warm_up", "refused"),
        ("timings", "speed-up"),
        ("tuning", "best forward"),
    ],
)
@interpreted
def test_a_stage_can_be_rehearsed(stage, key):
    results = [job() for _, job in getattr(kernels_stages, stage)(REHEARSAL)]
    assert [key in result for result in results] == [True, True], results


@needs_triton
@pytest.mark.very_slow
def test_the_script_runs_from_a_bare_checkout(tmp_path):
    command = [sys.executable, "-E", gpu.__file__, "--rehearse", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    outcomes = {(result["stage"], result["status"]) for result in results}
    assert outcomes == {(stage.name, "ok") for stage in gpu.stages()}
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 2
    assert "already holds results" in again.stderr
