"""Text as frames: one word a frame, in white monospace on black, as large as fits."""

import functools
import importlib.util
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from framecast._common.errors import InputError
from framecast.codecs import SIDE, Array, Codec, Find, Frames, as_rgb

LONGEST_LINE, LONGEST_WORD = 10, 50
_ROOM, _LARGEST_FONT = SIDE - 2, 44
_ADVANCE, _LEADING = 0.603, 1.17  # of DejaVu Sans Mono, in font sizes
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[^\s\ufeff\u200b]")


@dataclass(frozen=True)
class Text(Codec):
    """A text, split at spaces and punctuation and drawn one word a frame.

    Attributes:
        words: The most words to draw. A longer text keeps its end.
        pad: Whether to fill a shorter text on the left with blank frames.
        lower: Whether to draw it in lower case, so that a word has one picture.
    """

    words: int = 20
    pad: bool = False
    lower: bool = False

    @property
    def most_frames(self) -> int:
        return self.words

    def parse(self, cells: Sequence[Any], find: Find) -> str:
        if not isinstance(cells[0], str | int | float | None):
            raise InputError(f"the {self.field} must be text, not {type(cells[0]).__name__}.")
        # pandas writes NaN for an empty cell.
        return "" if cells[0] is None or cells[0] != cells[0] else str(cells[0]).strip()

    def encode(self, value: str) -> Frames:
        if not (words := tokenize(value.lower() if self.lower else value)[-self.words :]):
            raise InputError(f"the {self.field} is empty. Fill it in, or take the record out.")
        blanks = [np.zeros((SIDE, SIDE), np.uint8)] * (self.words - len(words)) if self.pad else []
        return as_rgb(np.array([*blanks, *map(draw_word, words)]))

    def changes(self, value: str) -> Iterator[str]:
        words = tokenize(value)
        if len(words) > self.words:
            yield f"{self.field} truncated to its last {self.words} words"
        if any(escape_missing(word) != word for word in words):
            yield f"{self.field} with a missing glyph, drawn as its code"
        if any(len(escape_missing(word)) > LONGEST_WORD for word in words):
            yield f"{self.field} with a word cut to {LONGEST_WORD} characters"


def tokenize(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text))


@functools.lru_cache(maxsize=2**15)
def draw_word(word: str) -> Array:
    """(SIDE, SIDE) bytes. A long word wraps, and is cut at LONGEST_WORD."""
    word = escape_missing(word)[:LONGEST_WORD]
    width = math.ceil(len(word) / math.ceil(len(word) / LONGEST_LINE))
    lines = [word[start : start + width] for start in range(0, len(word), width)]
    size = min(_LARGEST_FONT, _ROOM / (_ADVANCE * width), _ROOM / (_LEADING * len(lines)))
    picture = Image.new("L", (SIDE, SIDE))
    pen, font = ImageDraw.Draw(picture), _font(math.floor(size))
    for row, line in enumerate(lines):
        middle = SIDE / 2 + (row - (len(lines) - 1) / 2) * _LEADING * size
        pen.text((SIDE // 2, round(middle)), line, 255, font, anchor="mm")
    return np.asarray(picture)


def escape_missing(word: str) -> str:
    """Replace each character that the font lacks by its code, so that words still differ."""
    if word.isascii() and word.isprintable():
        return word
    return "".join(c if c in _known_characters() else f"{ord(c):04X}" for c in word)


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
