"""Answers in words, and reading them back by template matching or by OCR."""

import functools
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from framecast._common.errors import InputError, note
from framecast.codecs import SIDE, AnswerCodec, Array, Find, Floats, Frames, as_rgb
from framecast.codecs.text import LONGEST_LINE, LONGEST_WORD, draw_word, escape_missing

_COMMA, _END = ",", "\u25a0"
_MOST_WORDS = 5000
_CANDIDATES, _RIDGE = 16, 1e-4
# A frame is unreadable if its words weigh too little, tie, or leave too much of it unexplained.
_LEAST_INK, _LEAST_MARGIN, _MOST_UNEXPLAINED = 0.3, 0.005, 0.4
_OCR_ZOOM, _OCR_MARGIN, _OCR_LEAST_SIMILARITY = 3, 16, 0.5
_OCR_BLANK = 0.15  # Tesseract reads a blank frame as "7"


@dataclass(frozen=True)
class Label(AnswerCodec):
    """An answer of one label, drawn as a word on one frame.

    Attributes:
        vocabulary: The labels that can be read back. Training fills it in from the data.
        is_open: Whether a held-out label outside the vocabulary is counted instead of refused.
        reader: How a frame is read: by matching the vocabulary's pictures, or by OCR.
    """

    vocabulary: tuple[str, ...] = ()
    is_open: bool = False
    reader: Literal["templates", "tesseract"] = "templates"

    def parse(self, cells: Sequence[Any], find: Find) -> Any:
        return parse_label(cells[0])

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
            if not draw_word(word).any():
                raise InputError(f"The label {word!a} is invisible. Rename it.")
            if (twin := seen.get(picture := draw_word(word).tobytes())) is not None:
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
        return as_rgb(np.array([draw_word(word) for word in self._written(value)]))

    def changes(self, value: Any) -> Iterator[str]:
        if self.is_open and value not in self.vocabulary:
            yield f"{self.field} outside the training vocabulary"
        if any(escape_missing(word) != word for word in self._written(value)):
            yield f"{self.field} with a missing glyph, drawn as its code"

    def decode(self, frames: Floats) -> Any:
        return self.decode_all(frames[None])[0]

    def decode_all(self, clips: Floats) -> list[Any]:
        return self._read(clips[:, 0])

    def certainties(self, clips: Floats) -> list[float]:
        """The product of its words' shares in their frames, up to the end frame."""
        best, _, shares = _templates(self._words).match(np.concatenate(clips))
        ends = (best == len(self.vocabulary) + 1).reshape(len(clips), -1)
        found = shares.reshape(ends.shape).prod(axis=1, where=ends.cumsum(axis=1) == ends)
        if self.reader == "tesseract":  # the shares are of the words that templates read
            read = self.decode_all(clips), replace(self, reader="templates").decode_all(clips)
            found *= [ours == theirs for ours, theirs in zip(*read, strict=True)]
        return found.tolist()  # type: ignore[no-any-return]

    @property
    def _words(self) -> tuple[str, ...]:
        return self.vocabulary

    def _written(self, value: Any) -> list[str]:
        return [value]

    def _read(self, frames: Floats) -> list[str | None]:
        if self.reader == "tesseract":
            return _read_by_ocr(frames, self.vocabulary, is_open=self.is_open)
        return _templates(self._words).read(frames)


@dataclass(frozen=True)
class Labels(Label):
    """An answer of any number of labels: sorted, with comma frames between and an end frame.

    Attributes:
        most_labels: The most labels in one answer. Training fills it in from the data.
    """

    most_labels: int = 1

    @property
    def most_frames(self) -> int:
        return 2 * self.most_labels

    def parse(self, cells: Sequence[Any], find: Find) -> tuple[str, ...]:
        cell = cells[0]
        if isinstance(cell, str):
            cell = _split_labels(cell.strip())
        elif not isinstance(cell, list | tuple | set | np.ndarray):
            cell = [] if cell is None or cell != cell else [cell]  # pandas writes NaN for empty
        return tuple(sorted({parse_label(part) for part in cell}))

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
        matcher, answers = _templates(self._words), []
        for frames in clips:
            # The two marks are not text, so they are matched whichever reader reads the labels.
            words = list(itertools.takewhile(lambda w: w != _END, matcher.read(frames)))
            places = [place for place, word in enumerate(words) if word != _COMMA]
            labels = self._read(frames[places]) if places else []
            answers.append(None if None in labels else tuple(sorted(set(map(str, labels)))))
        return answers

    def fed_back(self, frames: Floats) -> Floats:
        # The likeliest word, drawn cleanly, as a language model is fed its own token.
        matcher = _templates(self._words)
        pictures: Array = matcher.pictures[matcher.match(frames)[0]]
        return np.repeat(pictures[:, None], 3, axis=1)

    def describe(self, value: Any) -> str:
        return ", ".join(value) or "(no label)"

    @property
    def _words(self) -> tuple[str, ...]:
        return (*self.vocabulary, _COMMA, _END)

    def _written(self, value: Any) -> list[str]:
        words = [word for label in value[: self.most_labels] for word in (_COMMA, label)]
        return [*words[1:], _END]


