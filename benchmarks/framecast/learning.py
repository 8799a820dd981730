"""Train and evaluate each task, with the commands that a user would type. It resumes.

python benchmarks/framecast/learning.py --data MEDIA --out DIR [NAME ...]

MEDIA holds sst2/, mnist/, video/, and audio/, cifar10/ and tracking/ as folders or .tar.gz files.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import made_up_videos

SCENES = "balls2d --labels --size 64 --frames 20 --clips 10000"
SPEAKERS = ["george", "jackson", "lucas", "nicolas", "theo", "yweweler"]
TEXT, IMAGE, AUDIO = (f"{kind}-classification" for kind in ("text", "image", "audio"))
# The data of each task, and train's arguments.
RUNS = {
    "sst2": ({TEXT: "sst2"}, ""),
    "cifar": ({IMAGE: "cifar10"}, ""),
    "mnist": ({IMAGE: "mnist"}, "--steps 1000"),
    "digits": ({AUDIO: "audio"}, "--steps 1000"),
    **{name: ({AUDIO: name}, "--steps 1000") for name in SPEAKERS},
    "joint": ({TEXT: "sst2", IMAGE: "cifar10", AUDIO: "audio"}, "--steps 11000"),
    "questions": ({"video-qa": "scenes"}, "--steps 4000"),
    "labels": ({"video-classification": "scenes"}, "--steps 2000"),
    "tracking": ({"tracking": "scenes"}, "--steps 1500"),
    "colour": ({"colorization": "scenes"}, "--steps 2500"),
    "made-up": ({"tracking": "made-up"}, ""),
    "videos": ({"colorization": "video"}, "--steps 600"),
}


def command(*parts):
    """Returns its CPU minutes, which other work on the machine sways less than the clock."""
    before = sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", *map(str, parts)], check=True)
    return (sum(os.times()[2:4]) - before) / 60


def speaker_table(tested, recordings, table):
    """One speaker is the test, the next validates, and the other four train."""
    splits = {tested: "test", SPEAKERS[(SPEAKERS.index(tested) + 1) % len(SPEAKERS)]: "val"}
    rows = ["audio,label,split"]
    for path in sorted(recordings.rglob("*.wav")):
        digit, speaker, _ = path.stem.split("_")
        rows.append(f"{path.relative_to(table.parent)},{digit},{splits.get(speaker, 'train')}")
    table.write_text("\n".join(rows))
    return table


def data_of(name, media, out):
    place = out / "data" / name
    if name == "scenes":
        command("simdata", "generate", *SCENES.split(), "--out", place)
    elif name == "made-up":
        if not place.exists():
            cifar = data_of("cifar10", media, out)
            made_up_videos.main(cifar, media / "video", place.with_suffix(".part"))
            place.with_suffix(".part").rename(place)
    elif name in SPEAKERS:
        return speaker_table(name, data_of("audio", media, out), place.with_suffix(".csv"))
    elif not (archives := list((media / name).glob("*.tar.gz"))):
        return media / name
    elif not place.exists():
        shutil.unpack_archive(archives[0], place.with_suffix(".part"), filter="data")
        place.with_suffix(".part").rename(place)
    return place


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    arguments = parser.parse_args()
    out = arguments.out
    for name in arguments.names:
        sources, training = RUNS[name]
        data = {task: data_of(source, arguments.data, out) for task, source in sources.items()}
        tasks = [f"--task={task}={path}" for task, path in data.items()]
        training = training.split()
        minutes = command("framecast", "train", *tasks, "--out", out / name / "run", *training)
        print(f"{name}: {minutes:.1f} CPU minutes in this call of train", flush=True)
        for task, path in data.items():
            report, options = out / name / task, ["--task", task, "--examples", 1000]
            if not (report / "metrics.json").exists():
                command(
                    "framecast", "evaluate", out / name / "run", path, "--out", report, *options
                )
            metrics = json.loads((report / "metrics.json").read_text())
            main, confidence = metrics["main"], metrics["confidence"] or {}
            scores = {"model": metrics[main], **{x["name"]: x[main] for x in metrics["baselines"]}}
            print(
                name,
                task,
                main,
                scores,
                "ECE",
                confidence.get("ece"),
                metrics["training"],
                flush=True,
            )


if __name__ == "__main__":
    main()
