"""Words as pictures: white monospace on black, as large as fits."""

import functools
import importlib.util
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from framecast.codecs.base import SIDE, Array

SEPARATOR, COMMA, END = "|", ",", "\u25a0"
LONGEST_LINE, LONGEST_WORD = 10, 50
_ROOM, _LARGEST_FONT = SIDE - 2, 44
_ADVANCE, _LEADING = 0.603, 1.17  # of DejaVu Sans Mono, in font sizes


@functools.cache
def _font_file() -> str:
    spec = importlib.util.find_spec("matplotlib")
    folder = Path(spec.origin if spec and spec.origin else "").parent
    return str(folder / "mpl-data" / "fonts" / "ttf" / "DejaVuSansMono.ttf")


@functools.cache
def _font(size: float) -> ImageFont.FreeTypeFont:
    # The basic layout is in every build of Pillow, so that a word looks the same in each.
    return ImageFont.truetype(_font_file(), size, layout_engine=ImageFont.Layout.BASIC)


@functools.cache
def _known_characters() -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    return frozenset(map(chr, FT2Font(_font_file()).get_charmap()))


def spelled(word: str) -> str:
    """A character that the font lacks stands as its code, so that words still differ."""
    if word.isascii() and word.isprintable():
        return word
    return "".join(c if c in _known_characters() else f"{ord(c):04X}" for c in word)


@functools.lru_cache(maxsize=2**15)
def drawn(word: str) -> Array:
    """(SIDE, SIDE) bytes. A long word wraps, and is cut at LONGEST_WORD."""
    word = spelled(word)[:LONGEST_WORD]
    width = math.ceil(len(word) / math.ceil(len(word) / LONGEST_LINE))
    lines = [word[start : start + width] for start in range(0, len(word), width)]
    size = min(_LARGEST_FONT, _ROOM / (_ADVANCE * width), _ROOM / (_LEADING * len(lines)))
    picture = Image.new("L", (SIDE, SIDE))
    pen, font = ImageDraw.Draw(picture), _font(math.floor(size))
    for row, line in enumerate(lines):
        middle = SIDE / 2 + (row - (len(lines) - 1) / 2) * _LEADING * size
        pen.text((SIDE // 2, round(middle)), line, 255, font, anchor="mm")
    return np.asarray(picture)
