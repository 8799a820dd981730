"""Every system, generated, checked and shown on one page."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simdata import files
from simdata.arrays import Array
from simdata.idx import write_idx
from simdata.reports import pictures
from simdata.reports.pages import write_page, write_results
from simdata.simulator import Simulator
from simdata.storage.checking import examine
from simdata.storage.dataset import ClipDataset
from simdata.storage.generating import generate
from simdata.systems.catalogue import SYSTEMS

_DIGITS = "typed-digits-idx3-ubyte"
_CLIPS = 10


def run_demo(out: Path, *, seed: int = 0, overwrite: bool = False) -> Path:
    Simulator("pendulum", seed=seed)  # refuses a bad seed before anything is written
    unfinished = out / ".unfinished-demo"  # lets a run that was killed start again
    names = [*SYSTEMS, _DIGITS, "demo.json", "index.html"]
    files.claim(out, names, overwrite=overwrite or os.path.exists(unfinished))
    with files.writing(out):
        unfinished.touch()
        write_idx(out / _DIGITS, typed_digits())
    settings: dict[str, dict[str, object]] = {
        "moving-mnist": {"digits": out / _DIGITS},
        "balls2d": {"labels": True},
    }
    results: list[dict[str, Any]] = []
    films = {}
    for name in SYSTEMS:
        simulator = Simulator(name, seed=seed, colour=True, settings=settings.get(name))
        made = generate(simulator, out / name, clips=_CLIPS)
        report, clip = examine(out / name), ClipDataset(out / name).clip(0)
        films[name] = (pictures.gif([clip]), pictures.contact_sheet([clip]))
        results.append(
            {"system": name, "clips": made.written, "seconds": made.seconds, "ok": report.ok}
            | {"errors": report.errors}
        )
    write_results(out / "demo.json", {"seed": seed, "systems": results})
    write_page(out / "index.html", "demo.html", results=results, films=films)
    unfinished.unlink()
    return out / "index.html"


def typed_digits() -> Array:
    """Digits in a typeface, so that the demo needs no download."""
    images = []
    for index in range(100):
        image, font = Image.new("L", (28, 28)), ImageFont.load_default(22 + index % 5)
        digit = str((index + index // 10) % 10)
        ImageDraw.Draw(image).text((14, 14), digit, 255, font, anchor="mm", stroke_width=1)
        images.append(np.asarray(image))
    return np.array(images)
