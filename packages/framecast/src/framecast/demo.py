"""One model on sentences, pictures and sounds."""

from pathlib import Path
from typing import Any

import numpy as np

import psvit
from framecast import runs
from framecast._common import files
from framecast._common.output import OutputFolder
from framecast._common.stored import stamped, to_json
from framecast.demo_data import write_data
from framecast.evaluation import answered, evaluate, held_out
from framecast.reports.pages import PAGE, Strip, page
from framecast.training import train

_DATA = {
    "text-classification": "sentences.csv",
    "image-classification": "shapes",
    "audio-classification": "whistles",
}


def run_demo(
    out: Path, *, minutes: float, seed: int, device: str, overwrite: bool
) -> list[dict[str, Any]]:
    names = ["data", "run", *_DATA, PAGE, "demo.json"]
    with OutputFolder(out, "demo", names, overwrite=overwrite) as folder:
        out, work = folder.path, folder.work if folder.is_resumed else folder.start()
        with files.writing(out):
            write_data(out / "data", np.random.default_rng(abs(seed)))
        paths = [out / "data" / name for name in _DATA.values()]
        train(list(_DATA), paths, out / "run", minutes=minutes, seed=seed, device=device)
        results = [
            evaluate(out / "run", path, out / task, task=task, device=device, overwrite=True)
            for task, path in zip(_DATA, paths, strict=True)
        ]
        html = page("demo.html", results=results, strips=_strips(out / "run", paths, device))
        files.write_text(work / PAGE, html)
        files.write_text(work / "demo.json", to_json(stamped({"tasks": results}, "psvit", "torch")))
        return results


def _strips(run: Path, paths: list[Path], device: str) -> list[Strip]:
    """Two test examples of each task, whether or not the model gets them right."""
    trained, model, strips = runs.Trained.read(run), psvit.load(run, device=device), []
    for task, path in zip(_DATA, paths, strict=True):
        clips, _ = held_out(trained, trained.task(task), path, "test", 2)
        strips += [answered(model, clips, index) for index in range(len(clips))]
    return strips
