"""Stages with known outcomes, for the tests of the GPU script."""

import os
import threading


def mixed(run):
    yield "passes", lambda: {"device": run.device, "ms": 1.2345, "all": {"hidden": 1}}
    yield "raises", lambda: {"ratio": 1 / 0}
    yield "crashes", lambda: os._exit(3)
    yield "never starts", dict


def hanging(run):
    yield "hangs", threading.Event().wait
