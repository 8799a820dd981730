"""What docs/conventions.md says of all five command lines."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.parametrize(
    "program", ["memguard", "probes", "simdata", "psvit", "framecast"]
)


def run(program, *arguments, stdout=subprocess.PIPE):
    command = [sys.executable, "-m", program, *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)


def test_an_unknown_flag_is_named_on_stderr(program):
    done = run(program, "demo", "--no-such-flag")
    assert (done.returncode, done.stdout) == (2, "")
    assert "such-flag" in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_stdout_on_a_full_disk_gets_one_line(program):
    assert run(program, "--version").returncode == 0
    with open("/dev/full", "w") as full:
        done = run(program, "--version", stdout=full)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left" in done.stderr
