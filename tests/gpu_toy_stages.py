"""Stages with known outcomes, for the tests of the GPU script."""

import os
import threading
from pathlib import Path


def _mended():
    """It passes once the file `mended` exists, and says which process it was."""
    Path("mended").read_text()
    return {"process": os.getpid()}


def mixed(run):
    yield "passes", lambda: {"process": os.getpid(), "ms": 1.2345, "all": {"hidden": 1}}
    yield "raises", _mended
    yield "crashes", lambda: {} if Path("mended").exists() else os._exit(3)
    yield "comes after", dict


def hanging(run):
    yield "hangs", threading.Event().wait
    yield "comes after", dict


def passing(run):
    yield "passes", dict


def warming(run):
    yield "passes", lambda: Path("warm").touch() or {"dropped": 1}
