"""Check, time and tune the kernels on a GPU, from a bare checkout, within a time limit.

    python benchmarks/kernels/gpu.py --out DIR

Each result is appended to DIR/results.jsonl as it comes, and DIR/summary.md is rewritten. To add a
stage, list it in `stages()`: its function takes a `Run` and yields (name, job) pairs, where a job
takes no arguments and returns a dict. The exit status is 1 if any job failed.
"""

import argparse
import json
import multiprocessing.connection
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

PACKAGES = Path(__file__).resolve().parents[2] / "packages"
sys.path += [*map(str, PACKAGES.glob("*/src")), str(PACKAGES / "kernels" / "tests")]
sys.path.append(str(PACKAGES.parent / "benchmarks" / "psvit"))

import torch


class Run(NamedTuple):
    """A rehearsal is tiny, on the CPU and under Triton's interpreter; its timings mean nothing."""

    device: str
    is_rehearsal: bool
    operations: tuple[str, ...] = ("attention", "merging")


class Stage(NamedTuple):
    name: str
    jobs: Callable
    share: float  # of the time limit; what a stage leaves goes to the later ones
    workers: int = 1  # more than one only where nothing is timed


def stages():
    import kernels_stages as kernels
    import psvit_stages

    return [
        Stage("correctness", kernels.correctness, 2.0, workers=12),
        Stage("limits", kernels.limits, 1.0),
        Stage("warm-up", kernels.warm_up, 2.0, workers=6),
        Stage("timings", kernels.timings, 2.5),
        Stage("tuning", kernels.tuning, 1.5),
        Stage("training step", psvit_stages.training_step, 1.0),
        Stage("training run", psvit_stages.training_run, 2.5),
    ]


def work(stage, run, part, parts, pipe):
    """In a process of its own, so that a hang or a broken CUDA context ends one stage only."""
    jobs = list(stage.jobs(run))[part::parts]
    pipe.send([name for name, _ in jobs])
    for name, job in jobs:
        began = time.monotonic()
        try:
            result = {"status": "ok", **job()}
        except Exception:
            result = {"status": "failed", "error": traceback.format_exc(-4)}
        pipe.send({"job": name, "seconds": round(time.monotonic() - began, 1), **result})


def run_stage(stage, run, deadline):
    """Yields a result for every job, including those that the deadline or a crash cut off."""
    context = multiprocessing.get_context("spawn")
    parts = 1 if run.is_rehearsal else min(stage.workers, os.cpu_count())
    workers, waiting = {}, {}
    for part in range(parts):
        reader, writer = context.Pipe(duplex=False)
        workers[reader] = context.Process(target=work, args=(stage, run, part, parts, writer))
        workers[reader].start()
        writer.close()
        waiting[reader] = ["listing the jobs"]
    alive = list(workers)
    try:
        while alive and (left := deadline - time.monotonic()) > 0:
            for reader in multiprocessing.connection.wait(alive, left):
                try:
                    message = reader.recv()
                except EOFError:
                    alive.remove(reader)
                    continue
                if isinstance(message, list):
                    waiting[reader] = message
                else:
                    waiting[reader].pop(0)
                    yield message
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()
    for reader, names in waiting.items():
        cut = (
            {"status": "out of time"} if reader in alive else {"status": "failed", "error": "died"}
        )
        yield from ({"job": name, **cut} for name in names)


def summary(header, results):
    """A table for each stage. Lists and dicts are left to the JSON."""
    lines = [header]
    for stage in dict.fromkeys(result["stage"] for result in results):
        rows = [result for result in results if result["stage"] == stage]
        shown = (k for row in rows for k, v in row.items() if not isinstance(v, list | dict))
        columns = [key for key in dict.fromkeys(shown) if key != "stage"]
        lines += [f"\n## {stage}\n", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += [f"| {' | '.join(_cell(row.get(key, '')) for key in columns)} |" for row in rows]
    return "\n".join(lines) + "\n"


def _cell(value):
    text = f"{value:.3g}" if isinstance(value, float) else str(value).strip()
    return text.splitlines()[-1][:200].replace("|", "/") if text else ""


def run_all(chosen, run, seconds, out, header):
    end, results = time.monotonic() + seconds, []
    with (out / "results.jsonl").open("x") as log:
        for index, stage in enumerate(chosen):
            share = stage.share / sum(later.share for later in chosen[index:])
            deadline = time.monotonic() + (end - time.monotonic()) * share
            for result in run_stage(stage, run, deadline):
                results.append({"stage": stage.name, **result})
                print(json.dumps(results[-1]), file=log, flush=True)
                (out / "summary.md").write_text(summary(header, results))
                print(stage.name, result["job"], result["status"], sep=": ", flush=True)
    return results


def main(arguments=None, operation=None):
    """With an `operation`, only its cases run, and psvit is not trained."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--stages", nargs="+", choices=[stage.name for stage in stages()])
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the CPU")
    options = parser.parse_args(arguments)
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --rehearse tries the script on a CPU")
    if (options.out / "results.jsonl").exists():
        parser.error(f"{options.out} already holds results; choose another --out")
    if options.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    options.out.mkdir(parents=True, exist_ok=True)
    run = Run("cpu" if options.rehearse else "cuda", options.rehearse)
    device = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    chosen = [stage for stage in stages() if not options.stages or stage.name in options.stages]
    if operation:
        run = run._replace(operations=(operation,))
        chosen = [stage for stage in chosen if not stage.name.startswith("training")]
    header = f"# {device}, torch {torch.__version__}"
    results = run_all(chosen, run, 60 * options.minutes, options.out, header)
    print((options.out / "summary.md").read_text())
    return int(any(result["status"] == "failed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
