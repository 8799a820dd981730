"""The file beside scrubbed data by which an audit knows its surrogates.

It holds places in that data and one hash of all of it, and so no text. A surrogate is never known
by its range: a real secret may well end in example.com.
"""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from memguard._common.files import write_text
from memguard._common.stored import FORMAT_VERSION, read_stored
from memguard._common.text import suffix_of
from memguard.data.accounting import TextIndex
from memguard.data.corpus import Corpus, file_hash
from memguard.data.layouts import Record, texts_in
from memguard.data.options import DataOptions, TextUnit
from memguard.data.public import covered
from memguard.data.sources import RecordSource
from memguard.data.tokens import (
    WHOLE_WORD,
    Example,
    Mask,
    PieceDecoder,
    Source,
    Span,
    mask_of,
    runs,
)
from memguard.pii.detectors import stands_alone
from memguard.pii.spellings import Known, Spellings

DATA, MANIFEST = "data", "memguard_surrogates.json"

# Which of a record's texts, and where in it.
_Place = tuple[int, int, int]


class _Manifest(BaseModel, extra="forbid"):
    format_version: int = FORMAT_VERSION
    # None for a single record, whose hash would let a reader confirm a guess at it.
    sha256: str | None
    text_unit: TextUnit
    # By file, and by the record's position there: one place of each of its surrogates.
    files: dict[str, dict[int, list[_Place]]]


def save_manifest(
    folder: Path, made: Mapping[str, Sequence[Sequence[str]]], options: DataOptions
) -> None:
    """`made` has the surrogates of each record in each file of `folder`/data.

    They are looked up in the files, so that the places are those which an audit will read.
    """
    options, files = replace(options, ignore=(), max_records=None), {}
    for name, records in made.items():
        written = RecordSource(folder / DATA / name, options) if any(records) else ()
        files[name] = {
            place.position: _places(Record(raw, place), surrogates)
            for (place, raw), surrogates in zip(written, records, strict=False)
            if surrogates
        }
    is_lone = sum(map(len, made.values())) < 2
    sha256 = None if is_lone else _hash(folder / DATA, files)
    manifest = _Manifest(sha256=sha256, text_unit=options.text_unit, files=files)
    write_text(folder / MANIFEST, manifest.model_dump_json(), private=True)


def _places(record: Record, surrogates: Sequence[str]) -> list[_Place]:
    texts = texts_in(record.values)
    joined, places = TextIndex("\0".join(texts)), []
    offsets = [0, *itertools.accumulate(len(text) + 1 for text in texts)]
    for surrogate in surrogates:
        # A table's cell may hold it as JSON, or as pandas writes it.
        quoted = (json.dumps(surrogate), json.dumps(surrogate, ensure_ascii=False), repr(surrogate))
        for spelling in (surrogate, *(text[1:-1] for text in quoted)):
            spans = [(at, at + len(spelling)) for at in joined.places(spelling)]
            if spans:
                start, stop = next((s for s in spans if stands_alone(joined.text, *s)), spans[0])
                number = bisect.bisect_right(offsets, start) - 1
                places.append((number, start - offsets[number], stop - offsets[number]))
                break
    return places


def _hash(data: Path, names: Iterable[str]) -> str:
    hashes = [(name, (data / name).is_file() and file_hash(data / name)) for name in sorted(names)]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


class KnownSurrogates:
    """The tokens of a corpus that `memguard scrub` made up. Each record is added once."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._places = dict(self._listed()) if corpus.tokenizer is not None else {}
        self._decoder = PieceDecoder(corpus.tokenizer) if self._places else None
        self._spans: dict[tuple[Source, bytes], list[Span]] = {}
        self._counts: dict[tuple[str | None, int], int] = {}
        self._last: tuple[Any, list[Spellings]] = None, []

    def _listed(self) -> Iterator[tuple[str, dict[int, list[_Place]]]]:
        """For the files that lie, unchanged, where `scrub` wrote them."""
        source, read = self._corpus.source, dict[Path, _Manifest | None]()
        unit = self._corpus.options.text_unit
        for name, path in source.files.items():
            path = path.resolve()
            for data in (p for p in path.parents if p.name == DATA):
                if data not in read:
                    read[data] = self._checked(data) if data.with_name(MANIFEST).is_file() else None
                if (manifest := read[data]) is None:
                    continue
                if suffix_of(path) == ".txt" and manifest.text_unit != unit:
                    source.note(
                        f"Surrogates count as secrets, since {MANIFEST} lists them for "
                        f"--text-unit {manifest.text_unit}."
                    )
                elif places := manifest.files.get(path.relative_to(data).as_posix()):
                    yield name, places

    def _checked(self, data: Path) -> _Manifest | None:
        with read_stored(data.parent, MANIFEST, "a manifest from `memguard scrub`") as stored:
            manifest = _Manifest.model_validate(stored)
        if manifest.sha256 == _hash(data, manifest.files):
            return manifest
        self._corpus.source.note(
            f"Surrogates count as secrets, since {MANIFEST} does not fit the data beside it, "
            "which has changed or is a single record. Make any change before `memguard scrub`."
        )
        return None

    def add(self, record: Record, example: Example) -> None:
        file, position = example.source.file, example.source.position
        places = self._places.get(str(file), {}).get(position)
        if not places or self._decoder is None:
            return
        if self._last[0] is not record:  # it may have several branches
            self._last = record, _spellings(texts_in(record.values), places)
        text, starts, stops = self._decoder.decode(example.ids)
        found = [Span(*match[1:]) for spellings in self._last[1] for match in spellings.find(text)]
        tokens = covered(text, list(WHOLE_WORD.finditer(text)), starts, stops, found)
        self._spans[example.source, example.identity()] = runs(tokens)
        self._counts[file, position] = len(places)

    def mask(self, example: Example) -> Mask:
        """True for the tokens of surrogates. A held-out record has none."""
        spans = self._spans.get((example.source, example.identity())) if self._spans else None
        return mask_of(spans or (), len(example))

    @property
    def digest(self) -> bytes:
        spans = itertools.chain.from_iterable(self._spans.values())
        return np.array(list(spans), np.int64).tobytes()

    @property
    def set_aside(self) -> list[str]:
        count = sum(self._counts.values())
        sentence = f"Set aside by {MANIFEST}: surrogates from `memguard scrub` ({count:,})."
        return [sentence] * bool(count)


def _spellings(texts: list[str], places: list[_Place]) -> list[Spellings]:
    known: dict[bool, list[Known]] = {}
    for number, start, stop in places:
        text = texts[number] if number < len(texts) else ""
        is_inside = not stands_alone(text, start, stop)
        known.setdefault(is_inside, []).append(Known(text[start:stop], "surrogate"))
    return [Spellings(some, inside_words=is_inside) for is_inside, some in known.items()]
