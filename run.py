"""Run a command in the project's environment, which is set up on first use.

    python run.py test
    python run.py memguard demo --out out/demo

With hatch installed, `hatch run COMMAND` does the same.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".hatch"
HATCH = TOOLS / ("Scripts/hatch.exe" if os.name == "nt" else "bin/hatch")


def main(command: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this file is the first that an old Python meets
        print("Python 3.11 or newer is needed.", file=sys.stderr)
        return 2
    if not command:
        print(__doc__, file=sys.stderr)
        return 2
    if not HATCH.exists():
        venv.create(TOOLS, with_pip=True)
        install = ["-m", "pip", "install", "--quiet", "hatch>=1.18"]
        if status := subprocess.call([HATCH.with_stem("python"), *install]):
            return status
    return subprocess.call([HATCH, "run", *command], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
