"""The default on every kind of data, beside its rivals at equal CPU time. It resumes.

OMP_NUM_THREADS=1 python benchmarks/psvit/default.py --out DIR [--data MEDIA] [PART ...]

MEDIA holds mnist/t10k-images-idx3-ubyte.gz and the two videos in video/. `fields` needs the
neuraloperator package. All parts take about two core-hours, and several processes may share DIR.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
import types
from pathlib import Path
from unittest import mock

import analysis
from contest import convolution
from filelock import FileLock, Timeout
from psvit_ledger import CLIPS, PRECISION, SIZE, Contender, print_table

import psvit
import simdata
from psvit import trainer
from psvit._common import files
from psvit._common.cli import keep_freed_memory
from psvit.data.sources import open_source
from psvit.evaluation import Rollouts
from psvit.scores import Scores

SYSTEMS, PDES = ("pendulum", "moon", "roller", "balls2d"), {"wave": 500, "gray-scott": 300}
MINUTES, CONTEST_MINUTES = 20, 3
DEFAULT = Contender("default")
# The contest's best shape, with the recipe and the long window that suit pixels best.
CONVOLUTIONAL = Contender("conv-long", {"preset": "object"}, convolution(4, 24, 64, 4).network)
# So that a budget in minutes counts this process's CPU time, whatever else the machine does.
CPU_CLOCK = types.SimpleNamespace(monotonic=time.process_time, time=time.time)


def generated(name, options, clips=None):
    clips = clips or PDES.get(name, CLIPS)
    kind = {"fields": True, "frames": 64} if name in PDES else {}
    folder = options.out / "data" / f"{name}-{clips}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        simdata.generate(simdata.Simulator(name, size=SIZE, **kind), folder, clips=clips, workers=1)
    return folder


def kept(folder, work):
    """What `work` returns, found once. None while another process is at it."""
    path = folder / "result.json"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(Timeout), FileLock(folder / "lock", timeout=0):
        if not path.exists():
            files.write_text(path, json.dumps(work(), default=float))
    return json.loads(path.read_text()) if path.exists() else None


def scored(data, options, minutes, contender=DEFAULT, seed=0, scoring=None, **settings):
    """The metrics on test. Without minutes, it trains for as long as the default does."""
    if minutes:
        settings |= {"minutes": minutes * options.share, "precision": PRECISION}
    name = f"{data.stem}-{contender.name}-{settings.get('minutes', 0):g}-seed{seed}"
    run = options.out / name / "run"

    def work():
        with contender.in_place(), mock.patch.object(trainer, "time", CPU_CLOCK):
            psvit.train(data, run, seed=seed, device="cpu", **contender.changes, **settings)
            found = psvit.evaluate(run, data, device="cpu", **scoring or {})
        return found | {"run": str(run), "preset": psvit.read_run(run)["preset"]}

    return kept(run.parent, work)


def cost(found):
    return "{steps:,}, {minutes:.1f}".format(**found["training"])


def at_50(runs, key="divergence"):
    """The mean over seeds, and their standard deviation."""
    values = [found[key]["model"][49] for found in runs]
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}"


def systems(options):
    ours, contest = [], []
    for system in options.chosen(SYSTEMS):
        data, seeds = generated(system, options), range(options.seeds)
        runs = [scored(data, options, CONTEST_MINUTES, DEFAULT, seed) for seed in seeds]
        if not all([*runs, rival := scored(data, options, CONTEST_MINUTES, CONVOLUTIONAL)]):
            continue
        lost = statistics.mean(found["lost"] for found in runs)
        beyond = at_50([found["ood"] for found in runs]) if "ood" in rival else ""
        cells = at_50(runs), at_50(runs, "divergence_mean"), f"{lost:.1%}", beyond
        ours.append([system, cost(runs[0]), *cells])
        theirs, *medians = (found["divergence"]["model"][49] for found in (rival, *runs))
        margin = f"{1 - statistics.mean(medians) / theirs:+.0%}"
        contest.append([system, cost(rival), f"{theirs:.2f}", f"{rival['lost']:.1%}", margin])
    columns = ["System", "Steps, core-minutes"]
    print_table([*columns, "Median", "Mean", "Lost", "Out of range: median"], ours)
    print_table([*columns, "Convolutional", "Lost", "The default's margin"], contest)


def video(options):
    rows = []
    for name in options.chosen(("car", "bottle")):
        if found := scored(options.data / f"video/{name}-detection.mp4", options, None):
            sides = found, found["baselines"]["copy_last"]
            cells = [
                " / ".join(f"{value:.{digits}f}" for value in values)
                for score, digits in (("psnr", 2), ("ssim", 4))
                for values in (
                    [side["first_five"][score] for side in sides],
                    [statistics.mean(side[score]) for side in sides],
                )
            ]
            rows.append([name, cost(found), f"{found['clips']} of {found['steps']}", *cells])
    scores = [f"{x}, {span}" for x in ("PSNR", "SSIM") for span in ("first five", "all steps")]
    print_table(["Video", "Steps, core-minutes", "Rollouts", *scores], rows)


def mnist(options):
    data, scoring = options.data / "mnist/t10k-images-idx3-ubyte.gz", {"protocol": "openstl"}
    if found := scored(data, options, None, scoring=scoring, context=10):
        sides = {f"The default, {cost(found)}": found, **found["baselines"]}
        names = "mse", "mae", "ssim"
        rows = [[side, *(f"{x['openstl'][n]:.3g}" for n in names)] for side, x in sides.items()]
        print_table(["Moving MNIST", "OpenSTL's MSE", "MAE", "SSIM"], rows)


def fourier(data, options, config, minutes):
    import psvit_fourier

    def work():
        splits = open_source(data).splits
        scores = Scores(config.context, is_fields=True, full=False)
        model, steps = psvit_fourier.trained(config, splits["train"], minutes, seed=0)
        for batch in Rollouts.cut(splits["test"], config.context, 50).run(model):
            scores.add(*batch)
        return scores.metrics() | {"training": {"steps": steps, "minutes": minutes}}

    return kept(options.out / f"{data.stem}-fourier-{minutes:g}-seed0", work)


def fields(options):
    rows = []
    for name in options.chosen(PDES):
        data = generated(name, options)
        if not (ours := scored(data, options, None if options.share == 1 else MINUTES)):
            continue
        theirs = fourier(data, options, psvit.load(ours["run"]).config, ours["training"]["minutes"])
        sides = {"default": ours, "FNO": theirs, **ours["baselines"]}
        for side, found in ((side, found) for side, found in sides.items() if found):
            errors = (found["vrmse"][step - 1] for step in (1, 10, 20, 50))
            cells = ["not finite" if error is None else f"{error:.3g}" for error in errors]
            rows.append([name, side, cost(found) if "training" in found else "", *cells])
    print_table(["System", "Model", "Steps, core-minutes", "VRMSE at 1", "10", "20", "50"], rows)


def physics(options):
    found = {}
    for system in options.chosen(SYSTEMS[:3]):
        if trained := scored(data := generated(system, options), options, CONTEST_MINUTES):
            run = Path(trained["run"])
            found[system] = analysis.studied(data, run, run.parent)
    analysis.print_tables(found)


def peak_mebibytes(*arguments):
    process = subprocess.Popen([sys.executable, "-m", "psvit", *map(str, arguments), "--overwrite"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"psvit {arguments[0]} failed.")
    return f"{usage.ru_maxrss / (2**20 if sys.platform == 'darwin' else 2**10):,.0f}"


def memory(options):
    rows = []
    for clips in (CLIPS, 10 * CLIPS):
        data, out = generated("pendulum", options, clips), options.out / f"memory-{clips}"
        train = peak_mebibytes("train", data, "--out", out / "run", "--steps", 300)
        probe = peak_mebibytes("probe", out / "run", data, "--out", out / "probe")
        rows.append([f"{clips:,}", train, probe])
    print_table(["Clips", "`psvit train`", "`psvit probe`"], rows)


PARTS = {part.__name__: part for part in (memory, video, fields, systems, physics, mnist)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--share", type=float, default=1, help="of each budget in minutes")
    parser.add_argument("--seeds", type=int, default=3, help="for `systems`")
    parser.add_argument("--only", default="", help="the data whose name holds this")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    options = parser.parse_args()
    if strange := set(options.parts) - set(PARTS):
        parser.error(f"there is no {min(strange)}. Choose from: {', '.join(PARTS)}.")
    options.chosen = lambda names: [name for name in names if options.only in name]
    keep_freed_memory()
    for name in options.parts or PARTS:
        PARTS[name](options)


if __name__ == "__main__":
    main()
