"""One model on made-up sentences, shapes and whistles, saved as a user's own data would be."""

import itertools
import wave
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import psvit
from framecast._common import files
from framecast._common.output import OutputFolder
from framecast._common.pages import render
from framecast._common.stored import stamped, to_json
from framecast.api import evaluate
from framecast.checkpoint import Checkpoint
from framecast.evaluation import held_out
from framecast.generate import predictions
from framecast.readers import ReadOptions
from framecast.reports import text
from framecast.reports.files import PAGE, FilmStrip, film_strip
from framecast.training import train

_DATA = {
    "text-classification": "sentences.csv",
    "image-classification": "shapes",
    "audio-classification": "whistles",
}
_SUBJECTS = ["the film", "this book", "her speech", "our trip"]
_SUBJECTS += ["the meal", "that song", "his plan", "the game"]
_LINKS = ["was", "seemed", "felt", "was really", "was quite", "turned out"]
_MOODS = {
    "praise": ["great", "lovely", "superb", "fine", "charming", "clever"],
    "blame": ["awful", "dull", "poor", "dreadful", "clumsy", "boring"],
}
_CORNERS = {"triangle": 3, "square": 4, "circle": 40}
_SLOPES = {"rising": 1, "falling": -1, "steady": 0}
_EACH, _RATE = 300, 8000


def run_demo(
    out: Path, *, minutes: float, seed: int, device: str, overwrite: bool
) -> list[dict[str, Any]]:
    names = ["data", "run", *_DATA, PAGE, "demo.json"]
    with OutputFolder(out, "demo", names, overwrite=overwrite) as folder:
        out, work = folder.path, folder.work if folder.is_resumed else folder.start()
        with files.writing(out):
            _write_data(out / "data", np.random.default_rng(abs(seed)))
        paths = [out / "data" / name for name in _DATA.values()]
        train(list(_DATA), paths, out / "run", minutes=minutes, seed=seed, device=device)
        results = [
            evaluate(out / "run", path, out / task, task=task, device=device, overwrite=True)
            for task, path in zip(_DATA, paths, strict=True)
        ]
        page = render("demo.html", text=text, results=results, strips=_strips(out, paths, device))
        files.write_text(work / PAGE, page)
        files.write_text(work / "demo.json", to_json(stamped({"tasks": results}, "psvit", "torch")))
        return results


def _strips(out: Path, paths: list[Path], device: str) -> list[FilmStrip]:
    """Two test examples of each task, whether or not the model gets them right."""
    checkpoint, model, strips = Checkpoint(out / "run"), psvit.load(out / "run", device=device), []
    for task, path in zip(_DATA, paths, strict=True):
        clips, *_ = held_out(checkpoint, checkpoint.task(task), path, ReadOptions(), "test", 2)
        strips += [film_strip(clips, x.index, x) for x in predictions(model, clips, range(2))]
    return strips


def _write_data(folder: Path, rng: np.random.Generator) -> None:
    for (name, corners), number in itertools.product(_CORNERS.items(), range(_EACH)):
        (folder / "shapes" / name).mkdir(parents=True, exist_ok=True)
        _shape(corners, rng).save(folder / "shapes" / name / f"{number}.png")
    for (name, slope), number in itertools.product(_SLOPES.items(), range(_EACH)):
        (folder / "whistles" / name).mkdir(parents=True, exist_ok=True)
        with wave.open(str(folder / "whistles" / name / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes(_whistle(slope, rng))
    rows = [
        f"{subject} {link} {word},{mood}\n"
        for subject, link, mood in itertools.product(_SUBJECTS, _LINKS, _MOODS)
        for word in _MOODS[mood]
    ]
    (folder / "sentences.csv").write_text("".join(["text,label\n", *rows]))


def _shape(corners: int, rng: np.random.Generator) -> Image.Image:
    picture = Image.new("RGB", (64, 64), tuple(rng.integers(0, 60, 3).tolist()))
    circle = (*rng.uniform(26, 38, 2).tolist(), float(rng.uniform(16, 26)))
    colour = tuple(rng.integers(120, 256, 3).tolist())
    ImageDraw.Draw(picture).regular_polygon(circle, corners, rng.uniform(-12, 12), colour)
    return picture


def _whistle(slope: int, rng: np.random.Generator) -> bytes:
    progress = np.linspace(-0.5, 0.5, int(_RATE * rng.uniform(0.3, 0.6)))
    hertz = rng.uniform(500, 1800) * 2 ** (slope * rng.uniform(0.5, 1.2) * progress)
    sound = np.sin(2 * np.pi * hertz.cumsum() / _RATE) + rng.normal(0, 0.1, len(progress))
    return bytes((12_000 * sound).astype("<i2").tobytes())
