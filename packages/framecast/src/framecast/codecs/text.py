"""Text, a word a frame."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from framecast._common.errors import InputError
from framecast.codecs import glyphs
from framecast.codecs.base import SIDE, Codec, Find, Frames, as_rgb

# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[^\s\ufeff\u200b]")


def words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text))


@dataclass(frozen=True)
class Text(Codec):
    """A longer text keeps its last `words`. `pad` fills a shorter one on the left."""

    words: int = 20
    pad: bool = False

    @property
    def most_frames(self) -> int:
        return self.words

    def parse(self, cells: Sequence[Any], find: Find) -> str:
        if not isinstance(cells[0], str | int | float | None):
            raise InputError(f"the {self.field} must be text, not {type(cells[0]).__name__}.")
        # pandas writes NaN for an empty cell.
        return "" if cells[0] is None or cells[0] != cells[0] else str(cells[0]).strip()

    def encode(self, value: str) -> Frames:
        if not (words := words_of(value)[-self.words :]):
            raise InputError(f"the {self.field} is empty. Fill it in, or take the record out.")
        blanks = [np.zeros((SIDE, SIDE), np.uint8)] * (self.words - len(words)) if self.pad else []
        return as_rgb(np.array([*blanks, *map(glyphs.drawn, words)]))

    def changes(self, value: str) -> Iterator[str]:
        words = words_of(value)
        if len(words) > self.words:
            yield f"{self.field} truncated to its last {self.words} words"
        if any(glyphs.spelled(word) != word for word in words):
            yield f"{self.field} with a missing glyph, drawn as its code"
        if any(len(glyphs.spelled(word)) > glyphs.LONGEST_WORD for word in words):
            yield f"{self.field} with a word cut to {glyphs.LONGEST_WORD} characters"
