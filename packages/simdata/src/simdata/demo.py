"""Every system, generated, checked and shown on one page."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simdata._common import files
from simdata._common.output import OutputFolder
from simdata._common.pages import render
from simdata._common.stored import stamped, to_json
from simdata.arrays import Array
from simdata.idx import write_idx
from simdata.reports import pictures
from simdata.simulator import Simulator
from simdata.storage.checking import examine
from simdata.storage.dataset import ClipDataset
from simdata.storage.generating import generate
from simdata.systems.catalogue import SYSTEMS

_DIGITS = "typed-digits-idx3-ubyte"
_CLIPS = 10


def run_demo(out: Path, *, seed: int = 0, overwrite: bool = False) -> Path:
    Simulator("pendulum", seed=seed)  # refuses a bad seed before anything is written
    names = [*SYSTEMS, _DIGITS, "index.html", "demo.json"]
    with OutputFolder(out, "demo", names, overwrite=overwrite) as folder:
        out, work = folder.path, folder.start()
        with files.writing(out):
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
        files.write_text(work / "demo.json", to_json(stamped({"seed": seed, "systems": results})))
        page = render("demo.html", results=results, films=films)
        files.write_text(work / "index.html", page)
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
