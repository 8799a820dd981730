"""Rehearse the GPU script as docs/gpu.md says to run it, on a host that has only host.txt.

    python tests/stacks/check.py host

Nothing of this project is installed there. A first run is cut off, and must fail. A second gets a
new checkout and the first's results.json, and must finish the rest. It needs Linux on x86-64, and
takes several GB for torch, unless UV_TORCH_BACKEND=cpu is set.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WHEELS = ROOT / "benchmarks" / "gpu" / "wheels.txt"
ABSENT = ("av", "datasets", "hatchling", "pydantic", "psvit", "memguard")
_FIRST_MINUTES = 0.75  # enough for some jobs, and far from enough for all


def check(uv: Path, folder: Path) -> int:
    python, wheels, site = folder / "venv/bin/python", folder / "wheels", folder / "site"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PYTHONDONTWRITEBYTECODE"] = ""

    def run(*command: str | Path, check: bool = True, **options) -> int:
        return subprocess.run(command, check=check, env=variables, **options).returncode

    for old in (wheels, site):
        shutil.rmtree(old, ignore_errors=True)
    run(uv, "venv", "--quiet", "--clear", "--python", "3.12", folder / "venv")
    run(uv, "pip", "install", "--quiet", "--python", python, "pip", "-r", HERE / "host.txt")
    run(python, "-c", f"import importlib.util as u; assert not any(map(u.find_spec, {ABSENT}))")
    pip = python, "-m", "pip", "--quiet"
    run(*pip, "download", "--no-deps", "--only-binary=:all:", "-r", WHEELS, "-d", wheels)
    run(*pip, "install", "--no-index", "--no-deps", "--target", site, *wheels.iterdir())
    print(f"The wheels take {sum(x.stat().st_size for x in wheels.iterdir()) / 1e6:.1f} MB.")
    variables["PYTHONPATH"] = str(site)

    def rehearse(minutes: float, carried: dict | None = None) -> tuple[int, dict]:
        with tempfile.TemporaryDirectory() as checkout:
            _copy_tracked(Path(checkout))
            (results := Path(checkout, "out", "results.json")).parent.mkdir()
            if carried:
                results.write_text(json.dumps(carried))
            script = python, "benchmarks/gpu/gpu.py", "--rehearse", "--out", "out"
            status = run(*script, "--minutes", str(minutes), check=False, cwd=checkout)
            return status, json.loads(results.read_text())

    status, first = rehearse(_FIRST_MINUTES)
    if status != 1 or not _passed(first):
        print(f"A run that was cut off passed {len(_passed(first))} jobs, with status {status}.")
        return 1
    status, second = rehearse(30, first)
    if _passed(first).items() - _passed(second).items():
        print("The second run did not keep what had passed.")
        return 1
    return status


def _copy_tracked(folder: Path) -> None:
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)


def _passed(results: dict) -> dict[tuple[str, str], str]:
    return {
        (stage, job): json.dumps(result)
        for stage, jobs in results["jobs"].items()
        for job, result in jobs.items()
        if result["status"] == "passed"
    }
