"""Reading a frame with Tesseract, and then by Levenshtein distance to the vocabulary."""

import io
import os
import shutil
import subprocess
from collections.abc import Sequence

import numpy as np
from PIL import Image
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from framecast._common.errors import InputError
from framecast.codecs import glyphs
from framecast.codecs.base import SIDE, Array, Floats

_ZOOM, _MARGIN = 3, 16
_BLANK = 0.15  # Tesseract reads a blank frame as "7"
_LEAST_LIKENESS = 0.5
_ONE_LINE, _BLOCK = "7", "6"


def program() -> str:
    if (path := shutil.which("tesseract")) is None:
        raise InputError(
            "Tesseract is not installed. Install it (tesseract-ocr on Debian), or use "
            "--reader templates."
        )
    return path


def read(frames: Floats, words: Sequence[str], *, is_open: bool) -> list[str | None]:
    """With `is_open`, a text that is like no word of the vocabulary stands as it was read."""
    greys, answers = frames.mean(axis=1), list[str | None]([None] * len(frames))
    inked = [index for index, grey in enumerate(greys) if grey.max() > _BLANK]
    wraps = any(len(word) > glyphs.LONGEST_LINE for word in words)
    for index, text in zip(inked, _texts(greys[inked], wraps), strict=True):
        nearest = process.extractOne(
            text,
            words,
            scorer=Levenshtein.normalized_similarity,
            processor=None if text in words else str.lower,
            score_cutoff=_LEAST_LIKENESS,
        )
        answers[index] = nearest[0] if nearest else text if is_open and text else None
    return answers


def _texts(greys: Array, wraps: bool) -> list[str]:
    """One process reads them all, as the pages of a TIFF."""
    if not len(greys):
        return []
    first, *rest = map(_page, greys)
    file = io.BytesIO()
    first.save(file, "TIFF", save_all=True, append_images=rest)
    done = subprocess.run(
        [program(), "stdin", "stdout", "--psm", _BLOCK if wraps else _ONE_LINE],
        input=file.getvalue(),
        capture_output=True,
        env=os.environ | {"OMP_THREAD_LIMIT": "1"},
    )
    pages = done.stdout.decode(errors="replace").split("\f")
    if done.returncode or len(pages) < len(greys):
        raise InputError(f"Tesseract failed: {done.stderr.decode(errors='replace')[-300:].strip()}")
    return ["".join(page.strip().splitlines()) for page in pages[: len(greys)]]


def _page(grey: Array) -> Image.Image:
    """Large, black on white and with a margin, as it was trained."""
    ink = np.pad(255 - 255 * grey / grey.max(), _MARGIN, constant_values=255).astype(np.uint8)
    side = _ZOOM * (SIDE + 2 * _MARGIN)
    return Image.fromarray(ink).resize((side, side), Image.Resampling.BICUBIC)
