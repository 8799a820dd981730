"""One record as the texts that `Replacer` takes, and the record again with their edits made."""

import bisect
import datetime
import itertools
import json
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard._common.chats import to_python
from memguard.data.contents import Content
from memguard.data.layouts import TRAINED_FIELDS, Layout, Record, map_strings, texts_in
from memguard.data.marks import marked_texts, missing_mark, span_of, with_span
from memguard.data.public import Public, turns_of
from memguard.data.rewriting import Keys, Rewriter
from memguard.data.tokens import Span
from memguard.pii.detectors import UNCERTAIN, Match, find_pii
from memguard.pii.lookalikes import Edit, edited
from memguard.pii.spellings import Known, Spellings
from memguard.surrogates import Text

# A column's name says what a value is, as a label does in text: `mrn`, `Date of birth`.
_HEADING = re.compile(r"[^\W\d_][\w .#/()-]{0,39}")
_LONGEST_CELL = 200
_WHOLE_NUMBER = re.compile(r"(\d+|\d{1,3}(?:,\d{3})+)(?:\.0+)?")
_POSITIONS = re.compile(r"(?i)start|offset|span")


@dataclass(frozen=True)
class Reading:
    """What is the same for every record."""

    public: Public
    marks: str | None
    group_by: str | None


@dataclass(frozen=True)
class Parsed:
    raw: Any
    record: Record
    layout: Layout
    contents: list[Content]
    # Down to this depth, the record's keys are columns that its whole file shares.
    columns: float


class RecordTexts(Rewriter):
    """Walks the record twice: once to list its `texts`, and once to copy it with their edits."""

    def __init__(self, parsed: Parsed, reading: Reading) -> None:
        super().__init__(reading.marks and reading.marks.rpartition(".")[2])
        self._parsed, self._reading = parsed, reading
        record, field = parsed.record, reading.marks
        self.marked = marked_texts(record, parsed.layout, field) if field else []
        turns = [turn for content in parsed.contents for turn in turns_of(content)]
        self._answers = {
            text
            for role, _, values in turns
            if role in ("assistant", "reasoning", "text")
            for text in texts_in(values)
        }
        self._public = reading.public.turn_texts(parsed.contents)
        self._in_turns = {field.lower() for _, field, _ in turns}
        self.texts: list[Text] = []
        self.columns: list[str] = []
        # Numbers of texts: the person's id, the text that spans refer to, and the marks' own.
        self.person_at: int | None = None
        self._spanned_at: int | None = None
        self._listing: set[int] = set()
        self._spans: list[Span] = []
        self.has_bytes = self.has_positions = self.has_serial_date = False
        self._edits: Sequence[Sequence[Edit]] | None = None
        self._next = itertools.count()
        self._moves: dict[int, _Moves] = {}
        self.value(parsed.raw)
        if self.marked:
            self._add_marks()

    @property
    def person(self) -> str:
        return "" if self.person_at is None else self.texts[self.person_at].text.strip()

    def counted(self, edits: Sequence[Sequence[Edit]]) -> Iterator[Edit]:
        """The list of a record's secrets only repeats them."""
        return (edit for at, own in enumerate(edits) if at not in self._listing for edit in own)

    def rewritten(self, edits: Sequence[Sequence[Edit]]) -> Any:
        if not any(edits):
            return self._parsed.raw
        self._edits, self._next = edits, itertools.count()
        return self.value(self._parsed.raw)

    def text(self, text: str, keys: Keys) -> str:
        if text in self._parsed.record.decoded:
            return self._cell(text, lambda inner: self.value(inner, keys))
        return self._visit(text, keys)

    def key(self, key: Any, keys: Keys) -> Any:
        if len(keys) < self._parsed.columns:
            self.columns.append(str(key))
            return key
        return self._visit(key, keys, is_key=True) if isinstance(key, str) else self.scalar(key, ())

    def scalar(self, value: Any, keys: Keys) -> Any:
        """A number stays a number and a date a date, so that a typed column can hold them."""
        self.has_bytes |= isinstance(value, bytes) and bool(value)
        if isinstance(value, datetime.date):
            if (new := self._visit(old := str(value)[:10], keys)) == old:
                return value
            with suppress(ValueError):
                day = datetime.date.fromisoformat(new)
                return value.replace(day.year, day.month, day.day)
            return None
        # A measurement's decimals spell a secret only by chance.
        is_number = isinstance(value, numbers.Number) and not isinstance(value, bool)
        if not is_number or not (whole := re.fullmatch(r"(-?\d+)(?:\.0*)?", str(value))):
            return value
        self.has_positions |= any(map(_POSITIONS.search, keys[-1:]))
        new = self._visit(whole[1], keys)
        return value if new == whole[1] else type(value)(re.sub(r"(?!\A-)\D", "", new) or 0)

    def listed(self, marks: Any, keys: Keys) -> Any:
        if not _is_field(keys, self._reading.marks):
            return self.value(marks, keys)
        marks = to_python(marks)
        if isinstance(marks, str) and marks in self._parsed.record.decoded:
            return self._cell(marks, lambda inner: self.listed(inner, keys))
        if isinstance(marks, list):
            return [self._mark(to_python(mark), keys) for mark in marks]
        return self._mark(marks, keys)

    def _cell(self, text: str, rewrite: Callable[[Any], Any]) -> str:
        """A table's cell that holds turns or marks, as JSON or as pandas writes them."""
        inner = self._parsed.record.decoded[text]
        if isinstance(inner, str) or (new := rewrite(inner)) == inner:
            return text
        try:
            json.loads(text)
        except ValueError:
            return repr(new)
        return json.dumps(new, ensure_ascii=text.isascii())

    def _visit(self, text: str, keys: Keys, *, is_key: bool = False) -> str:
        at = next(self._next)
        if self._edits is not None:
            return edited(text, self._edits[at])
        reading, whole = self._reading, [Span(0, len(text))]
        if _is_field(keys, reading.marks):
            self._listing.add(at)
        elif _is_field(keys, reading.group_by) and not is_key:
            self.person_at = at
        if not is_key and (not keys or _is_field(keys, self._parsed.layout.fields[-1])):
            self._spanned_at = at
        # A field that holds turns is public by its turns, which other turns may repeat.
        in_field = keys and keys[0].lower() not in self._in_turns
        is_public = text in self._public or (in_field and reading.public.names_field(keys[0]))
        public = whole if is_public else reading.public.spans_in(text)
        found = [*_by_heading(keys[-1], text)] if keys and not is_key else []
        self.has_serial_date |= bool(keys) and not found and _is_serial_birthdate(keys[-1], text)
        self.texts.append(Text(text, whole * (text in self._answers), public, found))
        return text

    def _mark(self, mark: Any, keys: Keys) -> Any:
        """The numbers of a span are positions, which follow the text."""
        if not isinstance(mark, Mapping | list):
            return self.value(mark, keys)
        new = map_strings(mark, lambda text: self._visit(text, keys))
        if (span := span_of(mark)) is None:
            return new
        old_text, new_text = _own_text(mark), _own_text(new)
        if self._edits is None:
            self._spans += [Span(*span)] * (old_text is None)
            return new
        # One that has its text too may point into any field.
        holders = (at for at, one in enumerate(self.texts) if one.text[slice(*span)] == old_text)
        at = next((at for at in holders if at not in self._listing), self._spanned_at)
        if at is None:
            return new
        if at not in self._moves:
            self._moves[at] = _Moves(self.texts[at].text, self._edits[at])
        return with_span(new, *self._moves[at].span(*span, new_text))

    def _add_marks(self) -> None:
        """As an audit finds them: wherever one stands alone, or else inside a word."""
        spanned = self._spanned_at
        found = {} if spanned is None else {spanned: [Match("marked", *s) for s in self._spans]}
        unseen = set(self.marked)
        for inside_words in (False, True):
            spellings = Spellings((Known(m, "marked") for m in unseen), inside_words=inside_words)
            for at, one in enumerate(self.texts):
                for secret, start, stop in spellings.sightings(one.text):
                    found.setdefault(at, []).append(Match("marked", start, stop))
                    unseen -= {secret.text} if at not in self._listing else set()
        if unseen:
            raise missing_mark(self._parsed.record, str(self._reading.marks))
        for at, matches in found.items():
            self.texts[at] = self.texts[at]._replace(found=[*self.texts[at].found, *matches])


