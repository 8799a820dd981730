"""JSON and JSON Lines, a record at a time, and the shapes in which one object holds a table."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from .errors import InputError, at_line
from .text import MAX_RECORD_CHARS, TooLongError

# Where records stand under their ids: the id, and a record that has no fields.
KEY, VALUE = "_key", "_value"
# A byte-order mark turns up in mid-file where files were joined; Ctrl-Z ends old DOS files.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_IDS_OR_TURNS = re.compile(
    r'\[\s*(\d|\{\s*("content"\s*:\s*"[^"]*"\s*,\s*)?'
    r'"(role|from)"\s*:\s*"(system|user|assistant|human|gpt)")'
)
_OBJECTS = re.compile(r"\[\s*\{")
_TURN_KEYS = frozenset(("role", "from", "parts"))
# Well under Python's recursion limit, since records are later walked by recursion.
_MAX_DEPTH = 100
_TOO_DEEP = f"it is nested too deeply: over {_MAX_DEPTH} levels"

# Is told the line and the fields of what a file holds outside its records.
Outside = Callable[[int, dict[str, Any]], None]
# pandas' orientations by its own names; and JSON Lines, {"data": [...]} and a list a column.
Orient = Literal[
    "records", "index", "columns", "split", "table", "values", "lines", "wrapped", "lists"
]


class Shape(NamedTuple):
    orient: Orient
    key: str = "data"  # of the records, where an object wraps them
    schema: Any = None  # pandas', in the orientation "table"


# An object's shape, its records, and what else it holds.
_Unwrapped = tuple[Shape, Iterable[Any], dict[str, Any]]


class JsonReader:
    """`known` holds the lower-case names that tell a record's fields from ids and wrappers."""

    def __init__(
        self, blocks: Iterator[str], name: str, known: Collection[str], outside: Outside
    ) -> None:
        self._window = _Window(blocks, name, outside)
        self._name, self._known, self._outside = name, frozenset(known), outside

    def read(self, *, lines: bool) -> Iterator[tuple[int | None, Any, Shape]]:
        """An array, or one value after another. With `lines`, an object is always one record."""
        window, may_be_table = self._window, not lines
        by_number = any(name.isdecimal() for name in self._known)
        while opening := window.peek():
            if opening == "[" and not window.starts(_IDS_OR_TURNS):
                for line, item in window.items():
                    if by_number and isinstance(item, list):
                        yield line, {str(at): v for at, v in enumerate(item)}, Shape("values")
                    else:
                        yield line, item, Shape("lines" if lines else "records")
            elif opening == "{" and may_be_table:
                yield from self._object()
            else:
                yield *window.value(), Shape("lines")
            may_be_table = False
            window.takes(",")  # as in lines that were cut from an array

    def _object(self) -> Iterator[tuple[int | None, Any, Shape]]:
        try:
            line, value = self._window.value()
        except TooLongError:
            yield from self._large_object()
            return
        if not self._window.peek() and (found := self._unwrap(value)):
            shape, records, rest = found
            self._outside(line, rest)
            yield from ((None, record, shape) for record in records)
        else:
            yield line, value, Shape("lines")

    def _large_object(self) -> Iterator[tuple[None, Any, Shape]]:
        """Too large for a record, so it must wrap one array of them."""
        window, line, shape = self._window, self._window.line, None
        rest: dict[str, Any] = {}
        too_long = TooLongError(f"{self._name}, line {line}")
        for key in window.keys_ahead():
            if key.lower() in self._known and not window.starts(_OBJECTS):
                raise too_long
            if not window.starts(_OBJECTS):
                rest[key] = window.value()[1]
            elif shape or window.starts(_IDS_OR_TURNS):
                raise too_long
            else:
                shape = _wrapper(key, rest)
                yield from ((None, record, shape) for _, record in window.items())
        if not shape:
            raise too_long
        self._outside(line, rest)

    def _unwrap(self, value: dict[str, Any]) -> _Unwrapped | None:
        if _is_keyed(value, self._known):
            items = ((k, v if isinstance(v, dict) else {VALUE: v}) for k, v in value.items())
            return Shape("index"), ({KEY: key} | item for key, item in items), {}
        if _is_by_column(value, self._known):
            return Shape("columns"), _by_row(value), {}
        lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
        others = {key: item for key, item in value.items() if key not in lists}
        if {"columns", "data"} <= lists.keys() and isinstance(value["data"][0], list):
            return self._split(value)
        tables = [k for k, v in lists.items() if isinstance(v[0], dict) and not _is_turn(k, v[0])]
        if len(tables) == 1 and not self._known & {key.lower() for key in others}:
            rest = {key: item for key, item in value.items() if key != tables[0]}
            return _wrapper(tables[0], rest), lists[tables[0]], rest
        has_texts = any(isinstance(item[0], str | list) for item in lists.values())
        if (not others or "text" in lists) and has_texts and len({*map(len, lists.values())}) == 1:
            rows = zip(*lists.values(), strict=True)
            return Shape("lists"), _zipped(lists, rows), others
        return None

    def _split(self, value: dict[str, Any]) -> _Unwrapped:
        names, rows = list(map(str, value.pop("columns"))), value.pop("data")
        if len(set(names)) < len(names):
            raise InputError(f"{self._name}: two columns have the same name. Rename one.")
        for number, row in enumerate(rows, 1):
            if not isinstance(row, list) or len(row) != len(names):
                raise InputError(
                    f"{self._name}, record {number}: it needs a value for each of the "
                    f"{len(names)} columns. Export the table again."
                )
        return Shape("split"), _zipped(names, rows), value


