"""JSON and JSON Lines, a record at a time, each with its first line number."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from memguard.data.encoding import MAX_RECORD_CHARS
from memguard.data.layouts import KNOWN_FIELDS
from memguard.errors import InputError

# A byte-order mark turns up in mid-file where files were joined; Ctrl-Z ends old DOS files.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_ONE_RECORD = re.compile(
    r'\[\s*(\d|\{\s*("content"\s*:\s*"[^"]*"\s*,\s*)?'
    r'"(role|from)"\s*:\s*"(system|user|assistant|human|gpt)")'
)
_DECODER = json.JSONDecoder(strict=False)
_BLOCK = 1 << 16
# Well under Python's recursion limit, since records are later walked by recursion.
_MAX_DEPTH = 100
_TOO_DEEP = f"it is nested too deeply: over {_MAX_DEPTH} levels"


def read_json(file: TextIO, name: str, *, lines: bool) -> Iterator[tuple[int | None, Any]]:
    """Reads an array, or one value after another, whichever the file's suffix claims."""
    stream = _Stream(file, name)
    first = True
    while opening := stream.peek():
        if opening == "[" and stream.holds_records():
            yield from _array(stream)
        else:
            line, value = stream.value()
            wrapped = _unwrap(value) if first and not lines and not stream.peek() else None
            if wrapped is None:
                yield line, value
            else:
                yield from ((None, record) for record in wrapped)
        first = False
        if stream.peek() == ",":  # as in lines that were cut from an array
            stream.skip()


def _array(stream: "_Stream") -> Iterator[tuple[int, Any]]:
    stream.skip()
    while stream.peek() != "]":
        yield stream.value()
        if stream.peek() == ",":
            stream.skip()
        elif stream.peek() != "]":
            raise stream.broken(stream.line, "expecting ',' or ']'")
    stream.skip()


def _unwrap(value: Any) -> list[Any] | None:
    """The records of a file that is one object: `{"data": [...]}`, or a list for each column."""
    if not isinstance(value, dict):
        return None
    if value and all(_is_indexed(item) for item in value.values()):  # pandas' default
        value = {key: list(item.values()) for key, item in value.items()}
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    tables = [
        item
        for item in lists.values()
        if isinstance(item[0], dict) and not {"role", "from"} & set(item[0])
    ]
    if len(tables) == 1 and not KNOWN_FIELDS & {key.lower() for key in value.keys() - lists.keys()}:
        return tables[0]
    is_columns = len(lists) == len(value) or "text" in lists
    has_texts = any(isinstance(item[0], str | list) for item in lists.values())
    if is_columns and has_texts and len({len(item) for item in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return None


def _is_indexed(column: Any) -> bool:
    return isinstance(column, dict) and bool(column) and all(key.isdecimal() for key in column)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(_MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


class _Stream:
    """A window on the file that holds little more than the current value."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space; empty at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def holds_records(self) -> bool:
        """Whether the array ahead is a list of records, and not one record's ids or turns."""
        if len(self._text) - self._at < 256:
            self._fill()
        return not _ONE_RECORD.match(self._text, self._at)

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_short and self._fill():
                    continue
                raise self.broken(line, error.msg.removesuffix(" at").lower()) from None
            except RecursionError:
                raise self.broken(line, _TOO_DEEP) from None
            except ValueError:
                raise self.broken(line, "it holds a huge number") from None
            brackets = sum(self._text.count(bracket, self._at, end) for bracket in "[{")
            if brackets > _MAX_DEPTH and _is_too_deep(value):
                raise self.broken(line, _TOO_DEEP)
            self._advance(end)
            return line, value

    def broken(self, line: int, cause: str) -> InputError:
        return InputError(
            f"{self._name}, line {line}: the record that starts here is not valid JSON "
            f"({cause}). Repair or remove it."
        )

    def _advance(self, to: int) -> None:
        passed = self._text[self._at : to]
        self.line += passed.count("\n") + passed.count("\r") - passed.count("\r\n")
        self._at = to

    def _fill(self) -> bool:
        pending = self._text[self._at :]
        if len(pending) > MAX_RECORD_CHARS:
            raise InputError(
                f"{self._name}, line {self.line}: one JSON value of over {MAX_RECORD_CHARS:,} "
                "characters. Save the records as an array, or one a line."
            )
        more = self._file.read(max(_BLOCK, len(pending)))
        while more.endswith("\r") and (following := self._file.read(1)):
            more += following
        self._text, self._at = pending + more, 0
        return bool(more)
