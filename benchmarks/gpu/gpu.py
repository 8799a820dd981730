"""Check the kernels and every package on an NVIDIA GPU, then time, tune and train.

    python benchmarks/gpu/gpu.py --out DIR

It runs from a bare checkout, and stops within --minutes. The same command goes on with whatever
has not passed, for which it needs only DIR/results.json. The exit status is 0 once every job has
passed, and otherwise 1. docs/gpu.md has the rest.
"""

import argparse
import collections
import hashlib
import importlib.metadata
import os
import signal
import sys
import time
from pathlib import Path

from gpu_runner import FAILED, PASSED, TIMED_OUT, TO_DO, Results, Run, Stage, run_jobs

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCES = sorted(ROOT.glob("packages/*/src"))
KITS = [*ROOT.glob("packages/*/tests"), HERE.with_name("kernels"), HERE.with_name("psvit")]
# The checkout comes before any copy that is installed.
sys.path[:] = dict.fromkeys([*map(str, SOURCES), *sys.path, *map(str, KITS)])

MINUTES = 9.75
_WARM_UP_WORKERS = 8  # each holds a few GB of the GPU's memory
_FAILURES_SHOWN = 8


def stages():
    """Their limits add up to 19 minutes. All but the last fit one run, and that has its own."""
    import gpu_jobs
    import gpu_kernel_stages as kernels
    import gpu_training

    return [
        Stage("kernels", kernels.correctness, 100, 75, workers=16),
        Stage("packages", gpu_jobs.jobs, 130, 120, workers=16),
        Stage("limits", kernels.limits, 40, 30),
        Stage("timings", kernels.timings, 190, 70, warm_up=kernels.warm_up),
        Stage("step", gpu_training.step, 50, 50),
        Stage("tuning", kernels.tuning, 70, 40, warm_up=kernels.tuning),
        Stage("training", gpu_training.run, 560, 560, needs=520),
    ]


def run_stages(chosen, run, results, out, deadline, *, again=False, stamp=None):
    """Returns every job's row, whether it ran now, earlier or not at all."""
    names = {stage.name: [name for name, _ in stage.jobs(run)] for stage in chosen}

    def rows():
        return [{"stage": s, "job": job, **results.of(s, job)} for s in names for job in names[s]]

    for stage in chosen if again else ():
        for name in names[stage.name]:
            results.add(stage.name, name, {"status": TO_DO})
    for stage in chosen:
        unpassed = [row for row in rows() if row["status"] != PASSED]
        # One that hung is likely to do so again, so it goes last.
        unpassed.sort(key=lambda row: row["status"] == TIMED_OUT)
        pending = [row["job"] for row in unpassed if row["stage"] == stage.name]
        if pending and stage.needs and (reason := _why_wait(stage, run, unpassed, deadline)):
            print(f"{stage.name}: not started, since {reason}.", flush=True)
            continue
        for name, result in _run_stage(stage, pending, run, out / "log.txt", deadline):
            results.add(stage.name, name, result | (stamp or {}))
            (out / "summary.md").write_text(summary(rows()))
        print(_counts(stage.name, rows()), flush=True)
    (out / "summary.md").write_text(summary(rows()))
    return rows()


def _why_wait(stage, run, unpassed, deadline):
    if any(row["stage"] != stage.name for row in unpassed):
        return f"other jobs have not passed. --stages {stage.name} starts it all the same"
    if not run.is_rehearsal and deadline - time.monotonic() < stage.needs:
        return f"it needs {stage.needs / 60:.1f} minutes in one run"
    return ""


def _run_stage(stage, names, run, log, deadline):
    """A rehearsal has no limit but the run's, and one worker."""
    cores, limits = 1, {"deadline": deadline, "job_seconds": float("inf")}
    if not run.is_rehearsal:
        cores = len(os.sched_getaffinity(0))
        limits = {"deadline": min(deadline, time.monotonic() + stage.seconds)}
        limits["job_seconds"] = stage.job_seconds
    if stage.warm_up:
        half = {"deadline": (time.monotonic() + limits["deadline"]) / 2}
        workers = min(cores, _WARM_UP_WORKERS)
        list(run_jobs(stage.warm_up, names, run, log, workers=workers, **limits | half))
    yield from run_jobs(stage.jobs, names, run, log, workers=min(cores, stage.workers), **limits)


