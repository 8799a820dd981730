"""Running a command in a process of its own, which can be held just before it renames a file.

Every result takes its name by a rename, so these are the moments at which a kill can do harm.
"""

import contextlib
import io
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from public_surface import program

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["memguard.tuning.train", "probes.demos", "psvit.api", "framecast.demo"]
)


@dataclass
class Ended:
    code: int
    errors: str
    renames: int


def _child(pipe, line, folder, environment, hold_at):
    os.chdir(folder)
    os.environ.update(environment)
    sys.argv, errors, renames, pid = line.split(), io.StringIO(), 0, os.getpid()

    def watch(event, arguments):
        nonlocal renames
        is_rename = event == "os.rename" and os.getpid() == pid
        if is_rename and Path(os.fsdecode(arguments[1])).absolute().is_relative_to(folder):
            renames += 1
            if renames == hold_at:
                pipe.send("held")
                signal.pause()

    sys.addaudithook(watch)
    try:
        with contextlib.redirect_stderr(errors):
            program(sys.argv[0]).main()
    except SystemExit as stop:
        pipe.send(Ended(stop.code or 0, errors.getvalue(), renames))


@contextlib.contextmanager
def _started(line, folder, hold_at):
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(
        target=_child, args=(theirs, line, folder, dict(os.environ), hold_at)
    )
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def run(line, folder):
    with _started(line, folder, None) as ended:
        return ended


@contextlib.contextmanager
def held(line, folder, rename):
    """The command waits before its rename of that number, and gets `kill -9` as the block ends."""
    with _started(line, folder, rename) as answer:
        assert answer == "held", answer
        yield
