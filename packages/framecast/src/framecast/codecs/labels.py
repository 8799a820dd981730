"""Answers in words: one label, or several."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from framecast._common.errors import InputError, note
from framecast.codecs import glyphs, tesseract
from framecast.codecs.base import AnswerCodec, Array, Find, Floats, Frames, as_rgb
from framecast.codecs.templates import templates

_MOST_WORDS = 5000


def label_of(cell: Any) -> str:
    """1, 1.0 and " 1" are one label, however a program saved it."""
    if not isinstance(cell, str | int | float | np.generic | None):
        raise InputError(f"a label must be text or a number, not {cell!r:.40}.")
    text = "" if cell is None or cell != cell else str(cell)
    text = " ".join(re.sub("[\ufeff\u200b]", "", text).split())
    is_truth = isinstance(cell, bool | np.bool_)
    text = text.lower() if is_truth else re.sub(r"^(-?\d+)\.0+$", r"\1", text)
    if not text:
        raise InputError("the label is empty. Fill it in, or take the record out.")
    if len(glyphs.spelled(text)) > glyphs.LONGEST_WORD:
        raise InputError(
            f"the label {text[:60]!r} is too long to draw: {glyphs.LONGEST_WORD} characters fit, "
            "and one that the font lacks counts as four. Shorten it."
        )
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class Label(AnswerCodec):
    """One frame. With `is_open`, an answer outside the vocabulary is counted, not refused."""

    vocabulary: tuple[str, ...] = ()
    is_open: bool = False
    reader: Literal["templates", "tesseract"] = "templates"

    def parse(self, cells: Sequence[Any], find: Find) -> Any:
        return label_of(cells[0])

    def classes(self, value: Any) -> Iterable[str]:
        return () if self.is_open else (value,)

    def fitted(self, values: Sequence[Any]) -> Self:
        fitted = replace(self, vocabulary=tuple(sorted(set(values))))
        if len(fitted.vocabulary) > _MOST_WORDS:
            raise InputError(
                f"The {self.field} has {len(fitted.vocabulary):,} different values, and at most "
                f"{_MOST_WORDS:,} can be read. Check that it is the right column."
            )
        seen: dict[bytes, str] = {}
        for word in fitted._words:
            if not glyphs.drawn(word).any():
                raise InputError(f"The label {word!a} is invisible. Rename it.")
            if (twin := seen.get(picture := glyphs.drawn(word).tobytes())) is not None:
                raise InputError(f"The labels {twin!a} and {word!a} look the same. Rename one.")
            seen[picture] = word
        last = {word.casefold(): word for word in fitted.vocabulary}
        if others := [word for word in fitted.vocabulary if last[word.casefold()] != word]:
            pair = f"{others[0]!r} and {last[others[0].casefold()]!r}"
            note(f"Labels that differ only in case are different answers, such as {pair}.")
        return fitted

    def encode(self, value: Any) -> Frames:
        for label in self.classes(value):
            if self.vocabulary and label not in self.vocabulary:
                raise InputError(
                    f"the label {label!r} is unseen: no training example has it. "
                    "Correct it, or take the record out."
                )
        return as_rgb(np.array([glyphs.drawn(word) for word in self._written(value)]))

    def changes(self, value: Any) -> Iterator[str]:
        if self.is_open and value not in self.vocabulary:
            yield f"{self.field} outside the training vocabulary"
        if any(glyphs.spelled(word) != word for word in self._written(value)):
            yield f"{self.field} with a missing glyph, drawn as its code"

    def decode(self, frames: Floats) -> Any:
        return self.decode_all(frames[None])[0]

    def decode_all(self, clips: Floats) -> list[Any]:
        return self._read(clips[:, 0])

    @property
    def _words(self) -> tuple[str, ...]:
        return self.vocabulary

    def _written(self, value: Any) -> list[str]:
        return [value]

    def _read(self, frames: Floats) -> list[str | None]:
        if self.reader == "tesseract":
            return tesseract.read(frames, self.vocabulary, is_open=self.is_open)
        return templates(self._words).read(frames)


@dataclass(frozen=True)
class Labels(Label):
    """Sorted labels with comma frames between them, and then an end frame."""

    most_labels: int = 1

    @property
    def most_frames(self) -> int:
        return 2 * self.most_labels

    def parse(self, cells: Sequence[Any], find: Find) -> tuple[str, ...]:
        cell = cells[0]
        if isinstance(cell, str):
            cell = _listed(cell.strip())
        elif not isinstance(cell, list | tuple | set | np.ndarray):
            cell = [] if cell is None or cell != cell else [cell]  # pandas writes NaN for empty
        return tuple(sorted({label_of(part) for part in cell}))

    def classes(self, value: Any) -> Iterable[str]:
        return tuple(value)

    def fitted(self, values: Sequence[Any]) -> Self:
        fitted = super().fitted([label for labels in values for label in labels])
        return replace(fitted, most_labels=max(1, *map(len, values)))

    def changes(self, value: Any) -> Iterator[str]:
        yield from super().changes(value)
        if len(value) > self.most_labels:
            yield f"more {self.field} than any training example, which cannot all be answered"

    def decode_all(self, clips: Floats) -> list[Any]:
        matcher, answers = templates(self._words), []
        for frames in clips:
            # The two marks are not text, so they are matched whichever reader reads the labels.
            words = list(itertools.takewhile(lambda w: w != glyphs.END, matcher.read(frames)))
            places = [place for place, word in enumerate(words) if word != glyphs.COMMA]
            labels = self._read(frames[places]) if places else []
            answers.append(None if None in labels else tuple(sorted(set(map(str, labels)))))
        return answers

    def fed_back(self, frames: Floats) -> Floats:
        """The word that the model leans to, as a language model is fed its own token."""
        matcher = templates(self._words)
        pictures: Array = matcher.pictures[matcher.match(frames)[0]]
        return np.repeat(pictures[:, None], 3, axis=1)

    def describe(self, value: Any) -> str:
        return ", ".join(value) or "(no label)"

    @property
    def _words(self) -> tuple[str, ...]:
        return (*self.vocabulary, glyphs.COMMA, glyphs.END)

    def _written(self, value: Any) -> list[str]:
        words = [word for label in value[: self.most_labels] for word in (glyphs.COMMA, label)]
        return [*words[1:], glyphs.END]


def _listed(text: str) -> list[Any]:
    """A JSON or Python list, or labels between commas, semicolons or bars."""
    if text.startswith("[") and text.endswith("]"):
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):
            return [part.strip(" '\"") for part in text[1:-1].split(",") if part.strip()]
    return [part for part in re.split(r"[,;|]", text) if part.strip()]