def _by_row(columns: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    ids, *others = map(list, columns.values())
    cells: list[Iterable[Any]] = [column.values() for column in columns.values()]
    if any(other != ids for other in others):  # pandas' are alike, and need no slow look-ups
        ids = list(dict.fromkeys(itertools.chain(ids, *others)))
        cells = [map(column.get, ids) for column in columns.values()]
    names = list(columns)
    if not all(map(str.isdecimal, ids)):
        names, cells = [KEY, *names], [ids, *cells]
    return _zipped(names, zip(*cells, strict=True))


def _zipped(names: Collection[str], rows: Iterable[Iterable[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(names, row, strict=True)) for row in rows)


def _wrapper(key: str, rest: dict[str, Any]) -> Shape:
    schema = rest.get("schema")
    if key == "data" and isinstance(schema, dict) and "pandas_version" in schema:
        return Shape("table", key, schema)
    return Shape("wrapped", key)


def _is_turn(key: str, item: dict[str, Any]) -> bool:
    """Or another part of one chat, which is no table of records."""
    return (bool(_TURN_KEYS & item.keys()) and "text" not in item) or key in ("system", "tools")


def _is_keyed(value: dict[str, Any], known: frozenset[str]) -> bool:
    if not value or known & {key.lower() for key in value}:
        return False
    items = value.values()
    if all(isinstance(item, dict) for item in items):
        has_fields = all(known & {key.lower() for key in item} for item in items)
        return has_fields or (len(value) > 1 and not all(map(_is_numbered, items)))
    if all(isinstance(item, list) and item and isinstance(item[0], dict) for item in items):
        return len(value) > 1 and all(_is_turn("", item[0]) for item in items)
    # Text under names may be the fields of one record. Under numbered ids, it is not.
    is_numbered = len(value) > 1 and all(re.search(r"\d", key) for key in value)
    return is_numbered and all(isinstance(item, str) for item in items)


def _is_numbered(column: dict[str, Any]) -> bool:
    return bool(column) and all(map(str.isdecimal, column))


def _is_by_column(value: dict[str, Any], known: frozenset[str]) -> bool:
    """pandas' default: each column's cells under the index, which may hold names."""
    columns = list(value.values())
    if not columns or not all(isinstance(column, dict) for column in columns):
        return False
    ids = columns[0].keys()
    are_ids = len(ids) > 1 and (known | _TURN_KEYS).isdisjoint(map(str.lower, ids))
    return all(map(_is_numbered, columns)) or (are_ids and all(c.keys() == ids for c in columns))


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(_MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


class _Window:
    """Holds little more of the file than the current value, and parses that with `json`.

    ijson would stream too. But it refuses the NaN that `json.dump` writes, changes half a
    surrogate pair in silence, knows no line numbers, and is quadratic in a string's length.
    """

    def __init__(self, blocks: Iterator[str], name: str, outside: Outside) -> None:
        self._blocks, self._name, self._outside = blocks, name, outside
        self._decoder = json.JSONDecoder(strict=False, object_pairs_hook=self._object)
        self._text, self._at, self._after_cr = "", 0, False
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space; empty at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def takes(self, mark: str) -> bool:
        if is_next := self.peek() == mark:
            self._advance(self._at + 1)
        return is_next

    def starts(self, pattern: re.Pattern[str]) -> bool:
        self.peek()
        while len(self._text) - self._at < 256 and self._fill():
            pass
        return bool(pattern.match(self._text, self._at))

    def items(self) -> Iterator[tuple[int, Any]]:
        return (self.value() for _ in self._members("[", "]"))

    def keys_ahead(self) -> Iterator[str]:
        """The caller reads each one's value."""
        for _ in self._members("{", "}"):
            key = self.value()[1]
            if not self.takes(":"):
                raise self._broken("expecting ':'")
            yield str(key)

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_short and self._fill():
                    continue
                raise self._broken(error.msg.removesuffix(" at").lower()) from None
            except RecursionError:
                raise self._broken(_TOO_DEEP) from None
            except ValueError:
                raise self._broken("it holds a huge number") from None
            if isinstance(value, int | float) and len(self._text) - end < 16 and self._fill():
                continue  # the window may end among its digits
            if end - self._at > MAX_RECORD_CHARS:
                raise TooLongError(f"{self._name}, line {self.line}")
            brackets = sum(self._text.count(bracket, self._at, end) for bracket in "[{")
            if brackets > _MAX_DEPTH and _is_too_deep(value):
                raise self._broken(_TOO_DEEP)
            line = self.line
            self._advance(end)
            return line, value

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self.takes(opening)
        while not self.takes(closing):
            yield
            if not self.takes(",") and self.peek() != closing:
                raise self._broken(f"expecting ',' or '{closing}'")

    def _broken(self, cause: str) -> InputError:
        problem = f"the record that starts here is not valid JSON ({cause})."
        return at_line(self._name, self.line, f"{problem} Repair or remove it.")

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):  # JSON keeps only the last value of a repeated key
            self._outside(self.line, {"_repeated": [v for k, v in pairs if v != fields[k]]})
        return fields

    def _advance(self, to: int) -> None:
        if passed := self._text[self._at : to]:
            self.line += passed.count("\n") + passed.count("\r") - passed.count("\r\n")
            self.line -= self._after_cr and passed[0] == "\n"
            self._at, self._after_cr = to, passed[-1] == "\r"

    def _fill(self) -> bool:
        """Doubles the window, so that a long value is parsed in linear time."""
        size = len(self._text) - self._at
        if size > MAX_RECORD_CHARS:
            raise TooLongError(f"{self._name}, line {self.line}")
        more, goal = [], min(2 * size, MAX_RECORD_CHARS)
        for block in self._blocks:
            more.append(block)
            if (size := size + len(block)) > goal:
                break
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)
