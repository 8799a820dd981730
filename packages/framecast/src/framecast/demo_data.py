"""Made-up sentences, shapes and whistles, saved as a user's own data would be."""

import itertools
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_SUBJECTS = [
    "the film",
    "this book",
    "her speech",
    "our trip",
    "the meal",
    "that song",
    "his plan",
    "the game",
]
_LINKS = ["was", "seemed", "felt", "was really", "was quite", "turned out"]
_MOODS = {
    "praise": ["great", "lovely", "superb", "fine", "charming", "clever"],
    "blame": ["awful", "dull", "poor", "dreadful", "clumsy", "boring"],
}
_CORNERS = {"triangle": 3, "square": 4, "circle": 40}
_SLOPES = {"rising": 1, "falling": -1, "steady": 0}
_EACH, _RATE = 300, 8000


def write_data(folder: Path, rng: np.random.Generator) -> None:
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
