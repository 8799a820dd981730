"""Test memguard in a training stack, which is installed in an environment of its own.

    python tests/stacks/check.py oldest|axolotl|llamafactory [PYTEST OPTIONS]

The stack is installed first, as a user has it. Adding memguard must change no version there.

    python tests/stacks/check.py floors [PACKAGE ...]

tests every package on the lowest versions that it declares: see floors.py.

    python tests/stacks/check.py host

rehearses the GPU script on the packages of a bare GPU host: see host.py.
"""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

import floors
import host

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MEMGUARD = ROOT / "packages" / "memguard"


class Stack(NamedTuple):
    requirements: list[str]
    tests: list[Path]
    # Taken from conda-forge if there is micromamba: PyPI's builds bring several GB of CUDA.
    cpu_builds: tuple[str, ...] = ()
    # What the tests need beyond pytest.
    extras: tuple[str, ...] = ()


STACKS = {
    # The newest releases that LLaMA-Factory 0.9.5 allows, and the oldest that memguard supports.
    "oldest": Stack(
        [
            f"--constraint={ROOT / 'constraints.txt'}",
            "transformers==5.6.0",
            "trl==0.24.0",
            "peft==0.18.1",
            "accelerate==1.11.0",
            "datasets==4.0.0",
        ],
        [MEMGUARD / "tests"],
        extras=(f"{MEMGUARD}[test]", "pytest-xdist"),
    ),
    "axolotl": Stack(
        ["axolotl==0.21.0"],
        # Its trl has a chunked loss that neither end of the range has.
        [
            HERE / "test_axolotl.py",
            MEMGUARD / "tests/test_defences.py::test_sft_trainer_packed_or_not",
        ],
        ("pytorch=2.13.0=cpu*",),
    ),
    "llamafactory": Stack(
        ["llamafactory==0.9.5", "bitsandbytes"],
        [HERE / "test_llamafactory.py"],
        ("pytorch=2.10.0=cpu*", "torchaudio=2.10.0=cpu*", "torchvision=*=cpu*"),
    ),
}


class Environment:
    def __init__(self, folder: Path, cpu_builds: tuple[str, ...]) -> None:
        self.python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        if self.python.exists():
            return
        if cpu_builds and os.name != "nt" and shutil.which("micromamba"):
            create = ["micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge"]
            subprocess.run([*create, "python=3.12", "pip", *cpu_builds], check=True)
        else:
            venv.create(folder, with_pip=True)

    def pip(self, *arguments: str) -> str:
        command = [self.python, "-m", "pip", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def install(self, *requirements: str) -> None:
        self.pip("install", "--quiet", "--no-compile", *requirements)

    def versions(self) -> dict[str, str]:
        listed = json.loads(self.pip("list", "--format=json"))
        return {one["name"]: one["version"] for one in listed if one["name"] != "memguard"}

    def add(self, *requirements: str) -> None:
        """Installs with no constraint, and fails if that replaced anything."""
        before = self.versions()
        self.install(*requirements)
        after = self.versions()
        if changed := [name for name in before if after.get(name) != before[name]]:
            sys.exit(f"Installing {' '.join(requirements)} changed: {', '.join(changed)}.")


def uv() -> Path:
    """It links one download of torch into every environment."""
    tools = Environment(ROOT / ".stacks" / "uv", ())
    tools.install("uv")
    return tools.python.with_name("uv")


def main(name: str = "", *options: str) -> int:
    if name == "floors" and floors.CHECKS.keys() >= set(options):
        return floors.check_all(options, uv(), ROOT / ".stacks" / "floors")
    if name == "host" and not options:
        return host.check(uv(), ROOT / ".stacks" / "host")
    if name not in STACKS:
        print(__doc__, file=sys.stderr)
        return 2
    stack = STACKS[name]
    environment = Environment(ROOT / ".stacks" / name, stack.cpu_builds)
    environment.install(*stack.requirements)
    environment.add(str(MEMGUARD))
    print("Installing memguard changed no version.", flush=True)
    environment.add("pytest", *stack.extras)
    pytest = [environment.python, "-m", "pytest", "-c", MEMGUARD / "pyproject.toml"]
    # Saving, resuming and pushing are slow to test, and are what differs most between versions.
    pytest += ["-m", "not very_slow and not real_data"]
    # Nothing was compiled at install, and each test imports the whole stack anew.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.call([*pytest, *stack.tests, *options], cwd=ROOT, env=variables)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
