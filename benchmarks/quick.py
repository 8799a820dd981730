"""Rerun the benchmarks that take minutes, not hours, and keep what each prints.

    python run.py bench [--data FOLDER] [--out DIR] [NAME ...]

A NAME is a package or one script, such as simdata or simdata/speed. Each script gets one thread,
and they run in turn: keep the machine quiet. The exit status is 1 if any failed.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Each script's arguments. {out} is a folder of its own, and {data} holds the public data sets.
SCRIPTS = {
    "kernels/cpu": "",
    "simdata/accuracy": "",
    "simdata/speed": "--out {out}",
    "simdata/growth": "",
    "psvit/speed": "",
    "psvit/growth": "",
    "framecast/growth": "",
    "probes/speed": "--data {data}",
    "memguard/growth": "",
    "memguard/speed": "--data {data}/finetune --out {out}",
    "memguard/scan_cost": "--data {data}/finetune --out {out}",
    "memguard/step_cost": "--data {data}/finetune --out {out}",
}


def run(script, data, out):
    """Whether it succeeded. What it prints goes to the terminal and to a file in `out`."""
    place = out / script.replace("/", "-")
    arguments = [part.format(data=data, out=place) for part in SCRIPTS[script].split()]
    command = [sys.executable, "-u", HERE / f"{script}.py", *arguments]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    with (
        place.with_suffix(".txt").open("w", encoding="utf-8") as log,
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process,
    ):
        for line in process.stdout:
            print(line, end="", flush=True)
            log.write(line)
    return process.returncode == 0


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SCRIPTS))
    parser.add_argument("--data", default=os.environ.get("REAL_DATA"), help="default: $REAL_DATA")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    names_of = {script: {script, script.partition("/")[0]} for script in SCRIPTS}
    if strange := set(options.names).difference(*names_of.values()):
        parser.error(f"there is no {min(strange)}. Choose from: {', '.join(SCRIPTS)}.")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for script, names in names_of.items():
        if options.names and names.isdisjoint(options.names):
            continue
        print(f"\n## {script}\n", flush=True)
        if "{data}" in SCRIPTS[script] and not options.data:
            print("Left out, as it needs --data.")
        elif not run(script, options.data, options.out):
            failed.append(script)
    return f"Failed: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