class _Moves:
    """Where the characters of a text stand after its edits."""

    def __init__(self, text: str, edits: Sequence[Edit]) -> None:
        self._text, self._edits = edited(text, edits), edits
        growth = (len(edit.text) - (edit.stop - edit.start) for edit in edits)
        self._shifts = [0, *itertools.accumulate(growth)]

    def span(self, start: int, stop: int, holding: str | None) -> tuple[int, int]:
        """It takes in the whole of an edit that it cuts, unless its own text shows which part."""
        first = bisect.bisect_right(self._edits, start, key=lambda edit: edit.stop)
        last = bisect.bisect_left(self._edits, stop, key=lambda edit: edit.start)
        if first < last:
            start, stop = (
                min(start, self._edits[first].start),
                max(stop, self._edits[last - 1].stop),
            )
        start, stop = start + self._shifts[first], stop + self._shifts[last]
        at = self._text.find(holding, start, stop) if holding else -1
        return (at, at + len(holding)) if holding and at >= 0 else (start, stop)


def _own_text(mark: Any) -> str | None:
    texts = map(mark.get, ("text", "value")) if isinstance(mark, Mapping) else ()
    return next((text for text in texts if isinstance(text, str)), None)


def _is_field(keys: Keys, field: str | None) -> bool:
    return field is not None and ".".join(keys).strip().lower() == field.lower()


def _by_heading(key: str, text: str) -> Iterator[Match]:
    """The secrets in a short value that are known as such by its key."""
    is_prose = key.lower() in TRAINED_FIELDS or key in ("value", "parts")
    if is_prose or not 2 < len(text) <= _LONGEST_CELL or not _HEADING.fullmatch(key):
        return
    # A spreadsheet writes 4471902 as 4471902.0 or 4,471,902.
    number = _WHOLE_NUMBER.fullmatch(text)
    value = number[1].replace(",", "") if number else text
    lead = len(label := f'"{key}": "')
    for kind, start, stop in find_pii(f'{label}{value}"'):
        # A message_id is no number that takes messages.
        is_misread = kind == "phone" and key.lower().endswith("id")
        if stop > lead and kind not in UNCERTAIN and not is_misread:
            span = number.span(1) if number else (max(start - lead, 0), min(stop - lead, len(text)))
            yield Match(kind, *span)


def _is_serial_birthdate(key: str, text: str) -> bool:
    """A count of days or seconds, whose start cannot be known."""
    is_count = re.fullmatch(r"-?\d{5,}(?:\.\d+)?", text)
    return bool(is_count) and any(m.kind == "birthdate" for m in _by_heading(key, "1990-01-31"))
