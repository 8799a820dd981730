"""Runs a stage's jobs in processes of their own, within a time limit, and keeps their results."""

import json
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PASSED, FAILED, TIMED_OUT, TO_DO = "passed", "failed", "timed out", "to do"
FORMAT_VERSION = 1


class Run(NamedTuple):
    """A rehearsal is tiny, on the CPU and under Triton's interpreter; its timings mean nothing."""

    device: str
    is_rehearsal: bool
    operations: tuple[str, ...] = ("attention", "merging")


class Stage(NamedTuple):
    """`jobs` takes a `Run` and yields (name, job) pairs. A job takes nothing and returns a dict."""

    name: str
    jobs: Callable
    seconds: float  # the most that it may take in one run
    job_seconds: float  # after which a job counts as hung, and the rest go on
    workers: int = 1  # more than one only where nothing is timed
    # Jobs of the same names that fill the compilers' caches, which a host may not keep. They run
    # first, several at a time, and their results are dropped.
    warm_up: Callable | None = None
    # A stage that cannot be split starts only with these seconds left, and all else passed.
    needs: float = 0


class Results:
    """The latest result of each job, in one file. That is all that a later run needs."""

    def __init__(self, path: Path, is_rehearsal: bool):
        self._path = path
        self._stored = {"format_version": FORMAT_VERSION, "is_rehearsal": is_rehearsal, "jobs": {}}
        if path.exists():
            self._stored = json.loads(path.read_text())
        if (
            not isinstance(self._stored, dict)
            or self._stored.get("format_version") != FORMAT_VERSION
        ):
            raise ValueError("this script did not write it")
        if self._stored["is_rehearsal"] != is_rehearsal:
            raise ValueError("a rehearsal and a real run cannot share results")

    def of(self, stage: str, job: str) -> dict:
        return self._stored["jobs"].get(stage, {}).get(job, {"status": TO_DO})

    def add(self, stage: str, job: str, result: dict) -> None:
        self._stored["jobs"].setdefault(stage, {})[job] = result
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._stored, indent=1, default=float))
        partial.replace(self._path)


def run_jobs(jobs, names, run, log, *, deadline, job_seconds, workers):
    """Yields (name, result) for each job that starts. One that is cut off has timed out."""
    waiting, busy = list(names), {}
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < workers:
                worker = _Worker(jobs, run, log)
                busy[worker.pipe] = worker.given(waiting.pop(0), job_seconds, deadline)
            left = min(worker.deadline for worker in busy.values()) - time.monotonic()
            ready = multiprocessing.connection.wait(busy, max(left, 0))
            for pipe, worker in list(busy.items()):
                if pipe in ready or time.monotonic() >= worker.deadline:
                    result, is_sound = worker.result()
                    yield worker.job, result
                    if waiting and is_sound and time.monotonic() < deadline:
                        worker.given(waiting.pop(0), job_seconds, deadline)
                    else:
                        busy.pop(pipe).stop()
        for worker in busy.values():
            yield worker.job, worker.result()[0]
    finally:
        for worker in busy.values():
            worker.stop()


class _Worker:
    """So that a hang, a crash or a broken CUDA context ends one job only."""

    def __init__(self, jobs, run, log):
        context = multiprocessing.get_context("spawn")
        self.pipe, other = context.Pipe()
        self._process = context.Process(target=_work, args=(jobs, run, log, other))
        self._process.start()
        other.close()

    def given(self, job, seconds, deadline):
        self.job, self._began = job, time.monotonic()
        self.deadline = min(self._began + seconds, deadline)
        with suppress(OSError):  # it has died, as `result` will say
            self.pipe.send(job)
        return self

    def result(self):
        """And whether it can take another job."""
        try:
            result, is_sound = (
                self.pipe.recv() if self.pipe.poll() else ({"status": TIMED_OUT}, False)
            )
        except (EOFError, OSError):
            self._process.join(5)
            error = f"its process died, with exit code {self._process.exitcode}"
            result, is_sound = {"status": FAILED, "error": error}, False
        return result | {"seconds": round(time.monotonic() - self._began, 1)}, is_sound

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with its data loaders and compilers
        self._process.kill()
        self._process.join()


def _work(jobs, run, log, pipe):
    os.setpgrp()
    multiprocessing.set_start_method(None, force=True)  # data loaders start as a user's do
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    with suppress(EOFError):
        while name := pipe.recv():
            print(f"\n## {name}", flush=True)
            try:
                result = {"status": PASSED, **dict(jobs(run))[name]()}
            except BaseException:
                traceback.print_exc()
                result = {"status": FAILED, "error": traceback.format_exc(-8)}
            pipe.send((result, _is_sound()))


def _is_sound():
    """After an illegal access, every later call to CUDA fails in that process."""
    try:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the other workers need the room
    except RuntimeError:
        return False
    return True