def parse_label(cell: Any) -> str:
    """1, 1.0 and " 1" are one label, however a program saved it."""
    if not isinstance(cell, str | int | float | np.generic | None):
        raise InputError(f"a label must be text or a number, not {cell!r:.40}.")
    text = "" if cell is None or cell != cell else str(cell)
    text = " ".join(re.sub("[\ufeff\u200b]", "", text).split())
    is_bool = isinstance(cell, bool | np.bool_)
    text = text.lower() if is_bool else re.sub(r"^(-?\d+)\.0+$", r"\1", text)
    if not text:
        raise InputError("the label is empty. Fill it in, or take the record out.")
    if len(escape_missing(text)) > LONGEST_WORD:
        raise InputError(
            f"the label {text[:60]!r} is too long to draw: {LONGEST_WORD} characters fit, "
            "and one that the font lacks counts as four. Shorten it."
        )
    return unicodedata.normalize("NFC", text)


def _split_labels(text: str) -> list[Any]:
    """A JSON or Python list, or labels between commas, semicolons or bars."""
    if text.startswith("[") and text.endswith("]"):
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):
            return [part.strip(" '\"") for part in text[1:-1].split(",") if part.strip()]
    return [part for part in re.split(r"[,;|]", text) if part.strip()]


class _Templates:
    """Reads a frame by matching it to the pictures of the vocabulary's words.

    An unsure model draws a blend of words, and the word nearest to a blend is the most average one,
    not the likeliest. So the nearest few are unmixed by least squares, and the heaviest wins.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self.words = words
        self.pictures = np.array([draw_word(word) for word in words], np.float32) / 255
        self._flat = self.pictures.reshape(len(words), -1)
        self._gram = self._flat @ self._flat.T

    def read(self, frames: Floats) -> list[str | None]:
        best, is_clear, _ = self.match(frames)
        return [self.words[i] if clear else None for i, clear in zip(best, is_clear, strict=True)]

    def match(self, frames: Floats) -> tuple[Array, Array, Array]:
        """For (N, 3, H, W): each frame's heaviest word, whether it is readable, and its share."""
        grey = np.full(3, 1 / 3, np.float32) @ frames.reshape(len(frames), 3, -1)
        overlaps, power = grey @ self._flat.T, np.einsum("np,np->n", grey, grey)
        near = np.argsort(self._gram.diagonal() - 2 * overlaps, axis=1)[:, :_CANDIDATES]
        overlaps = np.take_along_axis(overlaps, near, 1)
        gram = self._gram[near[:, :, None], near[:, None]] * (1 + _RIDGE * np.eye(near.shape[1]))
        weights = np.linalg.solve(gram, overlaps[..., None])[..., 0]
        ranked = np.sort(np.pad(weights, ((0, 0), (1, 0))), axis=1)
        is_clear = (
            (weights.sum(axis=1) > _LEAST_INK)
            & (ranked[:, -1] - ranked[:, -2] > _LEAST_MARGIN)
            & ((weights * overlaps).sum(axis=1) > (1 - _MOST_UNEXPLAINED) * power)
        )
        shares = ranked[:, -1] / weights.clip(0).sum(axis=1).clip(1e-6)
        return near[np.arange(len(near)), weights.argmax(axis=1)], is_clear, shares


_templates = functools.lru_cache(maxsize=8)(_Templates)


def find_tesseract() -> str:
    if (path := shutil.which("tesseract")) is None:
        raise InputError("Install Tesseract (tesseract-ocr on Debian), or use --reader templates.")
    return path


def _read_by_ocr(frames: Floats, words: Sequence[str], *, is_open: bool) -> list[str | None]:
    """The word nearest to what Tesseract reads. With `is_open`, a text like none stands as read."""
    greys, answers = frames.mean(axis=1), list[str | None]([None] * len(frames))
    inked = [index for index, grey in enumerate(greys) if grey.max() > _OCR_BLANK]
    wraps = any(len(word) > LONGEST_LINE for word in words)
    for index, text in zip(inked, _run_tesseract(greys[inked], wraps), strict=True):
        nearest = process.extractOne(
            text,
            words,
            scorer=Levenshtein.normalized_similarity,
            processor=None if text in words else str.lower,
            score_cutoff=_OCR_LEAST_SIMILARITY,
        )
        answers[index] = nearest[0] if nearest else text if is_open and text else None
    return answers


def _run_tesseract(greys: Array, wraps: bool) -> list[str]:
    """One process reads them all, as the pages of a TIFF."""
    if not len(greys):
        return []
    first, *rest = map(_ocr_page, greys)
    file = io.BytesIO()
    first.save(file, "TIFF", save_all=True, append_images=rest)
    layout = "6" if wraps else "7"  # a block of text, or one line
    done = subprocess.run(
        [find_tesseract(), "stdin", "stdout", "--psm", layout],
        input=file.getvalue(),
        capture_output=True,
        env=os.environ | {"OMP_THREAD_LIMIT": "1"},
    )
    pages = done.stdout.decode(errors="replace").split("\f")
    if done.returncode or len(pages) < len(greys):
        raise InputError(f"Tesseract failed: {done.stderr.decode(errors='replace')[-300:].strip()}")
    return ["".join(page.strip().splitlines()) for page in pages[: len(greys)]]


def _ocr_page(grey: Array) -> Image.Image:
    """Large, black on white and with a margin, as it was trained."""
    ink = np.pad(255 - 255 * grey / grey.max(), _OCR_MARGIN, constant_values=255).astype(np.uint8)
    side = _OCR_ZOOM * (SIDE + 2 * _OCR_MARGIN)
    return Image.fromarray(ink).resize((side, side), Image.Resampling.BICUBIC)
