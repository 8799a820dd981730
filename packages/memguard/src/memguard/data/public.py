"""Which tokens of a record the model is meant to learn."""

import bisect
import contextlib
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from memguard._common.errors import InputError
from memguard._common.text import read_text, suffix_of
from memguard.data.accounting import TextIndex
from memguard.data.contents import Chat, Content
from memguard.data.corpus import Corpus
from memguard.data.layouts import Record, strings_in, texts_in
from memguard.data.options import DataOptions, Entries, public_entries, split_entry
from memguard.data.sources import SUFFIXES, RecordSource
from memguard.data.tokens import (
    WHOLE_WORD,
    Example,
    Ids,
    Mask,
    PieceDecoder,
    Span,
    TokenRow,
    mask_of,
)
from memguard.pii.detectors import Match, find_pii

# Fewer would let a heading such as "Type 2 diabetes" excuse a patient's diagnosis.
_PASSAGE_WORDS = 8
_PROSE = (".txt", ".md", ".markdown", ".rst")
_CLOSING = re.compile(r"[.!?)\"'\u2019\u201d\u3002]*")


class Public:
    """Whatever an entry does not cover stays private, even in the middle of public text."""

    def __init__(
        self, entries: Entries, tokenizer: Any, options: DataOptions | None = None
    ) -> None:
        self.entries = public_entries(entries)
        self._decoder = None if tokenizer is None else PieceDecoder(tokenizer)
        self._by_turn: dict[tuple[str, str], str] = {}
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._files: dict[str, _PublicFile] = {}
        for entry in self.entries:
            kind, value = split_entry(entry)
            if kind == "pattern":
                self._patterns[entry] = re.compile(value)
            elif kind == "file":
                self._files[entry] = _PublicFile(Path(value).expanduser(), options or DataOptions())
            else:
                self._by_turn[kind, value.strip().lower()] = entry
        self._matched: set[str] = set()
        self._saw_bare_ids = False
        # The ids of records whose turns are known, sorted, and the public turns of each.
        self._located: list[bytes] = []
        self._turns: dict[bytes, list[Span]] = {}

    @classmethod
    def of(cls, public: "Entries | Public", tokenizer: Any, *datasets: Any) -> "Public":
        """For a trainer's token ids. Its `datasets` may still hold the text that they came from."""
        if isinstance(public, Public):
            return public
        made = cls(public, tokenizer)
        if made.names_turns and tokenizer is not None:
            from memguard.data.loaders import TextRows, isolated_rng  # these need torch

            for rows in map(TextRows, datasets):
                # Rows that are not text leave a note. Reading one may draw random numbers.
                with contextlib.suppress(InputError), isolated_rng(0):
                    made.locate(Corpus(rows, tokenizer, DataOptions()).read())
        return made

    def __bool__(self) -> bool:
        return bool(self.entries)

    @property
    def names_turns(self) -> bool:
        """Whether an entry is a role or a field."""
        return bool(self._by_turn)

    @property
    def digest(self) -> bytes:
        """Changes with the entries and with the text of their files."""
        texts = (texts.digest.digest() for texts in self._files.values())
        return b"".join([*map(os.fsencode, sorted(self.entries)), *texts])

    @property
    def notes(self) -> list[str]:
        """What had no effect on the examples masked so far."""
        notes = [note for texts in self._files.values() for note in texts.notes]
        for entry in (entry for entry in self.entries if entry not in self._matched):
            needs_turns, cause = entry in self._by_turn.values(), "matches nothing in the data"
            if needs_turns and self._saw_bare_ids:
                cause = (
                    "was not applied to records that are token ids, which have no roles or fields. "
                    "Name that text by a file or a pattern"
                )
            elif not needs_turns and self._decoder is None:
                cause = "was not applied, since that needs the tokenizer. Pass it"
            notes.append(f"--public {entry} {cause}.")
        return notes

    def locate(self, examples: Iterable[Example]) -> None:
        """Remember these records' turns, so that roles and fields are known in their bare ids."""
        for example in examples if self._by_turn else ():
            if example.turns:
                self._turns[_sortable(example.ids)] = self._public_turns(example)
        self._located = sorted(self._turns)

    def survey(self, examples: Iterable[Example]) -> list[str]:
        """The notes on these examples, of which no more are read than it takes."""
        for example in examples if self else ():
            self.mask(example)
            if len(self._matched) == len(self.entries):
                break
        return self.notes

    def private(self, example: Example) -> Example:
        """The example with no public token as a target."""
        if not self:
            return example
        return replace(example, loss_mask=example.loss_mask & ~self.mask(example))

    def mask(self, example: Example) -> Mask:
        """True for public tokens."""
        public = mask_of(self._public_turns(example) if self._by_turn else (), len(example))
        if self._decoder is None or not (self._patterns or self._files):
            return public
        text, starts, stops = self._decoder.decode(example.ids)
        words = list(WHOLE_WORD.finditer(text))
        public |= covered(text, words, starts, stops, list(self._spans(text, words)))
        private = [
            hash(tuple(_words(text[starts[start] : stops[stop - 1]])))
            for (start, stop), *_ in example.turns
            if self._files and not public[start:stop].all()
        ]
        for entry, texts in self._files.items():
            # A record of the file itself, whose short answers are too short to be passages.
            if private and texts.whole.issuperset(private):
                self._matched.add(entry)
                public |= mask_of((turn.span for turn in example.turns), len(example))
        return public

    def private_matches(
        self, text: str, found: list[Match], public: Iterable[Span] = ()
    ) -> list[Match]:
        """Of the secrets found in a record's raw text, those with a letter that is not public."""
        shown = list(text)
        for start, stop in (*public, *self.spans_in(text)):
            shown[start:stop] = " " * (stop - start)
        return [
            match for match in found if WHOLE_WORD.search("".join(shown[match.start : match.stop]))
        ]

    def spans_in(self, text: str) -> list[Span]:
        """What patterns and files make public in a record's raw text."""
        return list(self._spans(text, list(WHOLE_WORD.finditer(text)) if self._files else []))

    def names_field(self, field: str) -> bool:
        entries = self._entries_for("", field)
        self._matched.update(entries)
        return bool(entries)

    def turn_texts(self, contents: list[Content]) -> set[str]:
        """The raw texts of the turns that roles and fields make public."""
        public, private = set[str](), set[str]()
        for role, field, value in (turn for content in contents for turn in turns_of(content)):
            self._matched.update(entries := self._entries_for(role, field))
            (public if entries else private).update(texts_in(value))
        return public - private

    def private_in(
        self, record: Record, contents: list[Content]
    ) -> Callable[[str, list[Match]], list[Match]]:
        """The same, for a record whose turns are known."""
        public = self.turn_texts(contents)

        def private_matches(text: str, found: list[Match]) -> list[Match]:
            if text in public:
                return []
            # A table's cell may hold the turns as JSON, or as pandas writes them.
            forms = (json.dumps, partial(json.dumps, ensure_ascii=False), repr)
            turns, index = public if text in record.decoded else (), TextIndex(text)
            quoted = {form(turn) for turn in turns for form in forms}
            spans = [Span(at, at + len(turn)) for turn in quoted for at in index.places(turn)]
            return self.private_matches(text, found, spans)

        return private_matches

    def _entries_for(self, role: str, field: str) -> list[str]:
        keys = (("role", role), ("field", field.lower()))
        return [self._by_turn[key] for key in keys if key in self._by_turn]

    def _public_turns(self, example: Example) -> list[Span]:
        if not example.turns:
            return self._located_turns(example.ids)
        entries = {turn: self._entries_for(turn.role, turn.field) for turn in example.turns}
        self._matched.update(*entries.values())
        return [turn.span for turn in entries if entries[turn]]

    def _located_turns(self, ids: Ids) -> list[Span]:
        """As far as the ids agree with a known record's: a trainer cuts rows, and adds to them."""
        if not self._located:
            self._saw_bare_ids |= len(ids) > 0
            return []
        at = bisect.bisect(self._located, _sortable(ids))
        agreed, nearest = max(
            (_agreement(ids, np.frombuffer(known, ">u4")), known)
            for known in self._located[max(at - 1, 0) : at + 1]
        )
        return [Span(start, min(stop, agreed)) for start, stop in self._turns[nearest]]

    def _spans(self, text: str, words: list[re.Match[str]]) -> Iterator[Span]:
        for entry, pattern in self._patterns.items():
            for found in pattern.finditer(text):
                if found[0]:
                    self._matched.add(entry)
                    yield Span(*found.span())
        folded = [_folded(word[0]) for word in words] if self._files else []
        for entry, texts in self._files.items():
            for first, stop in texts.quoted_in(folded):
                self._matched.add(entry)
                closing = _CLOSING.match(text, words[stop - 1].end())
                yield Span(words[first].start(), (closing or words[stop - 1]).end())