def _counts(stage, rows):
    counts = collections.Counter(row["status"] for row in rows if row["stage"] == stage)
    order = (PASSED, FAILED, TIMED_OUT, TO_DO)
    return f"{stage}: " + ", ".join(f"{counts[one]} {one}" for one in order if counts[one])


def summary(rows):
    """A table for each stage. Lists and dicts are left to the JSON."""
    lines = ["# The GPU script's results"]
    for stage in dict.fromkeys(row["stage"] for row in rows):
        own = [row for row in rows if row["stage"] == stage]
        shown = (k for row in own for k, v in row.items() if not isinstance(v, list | dict))
        columns = [key for key in dict.fromkeys(shown) if key != "stage"]
        lines += [f"\n## {_counts(stage, rows)}\n", f"| {' | '.join(columns)} |"]
        lines += ["|---" * len(columns) + "|"]
        lines += [f"| {' | '.join(_cell(row.get(key)) for key in columns)} |" for row in own]
    return "\n".join(lines) + "\n"


def _cell(value):
    text = f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)
    return text.strip().splitlines()[-1][:200].replace("|", "/") if text.strip() else ""


def missing_wheels():
    lines = (line.partition("#")[0] for line in (HERE / "wheels.txt").read_text().splitlines())
    names = [line.partition("==")[0] for line in lines if line.strip()]
    return [name for name in names if not any(importlib.metadata.distributions(name=name))]


def source_hash():
    """So that a result shows whether it came before a change."""
    files = sorted(file for folder in (*SOURCES, HERE) for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]


def _parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, help="for results.json, summary.md and log.txt")
    add("--minutes", type=float, default=MINUTES, help=f"the most that it takes ({MINUTES})")
    add("--stages", nargs="+", metavar="STAGE", help="only these, of those in docs/gpu.md")
    add("--again", action="store_true", help="also rerun the jobs that have passed")
    add("--rehearse", action="store_true", help="with no GPU: tiny shapes, and a stand-in device")
    return parser


def main(arguments=None, operation=None):
    """With an `operation`, only the kernels' stages run, on its cases."""
    began, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    run = Run("cpu" if options.rehearse else "cuda", options.rehearse)
    # The workers share the cores, and the host has no network.
    os.environ |= {"TRITON_INTERPRET": str(int(run.is_rehearsal)), "HF_HUB_OFFLINE": "1"}
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    import torch

    if not run.is_rehearsal and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --rehearse tries the script without one")
    known = {stage.name: stage for stage in stages()}
    if operation:
        run = run._replace(operations=(operation,))
        known = {name: known[name] for name in ("kernels", "limits", "timings", "tuning")}
    if unknown := set(options.stages or ()) - known.keys():
        parser.error(f"there is no stage {unknown.pop()}; choose from {', '.join(known)}")
    try:
        results = Results(path := options.out / "results.json", run.is_rehearsal)
    except ValueError as error:
        parser.error(f"cannot go on from {path} ({error}); choose another --out")
    if not operation and (missing := missing_wheels()):
        print(f"The jobs that need these will fail: {', '.join(missing)}. See docs/gpu.md.")

    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are stopped
    device = "a rehearsal" if run.is_rehearsal else torch.cuda.get_device_name()
    stamp = {"on": f"{device}, torch {torch.__version__}", "source": source_hash()}
    chosen = [stage for name, stage in known.items() if name in (options.stages or known)]
    deadline = began + 60 * options.minutes
    rows = run_stages(chosen, run, results, options.out, deadline, again=options.again, stamp=stamp)
    return reported(rows, stamp["source"], options.out)


def reported(rows, source, out):
    for row in [row for row in rows if row["status"] in (FAILED, TIMED_OUT)][:_FAILURES_SHOWN]:
        lines = [line[:300] for line in row.get("error", "").splitlines() if line.strip(" ^~")]
        print(f"\n{row['stage']}: {row['job']}: {row['status']}", *lines[-7:], sep="\n")
    passed = [row for row in rows if row["status"] == PASSED]
    if stale := sum(row["source"] != source for row in passed):
        print(f"{stale} jobs passed before the source changed. --again reruns them.")
    print(f"{len(passed)} of {len(rows)} jobs have passed. See {out / 'summary.md'}.")
    return int(len(passed) < len(rows))


if __name__ == "__main__":
    sys.exit(main())
