"""Hiding known secrets in records, wherever they stand and however they are spelt."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from memguard._common.chats import literal, to_python
from memguard.data.layouts import scalar_text
from memguard.data.marks import MASK
from memguard.data.rewriting import Keys, Rewriter
from memguard.pii.detectors import Match
from memguard.pii.spellings import DISTINCT, Known, Spellings

_NUMBER = re.compile(r"\d[\d, ]*")
_AFTER_KEY = re.compile(r"""["']:\s{0,20}-?\Z""")
_AFTER_VALUE = re.compile(r"(?:\.0+)?(?=\s*[,}\]])")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")

# Is given a text and the secrets in it, and returns those that are not public there.
Private = Callable[[str, list[Match]], list[Match]]


class Redactor(Rewriter):
    """Text gets a label in place of a secret. Other values keep their type: a number becomes 0.

    With `marks`, the field in which records list their secrets, text keeps its length instead,
    so that the spans in that field stay true.
    """

    def __init__(self, secrets: Iterable[Known], *, marks: str | None = None) -> None:
        super().__init__(marks)
        everywhere = Spellings(secrets)
        # Keys, tags and system prompts recur in every record.
        self._everywhere = functools.lru_cache(256)(lambda text: list(everywhere.find(text)))
        self._own: Collection[Spellings] = ()
        self._private: Private | None = None
        self.redactions = 0

    def record(
        self, record: Any, own: Collection[Spellings] = (), private: Private | None = None
    ) -> Any:
        """A copy. `own` are secrets that are hidden in this record alone."""
        self._own, self._private = own, private
        return self.value(record)

    def _find(self, text: str, *, own_only: bool = False) -> list[Match]:
        found = [match for spellings in self._own for match in spellings.find(text)]
        found += () if own_only else self._everywhere(text)
        return self._private(text, found) if found and self._private else found

    def scalar(self, value: Any, keys: Keys) -> Any:
        if self.in_marks(keys) or not self._is_secret(value):
            return value
        self.redactions += 1
        return None if isinstance(value, datetime.date) else type(value)(0)

    def listed(self, marks: Any, keys: Keys) -> Any:
        """A number by itself is a mark, and goes. One in a span is a position, and stays."""
        marks = to_python(marks)
        if isinstance(marks, str) and (cell := _structure(marks)):
            kept = self.listed(cell, keys)
            return marks if kept == cell else json.dumps(kept, ensure_ascii=False)
        if isinstance(marks, list):
            marks = [mark for mark in marks if not self._is_secret(mark)]
        return None if self._is_secret(marks) else self.value(marks, keys)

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

    def text(self, text: str, keys: Keys) -> str:
        if not (spans := _merged(self._find(text))):
            return text
        # Where the text is JSON: all but its strings.
        bare = _QUOTED.sub(lambda found: '"' * len(found[0]), text) if _structure(text) else ""
        pieces, done = [], 0
        for kind, start, stop in spans:
            hidden = MASK * (stop - start) if self.marks else _label(kind)
            # The arguments of a tool call must still parse.
            if _NUMBER.fullmatch(text, start, stop) and (end := _AFTER_VALUE.match(text, stop)):
                is_bare = bare[start : start + 1].isdigit()
                if is_bare or _AFTER_KEY.search(text, max(start - 24, 0), start):
                    stop = end.end()
                    hidden = "0".ljust(stop - start if self.marks else 1)
            pieces += [text[done:start], hidden]
            done = stop
        self.redactions += len(spans)
        return "".join(pieces) + text[done:]


def _label(kind: str) -> str:
    return "[REDACTED]" if kind.split()[0] in ("pattern", "marked") else f"[{kind.upper()}]"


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