class _PublicFile:
    """The text of a public file or folder, as hashes of its words."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        self.notes: list[str] = []
        self.digest = hashlib.sha256()
        # Of each string and line as a whole.
        self.whole: set[int] = set()
        # By their number of words: every passage, and the secrets, such as a help desk's number.
        self._runs: dict[int, set[int]] = {_PASSAGE_WORDS: set()}
        for text in self._read(path, options):
            self.digest.update(ascii(text).encode())
            lines = list(map(_words, text.splitlines()))
            words = [word for line in lines for word in line]
            self.whole.update(hash(tuple(some)) for some in (words, *lines))
            self._runs[_PASSAGE_WORDS].update(_windows(words, _PASSAGE_WORDS))
            for found in find_pii(text):
                if words := _words(text[found.start : found.stop]):
                    self._runs.setdefault(len(words), set()).add(hash(tuple(words)))

    def quoted_in(self, words: list[str]) -> Iterator[Span]:
        for size, known in self._runs.items():
            for first, key in enumerate(_windows(words, size)):
                if key in known:
                    yield Span(first, first + size)

    def _read(self, path: Path, options: DataOptions) -> Iterator[str]:
        found = [path] if path.is_file() else list(_visible_files(path))
        files = [file for file in found if suffix_of(file) in (*SUFFIXES, *_PROSE)]
        if not files:
            kinds = ", ".join(dict.fromkeys((*SUFFIXES, *_PROSE)))
            raise InputError(f"--public {path}: no text to read. Save it as one of {kinds}.")
        if others := len(found) - len(files):
            self.notes.append(f"Files of other kinds in {path}, which are not public: {others:,}.")
        for file in files:
            if file.suffix.lower() in _PROSE:
                yield read_text(file)
            else:
                for _, record in RecordSource(file, DataOptions(text_unit=options.text_unit)):
                    yield from strings_in(record)


def turns_of(content: Content) -> Iterator[tuple[str, str, Any]]:
    """The role, the field and the values of each."""
    for turn in () if isinstance(content, TokenRow) else content.messages:
        yield turn.standard_role, turn.source, (turn.parts, turn.calls, turn.other)
        yield "reasoning", turn.source, turn.reasoning
    if isinstance(content, Chat):
        yield "tools", "tools", content.tools


def covered(
    text: str, words: list[re.Match[str]], starts: Ids, stops: Ids, spans: list[Span]
) -> Mask:
    """The tokens that reach into a span, and have no letter or digit outside one."""
    inside, outside = np.zeros((2, len(text) + 1), bool)
    for word in words if spans else ():
        outside[word.start() + 1 : word.end() + 1] = True
    for start, stop in spans:
        inside[start + 1 : stop + 1] = True
    public, private = inside.cumsum(), (outside & ~inside).cumsum()
    covered: Mask = (public[stops] > public[starts]) & (private[stops] == private[starts])
    return covered


def _sortable(ids: Ids) -> bytes:
    return ids.astype(">u4").tobytes()


def _agreement(first: Ids, second: Ids) -> int:
    return int(np.append(first[: len(second)] != second[: len(first)], True).argmax())


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, children, names in os.walk(folder):
        children[:] = sorted(name for name in children if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _folded(word: str) -> str:
    return word.lower() if word.isascii() else unicodedata.normalize("NFKC", word).casefold()


def _words(text: str) -> list[str]:
    return list(map(_folded, WHOLE_WORD.findall(text)))


def _windows(words: list[str], size: int) -> Iterator[int]:
    return map(hash, zip(*(words[start:] for start in range(size)), strict=False))
