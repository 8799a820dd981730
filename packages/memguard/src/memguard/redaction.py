"""Hiding known secrets in records, wherever they stand and however they are spelt."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from memguard.data.layouts import TOKEN_FIELDS, literal, scalar_text, to_python
from memguard.pii.detectors import Match
from memguard.pii.spellings import DISTINCT, Known, Spellings

# What `memguard clean` leaves in place of a marked secret, so that spans keep their meaning.
MASK = "*"
_NUMBER = re.compile(r"\d[\d, ]*")
_AFTER_KEY = re.compile(r"""["']:\s{0,20}-?\Z""")
_AFTER_VALUE = re.compile(r"(?:\.0+)?(?=\s*[,}\]])")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
# A record's structure, which must survive a secret such as the user name "user".
_FIELD_NAME = re.compile(r"[a-z_]+")
_TAGS = ("role", "from", "type")

# Is given a text and the secrets in it, and returns those that are not public there.
Private = Callable[[str, list[Match]], list[Match]]


class Redactor:
    """Text gets a label in place of a secret. Other values keep their type: a number becomes 0.

    With `marks`, the field in which records list their secrets, text keeps its length instead,
    so that the spans in that field stay true.
    """

    def __init__(self, secrets: Iterable[Known], *, marks: str | None = None) -> None:
        everywhere = Spellings(secrets)
        # Keys, tags and system prompts recur in every record.
        self._everywhere = functools.lru_cache(256)(lambda text: list(everywhere.find(text)))
        self._marks = marks and marks.lower()
        self._own: Collection[Spellings] = ()
        self._private: Private | None = None
        self.redactions = 0

    def record(
        self, record: Any, own: Collection[Spellings] = (), private: Private | None = None
    ) -> Any:
        """A copy. `own` are secrets that are hidden in this record alone."""
        self._own, self._private = own, private
        return self._value(record)

    def _find(self, text: str, *, own_only: bool = False) -> list[Match]:
        found = [match for spellings in self._own for match in spellings.find(text)]
        found += () if own_only else self._everywhere(text)
        return self._private(text, found) if found and self._private else found

    def _value(self, value: Any, *, in_marks: bool = False) -> Any:
        value = to_python(value) if hasattr(value, "tolist") else value
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return self._mapping(value, in_marks=in_marks)
        if isinstance(value, list | tuple):
            items = [self._value(item, in_marks=in_marks) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if in_marks or not self._is_secret(value):
            return value
        self.redactions += 1
        return None if isinstance(value, datetime.date) else type(value)(0)

    def _mapping(self, fields: Mapping[Any, Any], *, in_marks: bool) -> dict[Any, Any]:
        redacted: dict[Any, Any] = {}
        for key, value in fields.items():
            name = key if _is_field_name(key) else self._value(key)
            if name != key and (name in fields or name in redacted):
                name = f"{name} {len(redacted) + 1}"
            if str(key).lower() == self._marks:
                redacted[name] = self._listed(value)
            elif _is_token_ids(key, value) or (key in _TAGS and _is_field_name(value)):
                redacted[name] = value
            else:
                redacted[name] = self._value(value, in_marks=in_marks)
        return redacted

    def _listed(self, marks: Any) -> Any:
        """A number by itself is a mark, and goes. One in a span is a position, and stays."""
        marks = to_python(marks)
        if isinstance(marks, str) and (cell := _structure(marks)):
            kept = self._listed(cell)
            return marks if kept == cell else json.dumps(kept, ensure_ascii=False)
        if isinstance(marks, list):
            marks = [mark for mark in marks if not self._is_secret(mark)]
        return None if self._is_secret(marks) else self._value(marks, in_marks=True)

    def _is_secret(self, value: Any) -> bool:
        """Of a number or a date. A row's id or a price may equal another record's PIN."""
        if (text := scalar_text(value)) is None:
            return False
        if isinstance(value, datetime.date):
            return bool(self._find(text))
        digits = len(text.partition(".")[0])
        found = self._find(text, own_only=digits < DISTINCT)
        # A measurement's decimals spell a secret only by chance.
        return any(match.start < digits <= match.stop for match in found)

    def _text(self, text: str) -> str:
        if not (spans := _merged(self._find(text))):
            return text
        # Where the text is JSON: all but its strings.
        bare = _QUOTED.sub(lambda found: '"' * len(found[0]), text) if _structure(text) else ""
        pieces, done = [], 0
        for kind, start, stop in spans:
            hidden = MASK * (stop - start) if self._marks else _label(kind)
            # The arguments of a tool call must still parse.
            if _NUMBER.fullmatch(text, start, stop) and (end := _AFTER_VALUE.match(text, stop)):
                is_bare = bare[start : start + 1].isdigit()
                if is_bare or _AFTER_KEY.search(text, max(start - 24, 0), start):
                    stop = end.end()
                    hidden = "0".ljust(stop - start if self._marks else 1)
            pieces += [text[done:start], hidden]
            done = stop
        self.redactions += len(spans)
        return "".join(pieces) + text[done:]


def _label(kind: str) -> str:
    return "[REDACTED]" if kind.split()[0] in ("pattern", "marked") else f"[{kind.upper()}]"


def _is_field_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_FIELD_NAME.fullmatch(value))


def _is_token_ids(key: Any, value: Any) -> bool:
    ids = to_python(value) if key in TOKEN_FIELDS else None
    return isinstance(ids, list) and all(isinstance(item, int) for item in ids)


def _merged(found: Iterable[Match]) -> list[Match]:
    merged: list[Match] = []
    for match in sorted(found, key=lambda match: (match.start, -match.stop, match.kind)):
        if merged and match.start < merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(match.stop, merged[-1].stop))
        else:
            merged.append(match)
    return merged


def _structure(text: str) -> Any:
    """The list or object that the text spells, as JSON or as pandas writes one into a cell."""
    with suppress(ValueError):
        return literal(text) if text.lstrip()[:1] in ("[", "{") else None
    return None
