"""JSON and JSON Lines, a record at a time, each with its first line number."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from memguard._common.errors import InputError
from memguard.data.encoding import MAX_RECORD_CHARS
from memguard.data.layouts import KEY, KNOWN_FIELDS, VALUE

# A byte-order mark turns up in mid-file where files were joined; Ctrl-Z ends old DOS files.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_ONE_RECORD = re.compile(
    r'\[\s*(\d|\{\s*("content"\s*:\s*"[^"]*"\s*,\s*)?'
    r'"(role|from)"\s*:\s*"(system|user|assistant|human|gpt)")'
)
_BLOCK = 1 << 16
# Well under Python's recursion limit, since records are later walked by recursion.
_MAX_DEPTH = 100
_TOO_DEEP = f"it is nested too deeply: over {_MAX_DEPTH} levels"

# Is told the line and the fields of what a file holds outside its records.
Outside = Callable[[int, dict[str, Any]], None]


def read_json(
    file: TextIO, name: str, *, lines: bool, outside: Outside, wanted: frozenset[str] = frozenset()
) -> Iterator[tuple[int | None, Any]]:
    """Reads an array, or one value after another, whichever the file's suffix claims.

    `wanted` holds the lower-case names of the fields that the user asked for.
    """
    stream = _Stream(file, name, outside)
    first = True
    while opening := stream.peek():
        if opening == "[" and stream.holds_records():
            yield from _array(stream)
        else:
            line, value = stream.value()
            is_whole_file = first and not lines and not stream.peek() and isinstance(value, dict)
            if wrapped := is_whole_file and _unwrap(value, wanted):
                outside(line, wrapped[1])
                yield from ((None, record) for record in wrapped[0])
            else:
                yield line, value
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


def _unwrap(
    value: dict[str, Any], wanted: frozenset[str]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The records of a file that is one object, and what else it holds.

    It may be `{"data": [...]}`, a list for each column, or records under their ids.
    """
    known = KNOWN_FIELDS | {name.partition(".")[0] for name in wanted}
    if _is_keyed(value, known):
        return [
            {KEY: key} | (item if isinstance(item, dict) else {VALUE: item})
            for key, item in value.items()
        ], {}
    if value and all(_is_indexed(item) for item in value.values()):  # pandas' default
        rows = dict.fromkeys(row for column in value.values() for row in column)
        return [{key: column.get(row) for key, column in value.items()} for row in rows], {}
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    others = {key: item for key, item in value.items() if key not in lists}
    tables = [
        key
        for key, item in lists.items()
        if isinstance(item[0], dict) and not _is_turn(key, item[0])
    ]
    if len(tables) == 1 and not KNOWN_FIELDS & {key.lower() for key in others}:
        return lists[tables[0]], {key: item for key, item in value.items() if key != tables[0]}
    is_columns = not others or "text" in lists
    has_texts = any(isinstance(item[0], str | list) for item in lists.values())
    if is_columns and has_texts and len({len(item) for item in lists.values()}) == 1:
        columns = zip(*lists.values(), strict=True)
        return [dict(zip(lists, row, strict=True)) for row in columns], others
    return None


def _is_turn(key: str, item: dict[str, Any]) -> bool:
    """Or another part of one chat, which is no table of records."""
    is_chat = bool({"role", "from", "parts"} & item.keys()) and "text" not in item
    return is_chat or key in ("system", "tools")


def _is_keyed(value: dict[str, Any], known: frozenset[str]) -> bool:
    if not value or known & {key.lower() for key in value}:
        return False
    items = value.values()
    if all(isinstance(item, dict) for item in items):
        has_layout = all(known & {key.lower() for key in item} for item in items)
        return has_layout or (len(value) > 1 and not all(map(_is_indexed, items)))
    if all(isinstance(item, list) and item and isinstance(item[0], dict) for item in items):
        return len(value) > 1 and all(_is_turn("", item[0]) for item in items)
    # Text under names may be the fields of one record. Under numbered ids, it is not.
    is_numbered = len(value) > 1 and all(re.search(r"\d", key) for key in value)
    return is_numbered and all(isinstance(item, str) for item in items)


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

    def __init__(self, file: TextIO, name: str, outside: Outside) -> None:
        self._file, self._name, self._outside = file, name, outside
        self._decoder = json.JSONDecoder(strict=False, object_pairs_hook=self._object)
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
                value, end = self._decoder.raw_decode(self._text, self._at)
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

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):  # JSON keeps only the last value of a repeated key
            self._outside(self.line, {"_repeated": [v for k, v in pairs if v != fields[k]]})
        return fields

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
