"""Generate, train a model of patches and evaluate it, with a user's commands. It resumes.

python benchmarks/psvit/learning.py --out DIR [NAME ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

SCENE = "--size 32 --clips 2000"
LONG = (
    "--set rollout_frames=18 --set self_feeding=0.4 --set self_feeding_from=0.7 "
    "--set noise_share=0.3 --set ffns=2"
)
SHORT_CLIPS = "--size 32 --frames 64"
# simdata's arguments, and then train's.
RUNS = {
    "pendulum": (f"pendulum {SCENE}", "--steps 3000"),
    "moon": (f"moon {SCENE}", "--steps 3000"),
    "roller": (f"roller {SCENE}", "--steps 9000"),
    "balls2d": (f"balls2d {SCENE}", "--steps 3000"),
    "pendulum-hourglass": (f"pendulum {SCENE}", "--preset hourglass --steps 6000"),
    "moon-hourglass": (f"moon {SCENE}", "--preset hourglass --steps 6000"),
    "roller-hourglass": (f"roller {SCENE}", "--preset hourglass --steps 6000"),
    "moon-hourglass-20k": (f"moon {SCENE}", "--preset hourglass --steps 20000"),
    "roller-hourglass-20k": (f"roller {SCENE}", "--preset hourglass --steps 20000"),
    "pendulum-long": (f"pendulum {SCENE}", f"--steps 3000 {LONG}"),
    "moon-long": (f"moon {SCENE}", f"--steps 3000 {LONG}"),
    "roller-long": (f"roller {SCENE}", f"--steps 6000 {LONG}"),
    "balls2d-long": (f"balls2d {SCENE}", f"--steps 3000 {LONG}"),
    "balls3d": (f"balls3d {SHORT_CLIPS} --clips 300", f"--steps 600 {LONG}"),
    "fluid": (f"fluid {SHORT_CLIPS} --clips 200 --set modes=32", f"--steps 600 {LONG}"),
}


def command(*parts):
    subprocess.run([sys.executable, "-m", *map(str, parts)], check=True)


def trained(name, out):
    """Its data and its run."""
    source, training = RUNS[name]
    data, run = out / name / "data", out / name / "run"
    command("simdata", "generate", *source.split(), "--out", data)
    preset = [] if "--preset" in training else ["--preset", "tiny"]
    command("psvit", "train", data, "--out", run, *preset, *training.split())
    return data, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    arguments = parser.parse_args()
    for name in arguments.names:
        data, run = trained(name, arguments.out)
        report = run.with_name("report")
        if not (report / "metrics.json").exists():
            command("psvit", "evaluate", run, data, "--out", report)
        print(name, json.loads((report / "metrics.json").read_text())["training"], flush=True)


if __name__ == "__main__":
    main()
